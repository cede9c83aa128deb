// softmax(scale * q kᵀ + bias) v, with the casts, reshapes, masks and NaN guard that exporters put in between.
#include <cmath>

#include "canonical/match.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

constexpr int kLongestChain = 8;
/// A fill this low swallows any score, so that selecting it and adding it are the same.
constexpr double kSwallowingFill = -1e30;

/// Whether a node only changes the float type, or regroups the batch axes.
bool is_transparent(const Builder& b, const Node& node) {
  if (node.is(Fn::cast)) return compute_type(b.dtype(node.inputs[0])) == DType::f32;
  if (node.op != Op::reshape || node.rank() < 2 || b.rank(node.inputs[0]) < 2) return false;
  return std::equal(node.shape.end() - 2, node.shape.end(), b.shape(node.inputs[0]).end() - 2);
}

Id skip_transparent(const Builder& b, Id id) {
  while (is_transparent(b, b[id])) id = b[id].inputs[0];
  return id;
}

struct Scores {
  Id product;
  double scale = 1;
  /// Additions and selections, first applied first, each with the position of the scores among its operands.
  std::vector<std::pair<Id, int>> biases{};
};

std::optional<Scores> match_scores(const Builder& b, Id id, int depth) {
  id = skip_transparent(b, id);
  const Node& node = b[id];
  if (node.op == Op::matmul && b.rank(node.inputs[1]) == node.rank()) return Scores{id};
  if (depth == 0) return std::nullopt;
  if (const std::optional<Scaled> scaled = match_scaled(b, id)) {
    std::optional<Scores> scores = match_scores(b, scaled->x, depth - 1);
    if (!scores || !scores->biases.empty()) return std::nullopt;
    scores->scale *= scaled->factor;
    return scores;
  }
  if (!node.is(Fn::add) && !node.is(Fn::select)) return std::nullopt;
  const int first = node.is(Fn::select) ? 1 : 0;
  std::optional<Scores> left = match_scores(b, node.inputs[first], depth - 1);
  std::optional<Scores> right = match_scores(b, node.inputs[first + 1], depth - 1);
  if (left.has_value() == right.has_value()) return std::nullopt;
  const Id other = node.inputs[left ? first + 1 : first];
  if (node.is(Fn::select) && !(ir::uniform_value(b, other).value_or(0) <= kSwallowingFill)) return std::nullopt;
  const int position = left ? first : first + 1;
  std::optional<Scores>& scores = left ? left : right;
  scores->biases.emplace_back(id, position);
  return scores;
}

/// Moves a constant factor of q or k into the scale.
Id without_factor(Builder& b, Id operand, double& scale) {
  const Id base = ir::base_of(b, operand);
  const std::optional<Scaled> scaled = match_scaled(b, base);
  // A factor far from 1 may be what keeps the operand within 16 bits.
  if (!scaled || !(std::abs(scaled->factor) >= 0x1p-5 && std::abs(scaled->factor) <= 1) ||
      b.dtype(scaled->x) != b.dtype(base))
    return operand;
  scale *= scaled->factor;
  return ir::replay_views(b, operand, base, scaled->x);
}

/// The biases, added in order. The last addition is left to the attention, so its result need not be stored.
std::vector<Id> bias_terms(Builder& b, const Scores& scores, const Shape& shape) {
  std::vector<Id> terms;
  for (const auto& [id, position] : scores.biases) {
    if (terms.size() == 2) terms = {b.map(Fn::add, terms, DType::f32)};
    std::vector<Id> operands = b[id].inputs;
    if (b[id].is(Fn::add)) {
      terms.push_back(b.reshape(operands[1 - position], shape));
    } else {
      for (Id& operand : operands) operand = b.reshape(operand, shape);
      operands[position] = terms.empty() ? b.scalar(DType::f32, 0) : terms[0];
      terms = {b.map(Fn::select, operands, DType::f32)};
    }
  }
  return terms;
}

}  // namespace

std::optional<Id> recognise_attention(Builder& b, Id id) {
  const Node& node = b[id];
  if (node.op != Op::matmul || b.rank(node.inputs[1]) != node.rank()) return std::nullopt;
  Id probabilities = skip_transparent(b, node.inputs[0]);
  const std::vector<Id>& choice = b[probabilities].inputs;
  const bool nan_guard = b[probabilities].is(Fn::select) && b[choice[0]].is(Fn::is_nan) &&
                         b[choice[0]].inputs[0] == choice[2] && is_number(b, choice[1], 0);
  if (nan_guard) probabilities = skip_transparent(b, choice[2]);
  if (b[probabilities].op != Op::softmax) return std::nullopt;
  std::optional<Scores> scores = match_scores(b, b[probabilities].inputs[0], kLongestChain);
  if (!scores) return std::nullopt;

  const Node& product = b[scores->product];
  const Id v = node.inputs[1];
  if (!ir::fits_attention(b.shape(product.inputs[0]).back()) || !ir::fits_attention(b.shape(v).back()))
    return std::nullopt;
  if (product.dtype != node.dtype || product.keep_fp32 != node.keep_fp32 ||
      b[probabilities].keep_fp32 != node.keep_fp32)
    return std::nullopt;

  const auto operand = [&](Id x) {
    Shape shape(node.shape.begin(), node.shape.end() - 2);
    shape.insert(shape.end(), b.shape(x).end() - 2, b.shape(x).end());
    return b.reshape(without_factor(b, x, scores->scale), shape);
  };
  const Id q = operand(product.inputs[0]);
  const Id k = b.permute(operand(product.inputs[1]), ir::moved_axis(node.rank(), node.rank() - 1, node.rank() - 2));
  return b.attention(q, k, v, bias_terms(b, *scores, b.shape(node.inputs[0])), static_cast<float>(scores->scale),
                     nan_guard);
}

}  // namespace isobit::canonical
