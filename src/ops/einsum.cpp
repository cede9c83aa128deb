#include <algorithm>
#include <cctype>
#include <string>

#include "base/errors.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

/// A tensor with a label per axis. The axes of an ellipsis have the labels …, 3, 2, 1, so they align at the right.
struct Labelled {
  Value value;
  std::string labels;

  [[nodiscard]] bool has(char label) const { return labels.find(label) != std::string::npos; }
  [[nodiscard]] int axis(char label) const { return static_cast<int>(labels.find(label)); }
  [[nodiscard]] Shape sizes(const std::string& some) const {
    Shape shape;
    for (const char label : some) shape.push_back(value.size(axis(label)));
    return shape;
  }
  [[nodiscard]] Value in_order(const std::string& all) const {
    Ints order;
    for (const char label : all) order.push_back(axis(label));
    return permute(value, order);
  }
};

std::string ellipsis_labels(int count) {
  std::string labels;
  for (int label = count; label > 0; --label) labels += static_cast<char>(label);
  return labels;
}

std::string with_ellipsis(std::string term, int count) {
  const std::size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  if (!std::ranges::all_of(term, [](unsigned char c) { return std::isalpha(c) != 0; }))
    reject("the equation has a stray character");
  return dots == std::string::npos ? term : term.insert(dots, ellipsis_labels(count));
}

Labelled with_diagonals(Labelled x) {
  for (std::size_t first = 0; first < x.labels.size(); ++first) {
    const char label = x.labels[first];
    const std::size_t second = x.labels.find(label, first + 1);
    if (second == std::string::npos) continue;
    const Value paired = move_axis(move_axis(x.value, static_cast<int>(first), 0), static_cast<int>(second), 1);
    paired.builder().require_equal(paired.size(0), paired.size(1), "the axes of a diagonal differ in size");
    const Value position = iota(paired.builder(), paired.size(0));
    return with_diagonals({gather(paired, {position, position}), label + x.labels.erase(second, 1).erase(first, 1)});
  }
  return x;
}

Labelled summed_to(const Labelled& x, const std::string& needed) {
  Ints axes;
  std::string kept;
  for (const char label : x.labels) {
    if (needed.find(label) == std::string::npos) {
      axes.push_back(x.axis(label));
    } else {
      kept += label;
    }
  }
  return {squeeze(sum(x.value, axes), axes), kept};
}

Labelled contracted(Labelled a, Labelled b, const std::string& needed, bool has_weights) {
  a = summed_to(a, needed + b.labels);
  b = summed_to(b, needed + a.labels);
  std::string batch, summed, rows, columns;
  for (const char label : a.labels)
    (!b.has(label) ? rows : needed.find(label) != std::string::npos ? batch : summed) += label;
  // In one flat sum, zeros after an inner axis would move every later term. Weights fix the sizes, so none can come.
  if (summed.size() > 1 && !has_weights)
    return summed_to(contracted(a, b, needed + summed.substr(0, summed.size() - 1), false), needed);
  for (const char label : b.labels) {
    if (!a.has(label)) columns += label;
  }
  const Shape depth = Builder::common_shape(a.sizes(summed), b.sizes(summed));
  const auto matrices = [&](const Labelled& x, const std::string& own) {
    const Value whole = broadcast(x.in_order(batch + own + summed), joined(x.sizes(batch + own), depth));
    return reshape(whole, joined(x.sizes(batch), {product(x.sizes(own)), product(depth)}));
  };
  const Value left = matrices(a, rows);
  const Value right = transpose(matrices(b, columns));
  const Value result = summed.empty() ? left * right : matmul(left, right);
  return {reshape_axes(result, result.rank() - 2, result.rank(), joined(a.sizes(rows), b.sizes(columns))),
          batch + rows + columns};
}

}  // namespace

Value einsum(std::string_view equation, const Values& operands, const std::vector<bool>& is_weight) {
  std::string text(equation);
  std::erase(text, ' ');
  const std::size_t arrow = text.find("->");
  const std::string terms = text.substr(0, arrow) + ",";
  if (std::ranges::count(terms, ',') != std::ssize(operands))
    reject("the equation '{}' does not have {} operands", equation, operands.size());

  std::vector<Labelled> factors;
  int ellipsis_axes = 0;
  std::size_t start = 0;
  for (const Value operand : operands) {
    const std::string term = terms.substr(start, terms.find(',', start) - start);
    start += term.size() + 1;
    const int unnamed = operand.rank() - static_cast<int>(with_ellipsis(term, 0).size());
    const std::string labels = with_ellipsis(term, unnamed);
    if (std::ssize(labels) != operand.rank())
      reject("the term '{}' does not fit an operand with {} axes", term, operand.rank());
    ellipsis_axes = std::max(ellipsis_axes, unnamed);
    factors.push_back(with_diagonals({operand, labels}));
  }

  std::string output = with_ellipsis(arrow == std::string::npos ? "..." : text.substr(arrow + 2), ellipsis_axes);
  for (char label = 'A'; arrow == std::string::npos && label <= 'z'; ++label) {
    if (std::ranges::count(terms, label) == 1) output += label;
  }
  Labelled result = factors[0];
  for (std::size_t i = 1; i < factors.size(); ++i) {
    std::string needed = output;
    for (std::size_t later = i + 1; later < factors.size(); ++later) needed += factors[later].labels;
    result = contracted(result, factors[i], needed, is_weight[i] || (i == 1 && is_weight[0]));
  }
  result = summed_to(result, output);
  if (!std::ranges::is_permutation(output, result.labels))
    reject("the result of '{}' has a repeated or unknown label", equation);
  return result.in_order(output);
}

}  // namespace isobit::ops
