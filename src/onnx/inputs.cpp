#include "onnx/inputs.hpp"

#include <algorithm>
#include <numeric>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

constexpr std::int64_t kMostAxesApart = 8;

class DisjointSets {
 public:
  explicit DisjointSets(std::size_t count = 0) : parents_(count) { std::iota(parents_.begin(), parents_.end(), 0); }

  std::size_t add() { return parents_.emplace_back(parents_.size()); }
  /// The least member of its set.
  std::size_t find(std::size_t member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }
  void join(std::size_t a, std::size_t b) {
    const std::size_t first = find(a);
    const std::size_t second = find(b);
    parents_[std::max(first, second)] = std::min(first, second);
  }

 private:
  std::vector<std::size_t> parents_;
};

/// Lists of sizes that a graph treats as equal: those that it broadcasts to each other, and differences that must be 0.
std::vector<Shape> alike_sizes(const ir::Graph& graph) {
  DisjointSets sets;
  Shape sizes;
  std::unordered_map<std::uint64_t, std::size_t> numbers;
  const auto number_of = [&](const Expr& size) {
    const auto [entry, is_new] = numbers.emplace(size.hash(), sizes.size());
    if (is_new) sets.add();
    if (is_new) sizes.push_back(size);
    return entry->second;
  };
  for (const ir::Node& node : graph.nodes) {
    if (node.op != ir::Op::broadcast) continue;
    const Shape& from = graph[node.inputs[0]].shape;
    for (std::size_t axis = 0; axis < from.size(); ++axis) {
      if (from[axis] != 1) sets.join(number_of(from[axis]), number_of(node.shape[axis]));
    }
  }
  std::vector<Shape> lists(sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) lists[sets.find(i)].push_back(sizes[i]);
  for (const ir::Requirement& requirement : graph.requirements) lists.push_back({requirement.nonnegative, 0});
  return lists;
}

/// By symbol, the first axis of its group.
std::vector<std::size_t> leaders_of(const AxisGroups& groups) {
  std::vector<std::size_t> leaders;
  for (std::size_t axis = 0; axis < groups.size(); ++axis) {
    if (groups[axis] == axis) leaders.push_back(axis);
  }
  return leaders;
}

std::int64_t symbol_of(const std::vector<std::size_t>& leaders, std::size_t leader) {
  return std::ranges::lower_bound(leaders, leader) - leaders.begin();
}

proto::ValueInfo declaration_of(const proto::Tensor& tensor, const proto::Graph& graph) {
  const auto listed = std::ranges::find(graph.inputs, tensor.name, &proto::ValueInfo::name);
  if (listed != graph.inputs.end() && listed->shape) return *listed;
  std::vector<proto::Dimension> shape;
  for (const std::int64_t size : tensor.shape) shape.push_back({.size = size, .name = {}});
  return {.name = tensor.name, .type = tensor.values ? tensor.values->type : tensor.type, .shape = shape};
}

}  // namespace

Inputs::Inputs(const proto::Graph& graph, const ir::ReadOptions& options) : profiles_(options.profiles) {
  std::unordered_map<std::string_view, const proto::Tensor*> stored;
  for (const proto::Tensor& tensor : graph.initializers) stored[tensor.name] = &tensor;
  std::set<std::string_view> seen;
  for (const proto::ValueInfo& input : graph.inputs) {
    if (!stored.contains(input.name) && seen.insert(input.name).second) inputs_.push_back(input);
  }
  for (const std::string& name : options.overridable) {
    if (stored.contains(name) && seen.insert(name).second) inputs_.push_back(declaration_of(*stored[name], graph));
  }

  std::map<std::string_view, std::vector<std::vector<std::size_t>>> groups;
  for (proto::ValueInfo& input : inputs_) {
    if (const auto rank = input.shape ? std::nullopt : options.rank_of(valid_utf8(input.name))) {
      input.shape.emplace(*rank);
      follows_profiles_ = true;
    }
    for (std::size_t position = 0; input.shape && position < input.shape->size(); ++position) {
      const auto& [size, name] = (*input.shape)[position];
      if (size >= 0) continue;
      const std::size_t axis = axes_.size();
      axes_.push_back({valid_utf8(input.name), position, name == "?" || name == "None" ? "" : name});
      by_name_.push_back(axis);
      if (axes_[axis].name.empty()) continue;
      auto& named = groups[name];
      const auto fitting = std::ranges::find_if(named, [&](const std::vector<std::size_t>& group) {
        return profiles_.empty() ||
               std::ranges::none_of(group, [&](std::size_t other) { return exclude_each_other(axis, other); });
      });
      std::vector<std::size_t>& group = fitting == named.end() ? named.emplace_back() : *fitting;
      group.push_back(axis);
      by_name_[axis] = group[0];
      follows_profiles_ = follows_profiles_ || named.size() > 1;
    }
  }
}

std::optional<Bounds> Inputs::range_in(const ir::InputRanges& profile, std::size_t axis) const {
  const auto found = profile.find(axes_[axis].input);
  if (found == profile.end() || axes_[axis].position >= found->second.size()) return std::nullopt;
  return found->second[axes_[axis].position];
}

bool Inputs::exclude_each_other(std::size_t a, std::size_t b) const {
  return std::ranges::any_of(profiles_, [&](const ir::InputRanges& profile) {
    const std::optional<Bounds> first = range_in(profile, a);
    const std::optional<Bounds> second = range_in(profile, b);
    return first && second && std::max(first->low, second->low) > std::min(first->high, second->high);
  });
}

AxisGroups Inputs::apart() const {
  Ints members(axes_.size());
  for (const std::size_t group : by_name_) ++members[group];
  AxisGroups groups = by_name_;
  for (std::size_t axis = 0; axis < groups.size(); ++axis) {
    if (members[by_name_[axis]] <= kMostAxesApart) groups[axis] = axis;
  }
  return groups;
}

AxisGroups Inputs::related_in(const std::vector<ir::Graph>& graphs) const {
  AxisGroups groups = apart();
  const std::vector<std::size_t> leaders = leaders_of(groups);
  const auto as_named = [&](const Atom& symbol) -> std::optional<Expr> {
    if (symbol.id >= std::ssize(leaders)) return std::nullopt;
    return Expr::symbol(static_cast<int>(symbol_of(leaders, by_name_[leaders[symbol.id]])));
  };
  DisjointSets related(groups.size());
  const auto join_namesakes = [&](const Expr& a, const Expr& b) {
    std::map<std::size_t, std::size_t> first_by_name;
    for (const Expr* size : {&a, &b}) {
      size->for_each_variable([&](const Atom& symbol) {
        if (symbol.id >= std::ssize(leaders)) return;
        const std::size_t axis = leaders[symbol.id];
        related.join(axis, first_by_name.emplace(by_name_[axis], axis).first->second);
      });
    }
  };
  // Two sizes that are treated alike, and that the names would make one formula, show that those names are meant.
  for (const ir::Graph& graph : graphs) {
    for (const Shape& sizes : alike_sizes(graph)) {
      std::unordered_map<std::uint64_t, Expr> by_formula;
      for (const Expr& size : sizes) {
        const auto [earlier, is_new] = by_formula.emplace(size.substitute(as_named).hash(), size);
        if (!is_new) join_namesakes(earlier->second, size);
      }
    }
  }
  for (std::size_t& group : groups) group = related.find(group);
  return groups;
}

AxisGroups Inputs::under_profiles(AxisGroups groups) const {
  std::set<std::size_t> restored;
  for (const ir::InputRanges& profile : profiles_) {
    for (std::size_t axis = 0; axis < groups.size(); ++axis) {
      if (range_in(profile, axis).has_value() != range_in(profile, by_name_[axis]).has_value())
        restored.insert(by_name_[axis]);
    }
  }
  for (std::size_t axis = 0; axis < groups.size(); ++axis) {
    if (restored.contains(by_name_[axis])) groups[axis] = by_name_[axis];
  }
  return groups;
}

std::vector<std::vector<Bounds>> Inputs::symbol_bounds(const AxisGroups& groups) const {
  const std::vector<std::size_t> leaders = leaders_of(groups);
  std::vector<std::vector<Bounds>> all(std::max<std::size_t>(profiles_.size(), 1),
                                       std::vector<Bounds>(leaders.size(), {0, kLargestSize}));
  for (std::size_t profile = 0; profile < profiles_.size(); ++profile) {
    for (std::size_t axis = 0; axis < groups.size(); ++axis) {
      const std::optional<Bounds> range = range_in(profiles_[profile], axis);
      if (!range) continue;
      Bounds& bounds = all[profile][symbol_of(leaders, groups[axis])];
      const Bounds both{std::max(bounds.low, range->low), std::min(bounds.high, range->high)};
      if (both.low <= both.high) bounds = both;  // The engine reports a profile that is malformed.
    }
  }
  return all;
}

std::set<FixedSizes> Inputs::fixed_by_profiles() const {
  std::set<FixedSizes> all;
  for (const ir::InputRanges& profile : profiles_) {
    FixedSizes fixed;
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      const std::optional<Bounds> range = range_in(profile, axis);
      if (range && range->low == range->high) fixed[by_name_[axis]] = range->low;
    }
    all.insert(fixed);
  }
  return all;
}

std::vector<Expr> Inputs::define(Scope& scope, const AxisGroups& groups, const FixedSizes& fixed) const {
  ir::Builder& builder = scope.builder();
  Shape symbols;
  std::vector<Expr> guards;
  std::set<std::string_view> taken;
  for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
    const auto& [input, position, name] = axes_[axis];
    const bool keeps_name = !name.empty() && taken.insert(name).second;
    symbols.push_back(groups[axis] != axis
                          ? symbols[groups[axis]]
                          : builder.new_symbol(keeps_name ? valid_utf8(name) : format("{}[{}]", input, position)));
    if (const auto size = fixed.find(axis); size != fixed.end())
      guards.insert(guards.end(), {symbols[axis] - size->second, size->second - symbols[axis]});
  }
  std::size_t axis = 0;
  for (const proto::ValueInfo& input : inputs_) {
    const std::string name = valid_utf8(input.name);
    try {
      if (!input.is_tensor) fail("it is not a tensor, and isobit takes only tensors. Use another file of this model.");
      const DType dtype = to_dtype(input.type);
      if (!input.shape) fail("its rank is unknown. Build with shapes that give it one.");
      Shape declared;
      Shape assumed;
      for (const proto::Dimension& dimension : *input.shape) {
        const bool is_open = dimension.size < 0;
        declared.push_back(is_open ? symbols[axis] : ops::in_range(dimension.size, 0, kLargestSize, "a dimension"));
        const auto size = is_open ? fixed.find(groups[axis++]) : fixed.end();
        assumed.push_back(size == fixed.end() ? declared.back() : size->second);
      }
      scope.define(input.name, ops::Value(builder, builder.reshape(builder.input(name, dtype, declared), assumed)));
    } catch (Error& error) {
      rethrow_at(format("input '{}'", name), error);
    }
  }
  return guards;
}

}  // namespace isobit::onnx
