#include "check/ranking.hpp"

#include <algorithm>
#include <cmath>

#include "ir/builder.hpp"

namespace isobit::check {
namespace {

using ir::Id;
using ir::Op;
using reference::Array;
using reference::real_of;

/// The tensor in which a node finds the position of the extreme, as ops::position_of spells that.
std::optional<Id> searched_by(const ir::Graph& graph, const ir::Node& node) {
  if (node.op != Op::reduce) return std::nullopt;
  const ir::Node& choice = graph[node.inputs[0]];
  if (!choice.is(ir::Fn::select) || graph[ir::base_of(graph, choice.inputs[1])].op != Op::iota) return std::nullopt;
  const ir::Node& wins = graph[choice.inputs[0]];
  if (!wins.is(ir::Fn::bit_or)) return std::nullopt;
  for (const Id test : wins.inputs) {
    if (graph[test].is(ir::Fn::is_nan)) return graph[test].inputs[0];
  }
  return std::nullopt;
}

bool moves_indices(const ir::Node& node) {
  const bool keeps_values = node.is(ir::Fn::cast) && (node.dtype == DType::i32 || node.dtype == DType::i64);
  return keeps_values || node.op == Op::reshape || node.op == Op::permute || node.op == Op::slice;
}

std::int64_t count_above(const std::vector<double>& sorted, double value) {
  return sorted.end() - std::ranges::upper_bound(sorted, value);
}

std::int64_t count_from(const std::vector<double>& sorted, double value) {
  return sorted.end() - std::ranges::lower_bound(sorted, value);
}

}  // namespace

std::optional<Ranking> ranking_of(const ir::Graph& graph, const Region& region, Id target) {
  std::vector<Id> steps;
  Id id = target;
  for (; !region.given.contains(id) && moves_indices(graph[id]); id = graph[id].inputs[0])
    steps.insert(steps.begin(), id);
  if (region.given.contains(id)) return std::nullopt;
  const std::optional<Id> keys = graph[id].op == Op::sort ? graph[id].inputs[0] : searched_by(graph, graph[id]);
  if (!keys || !is_float(graph[*keys].dtype) || !std::ranges::binary_search(region.nodes, *keys)) return std::nullopt;
  return Ranking{*keys, id, steps};
}

RankTest::RankTest(const Ranking& ranking, reference::Interpreter interpreter, Array keys, std::vector<double> slack,
                   Array indices)
    : keys_(std::move(keys)), indices_(std::move(indices)), slack_(std::move(slack)), uses_(keys_.elements()) {
  const Ints shape = interpreter.shape_of(ranking.order);
  const bool is_sort = interpreter.graph()[ranking.order].op == Op::sort;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (is_sort ? axis + 1 != shape.size() : shape[axis] == keys_.shape[axis]) continue;
    length_ = keys_.shape[axis];
    stride_ = keys_.elements(axis + 1, shape.size());
  }
  starts_ = Array::allocate(DType::i64, shape);
  for (std::int64_t i = 0, count = starts_.elements(); i < count; ++i)
    starts_.cells[i] = is_sort ? i / shape.back() * length_ : i / stride_ * stride_ * length_ + i % stride_;
  for (const Id step : ranking.steps) {
    if (interpreter.graph()[step].op != Op::map) starts_ = interpreter.compute(step, {starts_});
  }
  starts_ = reference::dense(starts_);
  for (std::int64_t i = 0, count = starts_.elements(); i < count; ++i) {
    const std::int64_t index = indices_.cells[i];
    if (index >= 0 && index < length_) ++uses_[starts_.cells[i] + index * stride_];
  }
}

const RankTest::Row& RankTest::row_at(std::int64_t start) {
  const auto [entry, is_new] = rows_.try_emplace(start);
  Row& row = entry->second;
  if (!is_new) return row;
  for (std::int64_t at = start; at < start + length_ * stride_; at += stride_) {
    const double key = real_of(keys_.cells[at]);
    row.has_nan = std::isnan(key - slack_[at]) || std::isnan(key + slack_[at]);
    if (row.has_nan) return row;
    row.keys.push_back(key);
    row.least.push_back(key - slack_[at]);
    row.most.push_back(key + slack_[at]);
  }
  for (std::vector<double>* values : {&row.keys, &row.least, &row.most}) std::ranges::sort(*values);
  return row;
}

bool RankTest::allows(std::int64_t i, std::int64_t true_index) {
  const std::int64_t index = indices_.cells[i], start = starts_.cells[i];
  if (index < 0 || index >= length_) return false;
  const std::int64_t at = start + index * stride_;
  if (uses_[at] > 1) return false;
  const Row& row = row_at(start);
  if (row.has_nan) return true;
  // Places are counted from the largest key, whichever way the sort goes. Equal keys share theirs.
  const double key = real_of(keys_.cells[at]), true_key = real_of(keys_.cells[start + true_index * stride_]);
  const std::int64_t surely_ahead = count_above(row.least, key + slack_[at]);
  const std::int64_t possibly_ahead = count_from(row.most, key - slack_[at]) - 1;
  return surely_ahead < count_from(row.keys, true_key) && possibly_ahead >= count_above(row.keys, true_key);
}

}  // namespace isobit::check
