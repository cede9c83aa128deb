#include "schedule/fusion.hpp"

#include <algorithm>
#include <bit>
#include <set>

#include "canonical/attention_mask.hpp"
#include "schedule/operands.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;
using Kind = Kernel::Kind;

/// A loose tensor is stored once it costs more than this: if several read each element, and in any case.
constexpr std::int64_t kSharedCostLimit = 6;
constexpr std::int64_t kCostLimit = 48;
/// But a mask would take the square of the length.
constexpr std::int64_t kMaskCostLimit = 4096;
/// Bounds a kernel's program and its list of buffers.
constexpr int kMostMembers = 48;
constexpr std::int64_t kLargestIndex = 256;

struct Readers {
  int count = 0;
  bool repeat_elements = false;
  bool need_memory = false;
  bool only_reduce = true;
  /// One of them is a reduction, or a map that only reductions read.
  bool some_reduce = false;
  /// One of them is attention's bias or its survey.
  bool mask = false;
  /// One of them makes codes, or reads them.
  bool meet_codes = false;
};

class Fuser {
 public:
  Fuser(const ir::Graph& graph, Layouts<ir::Graph>& layouts, const Traits& traits, const Turns& turns,
        std::optional<std::uint64_t> seed)
      : graph_(graph),
        layouts_(layouts),
        traits_(traits),
        turns_(turns),
        varies_(turns.varying_nodes(graph)),
        seed_(seed),
        readers_(graph.nodes.size()),
        placements_(graph.nodes.size()) {}

  Fusion run() && {
    find_readers();
    for (Id id = 0; id < graph_.size(); ++id) {
      if (can_wait(id)) {
        waiting_.insert(id);
      } else {
        place_after_inputs(id);
      }
    }
    while (!waiting_.empty()) place_after_inputs(*waiting_.begin());
    barrier_ = 0;
    for (int port = 0; port < std::ssize(graph_.outputs); ++port) {
      const Id id = graph_.outputs[port].id;
      if (placements_[ir::base_of(graph_, id)].port == port) continue;
      const Id whole = is_result_of_algorithm(id) ? ir::base_of(graph_, id) : id;
      if ((is_placed_result(graph_, id) || is_result_of_algorithm(id)) && placements_[whole].port < 0 &&
          !turns_.stacks(port)) {
        placements_[whole].port = port;
        continue;
      }
      add_store({.value = id, .index = {}, .layout = turns_.output_layout(port, graph_[id].shape), .port = port});
    }
    return {std::move(groups_), std::move(placements_)};
  }

 private:
  /// Whether an output is all that a scan, a sort or a transform writes, in its order. Not where those work in stages,
  /// nor in a loop, which may run them only once.
  [[nodiscard]] bool is_result_of_algorithm(Id id) const {
    const Node& base = graph_[ir::base_of(graph_, id)];
    if (base.op != Op::scan && base.op != Op::sort && base.op != Op::fft) return false;
    const Shape& shape = graph_[id].shape;
    const Index index = index_variables(shape);
    return !traits_.works_in_stages && turns_.carried == 0 && turns_.symbol < 0 &&
           product(shape) == product(base.shape) && layouts_.offset_in_base(id, index) == flatten(index, shape);
  }

  [[nodiscard]] bool reads_memory(const Node& node, std::size_t position) const {
    if (node.op == Op::gather || (node.op == Op::update && traits_.indexed_stores)) return position == 0;
    if (node.op == Op::attention)
      return position < 3 || compute_type(graph_[node.inputs[position]].dtype) != DType::f32;
    return ir::reads_memory(node.op);
  }

  [[nodiscard]] bool is_part_of_mask(Id id) const {
    const Node& node = graph_[id];
    const bool is_plane = (node.op == Op::map || node.op == Op::pad) && canonical::spans_queries_and_keys(node);
    return readers_[id].mask && (is_plane || node.op == Op::copy || node.op == Op::reduce);
  }

  /// A mask may also depend on a reduction of its own rows, through maps of one number for each query.
  [[nodiscard]] bool leads_to_mask(Id id) const {
    const Node& node = graph_[id];
    return is_part_of_mask(id) ||
           (readers_[id].mask && node.op == Op::map && node.rank() > 0 && node.shape.back() == 1);
  }

  /// Whether a map makes codes, or reads them, perhaps less their zero point.
  [[nodiscard]] bool meets_codes(const Node& map) const {
    return is_quantised(map.dtype) || std::ranges::any_of(map.inputs, [&](Id input) {
             const Node& x = graph_[input];
             return is_quantised(x.dtype) || (x.is(ir::Fn::sub) && is_quantised(graph_[x.inputs[0]].dtype));
           });
  }

  /// Layers that differ only in their scales and zero points share a GPU kernel, if it loads those.
  [[nodiscard]] bool is_loaded_scale(Id scalar) const {
    const Node& node = graph_[scalar];
    return traits_.tensor_cores && readers_[scalar].meet_codes && node.dtype == DType::f32 &&
           real_at(node.data, 0) != 0 && real_at(node.data, 0) != 1;
  }

  /// A view's readers count as its input's.
  void find_readers() {
    for (const ir::Port& port : graph_.outputs) {
      ++readers_[port.id].count;
      readers_[port.id].only_reduce = false;
    }
    for (Id id = graph_.size() - 1; id >= 0; --id) {
      const Node& node = graph_[id];
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        if (i > 0 && node.op == Op::map && node.inputs[i] == node.inputs[i - 1]) continue;
        Readers added{.count = 1,
                      .need_memory = reads_memory(node, i),
                      .only_reduce = node.op == Op::reduce && !is_unrolled(graph_, node),
                      .mask = node.op == Op::attention ? i >= 3 : leads_to_mask(id)};
        added.some_reduce = added.only_reduce || (node.op == Op::map && readers_[id].only_reduce);
        added.meet_codes = node.op == Op::map && meets_codes(node);
        if (ir::is_view(node.op)) added = readers_[id];
        Readers& readers = readers_[node.inputs[i]];
        readers.count += added.count;
        readers.repeat_elements |= added.repeat_elements || node.op == Op::broadcast || node.op == Op::window;
        readers.need_memory |= added.need_memory;
        readers.only_reduce &= added.only_reduce;
        readers.some_reduce |= added.some_reduce;
        readers.mask |= added.mask;
        readers.meet_codes |= added.meet_codes;
      }
    }
  }

  /// Quantised sums are four times as wide as what becomes of them. So their product waits for its first reader, and
  /// is then the latest kernel, which that reader joins.
  [[nodiscard]] bool can_wait(Id id) const {
    const Node& node = graph_[id];
    if (ir::is_view(node.op)) return waiting_.contains(node.inputs[0]);
    return (node.op == Op::matmul || node.op == Op::conv) && is_quantised(graph_[node.inputs[0]].dtype);
  }

  void place_after_inputs(Id id) {
    waiting_.erase(id);
    for (const Id input : graph_[id].inputs) {
      if (waiting_.contains(input)) place_after_inputs(input);
    }
    place(id);
  }

  void place(Id id) {
    const Node& node = graph_[id];
    Placement& placement = placements_[id];
    for (const Id input : node.inputs) placement.ready = std::max(placement.ready, placements_[input].ready);
    if (ir::is_view(node.op)) return place_view(id);
    if (!is_depthwise(node) && is_unrolled(graph_, node)) return place_loose(id);
    switch (node.op) {
      case Op::constant:
        placement.cost = node.data.elements() == 1 ? 0 : 1;
        placement.is_literal = node.data.elements() == 1 && !is_loaded_scale(id);
        [[fallthrough]];
      case Op::input:
      case Op::result: placement.stored = true; return;
      case Op::map:
        if (!join(id)) place_loose(id);
        return;
      case Op::gather:
        if (!follows_its_indices(id) || !join(id)) place_loose(id);
        return;
      case Op::copy:
        placement.stored = true;
        placement.ready = add_store({.value = node.inputs[0], .index = {}, .layout = layouts_.of(id), .owner = id});
        return;
      case Op::concat:
        if (!concatenate_in_place(id)) place_loose(id);
        return;
      case Op::reduce: return place_reduction(id);
      case Op::matmul: return start(id, Kind::contraction, node.shape, index_variables(node.shape));
      case Op::attention: return start(id, Kind::attention, node.shape, index_variables(node.shape));
      case Op::conv: return place_conv(id);
      case Op::scan: return place_whole(id, Kind::scan);
      case Op::sort: return place_whole(id, Kind::sort);
      case Op::suppress: return place_whole(id, Kind::suppress);
      case Op::pool_bins: return place_whole(id, Kind::pool_bins);
      case Op::fft: return place_whole(id, Kind::fft);
      case Op::scatter: return place_whole(id, Kind::scatter);
      case Op::update: return place_update(id);
      case Op::paged_attention: return place_whole(id, Kind::paged_attention);
      case Op::measure: return place_whole(id, Kind::measure);
      case Op::control: return place_whole(id, Kind::control);
      case Op::plugin: return place_whole(id, Kind::plugin);
      default: return place_loose(id);
    }
  }

  void make_member(Id id, int group, Index index) {
    placements_[id] = {.group = group, .index = std::move(index), .ready = group};
    if (!ir::is_view(graph_[id].op)) ++groups_[group].members;
  }

  int new_group(Id root, Kind kind, Shape extents) {
    groups_.push_back({.kind = kind, .root = root, .extents = std::move(extents)});
    return static_cast<int>(groups_.size()) - 1;
  }

  void start(Id id, Kind kind, Shape extents, Index index) {
    make_member(id, new_group(id, kind, std::move(extents)), std::move(index));
  }

  /// A group takes no more work once a later step has defined symbols, which that work might use.
  [[nodiscard]] bool is_open(int group) const { return group >= barrier_ && groups_[group].members < kMostMembers; }

  void place_whole(Id id, Kind kind) {
    placements_[id] = {.stored = true, .ready = new_group(id, kind, {})};
    groups_.back().has_program = false;
    if (ir::is_on_host(graph_[id].op)) barrier_ = static_cast<int>(groups_.size());
  }

  void place_update(Id id) {
    const Node& node = graph_[id];
    if (traits_.indexed_stores) {
      const Shape& shape = graph_[node.inputs[1]].shape;
      Layout within_row{.strides = Shape(shape.size())};
      within_row.strides.back() = 1;
      placements_[id] = {.stored = true, .ready = new_group(id, Kind::pointwise, shape)};
      groups_.back().stores.push_back({.value = node.inputs[1],
                                       .index = index_variables(shape),
                                       .layout = within_row,
                                       .owner = id,
                                       .rows = node.inputs[2]});
    } else {
      place_whole(id, Kind::scatter);
    }
    placements_[id].port = static_cast<int>(node.as<ir::attr::Position>().index);
  }

  [[nodiscard]] bool is_depthwise(const Node& node) const {
    return node.op == Op::conv && is_depthwise_product(node, graph_[node.inputs[1]].shape, traits_);
  }

  void place_conv(Id id) {
    const Shape& shape = graph_[id].shape;
    const Shape pixels(shape.begin(), shape.end() - 1);
    const std::int64_t groups = is_depthwise(graph_[id]) ? 1 : ir::geometry_of(graph_[id]).groups;
    const Shape extents{groups, product(pixels), floordiv(shape.back(), groups)};
    const Index variables = index_variables(extents);
    Index index = unflatten(variables[kRowIndex], pixels);
    index.push_back(variables[kBatchIndex] * extents[kColumnIndex] + variables[kColumnIndex]);
    start(id, Kind::contraction, extents, index);
  }

  void place_view(Id id) {
    const Node& node = graph_[id];
    const Node& input = graph_[node.inputs[0]];
    const Placement& source = placements_[node.inputs[0]];
    placements_[id].cost = source.cost;
    if (source.group < barrier_) return;
    Index index;
    if (node.op == Op::reshape) {
      index = reshape_index(source.index, input.shape, node.shape);
    } else if (node.op == Op::permute) {
      for (const std::int64_t axis : node.as<ir::attr::Permute>().order) index.push_back(source.index[axis]);
    } else if (node.op == Op::broadcast && spreads_over_its_row(node, source)) {
      index = groups_[source.group].element;
    } else {
      return;
    }
    std::int64_t complexity = 0;
    for (const Expr& position : index) complexity += position.complexity();
    if (complexity <= kLargestIndex) make_member(id, source.group, std::move(index));
  }

  [[nodiscard]] bool spreads_over_its_row(const Node& broadcast, const Placement& source) const {
    const Group& group = groups_[source.group];
    if (group.kind != Kind::reduction) return false;
    const Node& root = graph_[group.root];
    return source.index == placements_[group.root].index && graph_[broadcast.inputs[0]].shape == root.shape &&
           broadcast.shape == graph_[root.inputs[0]].shape;
  }

  [[nodiscard]] bool is_cut(Id id) const { return seed_ && mix(*seed_, id) % 5 == 0; }

  /// Whether a gather takes one element for each index, and those come from a pointwise kernel after its data's.
  [[nodiscard]] bool follows_its_indices(Id id) const {
    const Node& node = graph_[id];
    const int group = placements_[id].ready;
    return is_open(group) && groups_[group].kind == Kind::pointwise && placements_[node.inputs[0]].ready < group &&
           graph_[node.inputs[0]].rank() + 1 == std::ssize(node.inputs) && graph_[node.inputs[1]].shape == node.shape &&
           readers_[id].count == 1;
  }

  bool join(Id id) {
    const Node& node = graph_[id];
    const int group = placements_[id].ready;
    if (!is_open(group) || is_cut(id) || varies_[id] != varies_[groups_[group].root]) return false;
    if (is_part_of_mask(id) && groups_[group].kind == Kind::reduction) return false;
    const Index* index = nullptr;
    bool narrows = false;
    std::vector<Id> elsewhere;
    for (const Id input : node.inputs) {
      const Placement& operand = placements_[input];
      if (operand.ready != group) continue;
      if (operand.group != group || (index != nullptr && *index != operand.index)) {
        elsewhere.push_back(input);
        continue;
      }
      index = &operand.index;
      narrows = narrows || size_of(graph_[input].dtype) > size_of(node.dtype);
    }
    if (index == nullptr) return false;
    std::int64_t budget = kCostLimit;
    for (const Id input : elsewhere) {
      if (groups_[group].kind != Kind::reduction || !is_within_row(input, *index, group, budget)) return false;
    }
    // The reduction can compute it as it reads, which saves storing one more tensor or a wider one.
    if (readers_[id].only_reduce && readers_[id].count == 1 && !narrows && groups_[group].kind != Kind::reduction)
      return false;
    // And each reader can widen a narrow tensor again, for less than it costs to store the wide one.
    const bool widens = node.is(ir::Fn::cast) && size_of(node.dtype) > size_of(graph_[node.inputs[0]].dtype);
    if (widens && readers_[id].some_reduce && groups_[group].kind != Kind::reduction) return false;
    make_member(id, group, *index);
    return true;
  }

  /// Whether a reduction can compute `id` at `index` from memory and its own row's totals, in `budget` operations.
  /// That is how a rotary embedding joins the norm before it.
  bool is_within_row(Id id, const Index& index, int group, std::int64_t& budget) const {
    const Node& node = graph_[id];
    const Placement& placement = placements_[id];
    if (placement.ready < group) return true;
    if (placement.group == group && index == placement.index) return true;
    if (placement.stored || --budget < 0) return false;
    if (ir::is_view(node.op))
      return is_within_row(node.inputs[0], source_index(node, graph_[node.inputs[0]].shape, index), group, budget);
    if (node.op != Op::map && node.op != Op::concat) return false;
    Index source = index;
    return std::ranges::all_of(node.inputs, [&](Id input) {
      const bool is_within = is_within_row(input, source, group, budget);
      if (node.op == Op::concat) {
        const std::int64_t axis = node.as<ir::attr::Concat>().axis;
        source[axis] = source[axis] - graph_[input].shape[axis];
      }
      return is_within;
    });
  }

  void place_loose(Id id) {
    const Node& node = graph_[id];
    std::int64_t cost = 1 + std::ssize(node.exprs) * (node.op == Op::sizes ? 1 : 0);
    if (node.op == Op::map && (ir::needs_floats(node.fn) || node.fn == ir::Fn::pow)) cost = kSharedCostLimit;
    for (const Id input : node.inputs) cost += placements_[input].cost;
    placements_[id].cost = cost;
    const Readers& readers = readers_[id];
    const bool shared = readers.count > 1 || readers.repeat_elements;
    const std::int64_t limit = is_part_of_mask(id) ? kMaskCostLimit : shared ? kSharedCostLimit : kCostLimit;
    if (readers.need_memory || is_unrolled(graph_, node) || cost > limit || is_cut(-id)) {
      start(id, Kind::pointwise, node.shape, index_variables(node.shape));
    }
  }

  void place_reduction(Id id) {
    const Node& node = graph_[id];
    const Shape& shape = graph_[node.inputs[0]].shape;
    const Ints& axes = node.as<ir::attr::Reduce>().axes;
    const Placement& operand = placements_[node.inputs[0]];
    const int latest = static_cast<int>(groups_.size()) - 1;
    for (const int candidate : {operand.group, latest}) {
      if (!is_open(candidate) || groups_[candidate].kind != Kind::reduction || is_cut(id)) continue;
      const Group& group = groups_[candidate];
      const Node& root = graph_[group.root];
      const bool at_hand = operand.ready < candidate || (operand.group == candidate && operand.index == group.element);
      if (at_hand && root.as<ir::attr::Reduce>().axes == axes && graph_[root.inputs[0]].shape == shape)
        return make_member(id, candidate, placements_[group.root].index);
    }

    Shape padded;
    for (const std::int64_t axis : axes) {
      const auto size = static_cast<std::uint64_t>(shape[axis].constant().value_or(0));
      padded.push_back(padded.empty() ? shape[axis] : static_cast<std::int64_t>(std::bit_ceil(size)));
    }
    Shape extents = node.shape;
    extents.push_back(product(padded));
    start(id, Kind::reduction, extents, index_variables(node.shape));
    Group& group = groups_.back();
    group.element = placements_[id].index;
    const Index positions = unflatten(Expr::index(node.rank(), extents.back()), padded);
    for (std::size_t i = 0; i < positions.size(); ++i) {
      const std::int64_t axis = axes[i];
      group.element[axis] = positions[i];
      if (padded[i] != shape[axis]) group.guards.push_back(shape[axis] - 1 - positions[i]);
    }
  }

  /// Has the group that holds the value write it, or else a new one. Returns the group.
  int add_store(Store store) {
    const Placement& source = placements_[store.value];
    const Shape& shape = graph_[store.value].shape;
    const bool held = is_open(source.group);
    store.index = held ? source.index : index_variables(shape);
    const int group = held ? source.group : new_group(store.value, Kind::pointwise, shape);
    ++groups_[group].members;
    groups_[group].stores.push_back(std::move(store));
    return group;
  }

  /// Each part is written straight into its place, if that takes no more kernels than copying the whole would.
  bool concatenate_in_place(Id id) {
    const Node& node = graph_[id];
    const auto unheld = std::ranges::count_if(node.inputs, [&](Id part) { return !is_open(placements_[part].group); });
    if (!readers_[id].need_memory || unheld > 1 || is_cut(id)) {
      if (std::ssize(node.inputs) <= kCostLimit) return false;
    }
    const std::int64_t axis = node.as<ir::attr::Concat>().axis;
    Layout layout = layouts_.of(id);
    placements_[id] = {.stored = true};
    for (const Id part : node.inputs) {
      placements_[id].ready =
          std::max(placements_[id].ready, add_store({.value = part, .index = {}, .layout = layout, .owner = id}));
      layout.start = layout.start + graph_[part].shape[axis] * layout.strides[axis];
    }
    return true;
  }

  const ir::Graph& graph_;
  Layouts<ir::Graph>& layouts_;
  const Traits& traits_;
  const Turns& turns_;
  std::vector<bool> varies_;
  std::optional<std::uint64_t> seed_;
  std::vector<Readers> readers_;
  std::vector<Placement> placements_;
  std::vector<Group> groups_;
  std::set<Id> waiting_;
  int barrier_ = 0;
};

}  // namespace

Fusion fuse(const ir::Graph& graph, Layouts<ir::Graph>& layouts, const Traits& traits, const Turns& turns,
            std::optional<std::uint64_t> seed) {
  return Fuser(graph, layouts, traits, turns, seed).run();
}

}  // namespace isobit::schedule
