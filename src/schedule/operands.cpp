#include "schedule/operands.hpp"

#include <algorithm>

#include "canonical/attention_mask.hpp"
#include "ir/attention.hpp"
#include "ir/weight_blocks.hpp"
#include "math/ranking.hpp"
#include "schedule/attention_mask.hpp"
#include "schedule/narrow_weights.hpp"
#include "schedule/positions.hpp"
#include "schedule/reductions.hpp"
#include "schedule/weight_blocks.hpp"

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

/// Of a convolution that a scalar program spells out.
constexpr std::int64_t kMostTerms = 49;
/// In each of its groups.
constexpr std::int64_t kMostThinFilters = 8;

class Preparer {
 public:
  Preparer(Builder& builder, const Traits& traits) : b_(builder), traits_(traits), layouts_(builder) {}

  Id prepare(Node node) {
    switch (node.op) {
      case Op::matmul: return matmul(std::move(node));
      case Op::conv: return conv(std::move(node));
      case Op::attention: return attention(std::move(node));
      case Op::paged_attention:
        for (std::size_t i = 0; i < node.inputs.size(); ++i) {
          const bool is_cache = i == PagedAttention::kKeys || i == PagedAttention::kValues;
          node.inputs[i] =
              is_cache ? with_adjacent_channels(node.inputs[i], 0, ir::kBytesPerLoad / 2) : dense(node.inputs[i]);
        }
        break;
      case Op::update:
        if (!traits_.indexed_stores) node.inputs = {node.inputs[0], dense(node.inputs[1]), dense(node.inputs[2])};
        break;
      case Op::reshape:
        if (joins_heads(node)) return dense(b_.add(std::move(node)));
        break;
      case Op::reduce: return add_reduction(b_, layouts_, node, traits_);
      case Op::gather:
        if (!leading_strides(b_, layouts_, node.inputs[0], node.inputs.size() - 1))
          node.inputs[0] = b_.copy(node.inputs[0]);
        break;
      case Op::sort:
      case Op::suppress: return ranking(std::move(node));
      case Op::scan:
        if (!scans_in_place(node)) node.inputs[0] = dense(node.inputs[0]);
        break;
      case Op::scatter:
      case Op::pool_bins:
      case Op::fft:
      case Op::measure:
      case Op::control:
      case Op::plugin:
        for (Id& input : node.inputs) input = dense(input);
        break;
      default: break;
    }
    return b_.add(std::move(node));
  }

 private:
  Id dense(Id x) {
    const Index index = index_variables(b_.shape(x));
    return layouts_.offset_in_base(x, index) == flatten(index, b_.shape(x)) ? x : b_.copy(x);
  }

  /// Whether its interleaved rows need not be transposed: it is a forward sum of float32, with enough for a vector.
  bool scans_in_place(const Node& scan) {
    const ir::ScanOrder& order = scan.as<ir::attr::Scan>().order;
    if (!traits_.interleaved_scans || scan.dtype != DType::f32 || b_.dtype(scan.inputs[0]) != DType::f32 ||
        scan.fn != Fn::add || order.group == 0 || order.from_end)
      return false;
    const int axes = layouts_.interleaved_axes(scan.inputs[0]);
    return axes > 0 &&
           product(std::span(scan.shape).last(axes + 1).first(axes)).bounds().high >= traits_.panel_lanes / 4;
  }

  /// The CPU's attention writes joined heads as fast as separate ones, which every reader would have to gather.
  [[nodiscard]] bool joins_heads(const Node& reshape) const {
    const Node& heads = b_[reshape.inputs[0]];
    return !traits_.tensor_cores && heads.op == Op::permute && reshape.rank() < heads.rank() &&
           b_[ir::base_of(b_, reshape.inputs[0])].op == Op::attention;
  }

  Id ranking(Node node) {
    const bool is_sort = node.op == Op::sort;
    b_.require_nonnegative(math::kLongestRanking - 1 - b_.shape(node.inputs[is_sort ? 0 : 1]).back(),
                           "2^31 elements or more are sorted together");
    for (Id& input : node.inputs) {
      if (!is_sort && is_half(b_.dtype(input))) input = widened(input);
      const bool may_stay = !is_sort && traits_.strided_scores && &input == &node.inputs[1];
      if (!may_stay || !strided_operand(b_, layouts_, input, 0)) input = dense(input);
    }
    return b_.add(std::move(node));
  }

  static bool is_tensor_core_sum(const Node& node) { return ir::sum_order_of(node).summation != ir::Summation::fma; }

  Id converted(Id x, DType dtype) {
    const Id base = ir::base_of(b_, x);
    return ir::replay_views(b_, x, base, b_.cast(base, dtype));
  }
  Id widened(Id x) { return converted(x, DType::f32); }

  /// `x` with adjacent channels, in the type and the alignment that `user` needs.
  Id streamed(Id x, const Node& user, std::int64_t groups = 0) {
    if (!is_tensor_core_sum(user)) return with_adjacent_channels(widened(x), groups, 1);
    // Only TMA feeds float8 products, and it takes neither repeated nor reversed rows.
    if (traits_.tensor_cores && b_.dtype(x) == kFloat8) x = dense(x);
    const auto size = static_cast<std::int64_t>(size_of(b_.dtype(x)));
    return with_adjacent_channels(x, groups, traits_.tensor_cores ? ir::kBytesPerLoad / size : 1);
  }

  Id with_adjacent_channels(Id x, std::int64_t groups, std::int64_t alignment) {
    const Shape shape = b_.shape(x);
    const Expr channels = floordiv(shape.back(), std::max<std::int64_t>(groups, 1));
    if (const std::optional<Operand> operand = strided_operand(b_, layouts_, x, groups)) {
      const auto aligned = [&](const Expr& value) { return is_multiple(value, alignment); };
      const bool adjacent = operand->strides.back() == 1 || channels == 1;
      if (adjacent && aligned(operand->offset) &&
          std::all_of(operand->strides.begin(), operand->strides.end() - 1, aligned))
        return x;
    }
    if (groups <= 1 || is_multiple(channels, alignment))
      return b_.copy(x, is_multiple(channels, alignment) ? 1 : alignment);
    Shape split = shape;
    split.back() = groups;
    split.push_back(channels);
    return b_.reshape(b_.copy(b_.reshape(x, split), alignment), shape);
  }

  /// The type in which an FMA sum's weights[batch, column, tap, channel] are packed.
  [[nodiscard]] DType packed_type(Id weights, const Node& user) const {
    // Smaller weights stay in the caches anyway.
    constexpr std::int64_t kLeastNarrowed = 1 << 16;
    const Shape& shape = b_.shape(weights);
    const bool depthwise = user.op == Op::conv && is_depthwise_product(user, b_.shape(user.inputs[1]), traits_);
    if (!traits_.half_weights || depthwise || traits_.is_thin(shape[1]) || is_quantised(b_.dtype(weights)))
      return DType::f32;
    for (const DType half : {DType::bf16, DType::f16}) {
      if (product(shape).bounds().low >= kLeastNarrowed && fits_exactly(b_, weights, half)) return half;
    }
    return b_.dtype(weights);
  }

  /// Stores weights[batch, column, tap, channel] as Traits describes, and returns a view of that with their shape.
  Id packed(Id weights, const Node& user) {
    const bool rows = traits_.tensor_cores && is_tensor_core_sum(user);
    if (!is_tensor_core_sum(user)) weights = converted(weights, packed_type(weights, user));
    const Shape shape = b_.shape(weights);
    const bool is_exact = ir::sum_order_of(user).summation == ir::Summation::exact;
    const std::int64_t width = rows ? kRowGroup : traits_.panel_width_for(shape[1], is_exact);
    const Expr blocks = ceildiv(shape[1], width);
    const std::int64_t together = rows ? instruction_depth(b_.dtype(weights)) : is_exact ? kIntegerGroup : 1;
    const Expr channels = ceildiv(shape[3], together) * together;
    const Id padded = b_.pad(weights, Shape(4, 0), {0, blocks * width - shape[1], 0, channels - shape[3]},
                             b_.scalar(b_.dtype(weights), 0));
    Shape split = rows ? Shape{shape[0], blocks, 4, 4, 2, shape[2], channels}
                       : Shape{shape[0], blocks, width, shape[2], channels};
    Ints order = rows ? Ints{0, 1, 3, 2, 4, 5, 6} : Ints{0, 1, 3, 4, 2};
    if (is_exact && !rows) {
      split.back() = floordiv(channels, together);
      split.emplace_back(together);
      order.push_back(5);
    }
    const Id stored = b_.copy(b_.permute(b_.reshape(padded, split), order));
    return b_.slice(b_.reshape(b_.permute(stored, ir::inverse_order(order)), b_.shape(padded)), Shape(4, 0), shape,
                    Ints(4, 1));
  }

  /// Merges all but the last two axes.
  Id with_one_batch_axis(Id x) {
    const Shape& shape = b_.shape(x);
    return b_.reshape(x, {product(std::span(shape).first(shape.size() - 2)), shape[shape.size() - 2], shape.back()});
  }

  Id matmul(Node node) {
    const Shape result = node.shape;
    Id a = node.inputs[0];
    if (b_.rank(node.inputs[1]) == 2)
      a = b_.reshape(a, {product(std::span(result).first(result.size() - 1)), b_.shape(a).back()});
    a = streamed(with_one_batch_axis(a), node);
    node.inputs[0] = a;
    if (ir::has_weight_blocks(node)) {
      pack_weight_blocks(b_, node);
    } else {
      const Id columns = b_.permute(with_one_batch_axis(node.inputs[1]), {0, 2, 1});
      const Shape shape = b_.shape(columns);
      const Id weights = packed(b_.reshape(columns, {shape[0], shape[1], 1, shape[2]}), node);
      node.inputs[1] = b_.permute(b_.reshape(weights, shape), {0, 2, 1});
    }
    node.shape = {b_.shape(a)[0], b_.shape(a)[1], result.back()};
    return b_.reshape(b_.add(std::move(node)), result);
  }

  /// Filters lie innermost, so that a vector of results loads a vector of weights.
  Id unrolled_conv(Node node) {
    const Ints order = ir::moved_axis(node.rank(), 0, node.rank() - 1);
    node.inputs[1] = b_.permute(b_.copy(b_.permute(node.inputs[1], order)), ir::inverse_order(order));
    return b_.add(std::move(node));
  }

  /// A product's tiles would be nearly empty.
  [[nodiscard]] bool has_thin_groups(const Node& conv) const {
    const Shape& filter = b_.shape(conv.inputs[1]);
    const std::int64_t groups = conv.as<ir::attr::Conv>().groups;
    const std::int64_t terms = product(std::span(filter).subspan(1)).bounds().high;
    return !traits_.depthwise_products && !is_tensor_core_sum(conv) && groups > 1 && terms > 0 && terms <= kMostTerms &&
           filter[0].bounds().high <= kMostThinFilters * groups && conv.shape.size() < ir::kHighestRank;
  }

  /// A depthwise convolution over one more axis, the channels of a group, has the same terms in the same order.
  Id as_depthwise(Node node) {
    const Shape result = node.shape;
    const int last = node.rank() - 1;
    auto& geometry = node.as<ir::attr::Conv>();
    Shape filter = b_.shape(node.inputs[1]);
    Shape split = b_.shape(node.inputs[0]);
    split.back() = geometry.groups;
    split.push_back(filter.back());
    filter.emplace_back(1);
    const Id x = b_.reshape(with_adjacent_channels(node.inputs[0], 1, 1), split);
    node.inputs = {b_.permute(x, ir::moved_axis(last + 2, last + 1, last)), b_.reshape(node.inputs[1], filter)};
    node.shape.insert(node.shape.end() - 1, 1);
    node.exprs.emplace_back(0);
    geometry.strides.push_back(1);
    geometry.dilations.push_back(1);
    return b_.reshape(unrolled_conv(std::move(node)), result);
  }

  Id conv(Node node) {
    const Id filter = node.inputs[1];
    const Shape shape = b_.shape(filter);
    const int last = node.rank() - 1;
    const ir::ConvGeometry geometry = ir::geometry_of(node);
    const bool depthwise = is_depthwise_product(node, shape, traits_);
    if (!depthwise && is_unrolled(b_, node)) {
      node.inputs[0] = with_adjacent_channels(node.inputs[0], 1, 1);
      return unrolled_conv(std::move(node));
    }
    if (has_thin_groups(node)) return as_depthwise(std::move(node));
    const Expr taps = product(std::span(shape).subspan(1, last - 1));
    const bool same_space = std::equal(node.shape.begin(), node.shape.end() - 1, b_.shape(node.inputs[0]).begin());
    const bool unmoved = std::ranges::count(geometry.strides, 1) == last - 1 && geometry.padding == Shape(last - 1, 0);
    if (taps == 1 && geometry.groups == 1 && same_space && unmoved) {
      const Id weights = b_.permute(b_.reshape(filter, {shape[0], shape[last]}), {1, 0});
      return matmul({.op = Op::matmul,
                     .dtype = node.dtype,
                     .shape = node.shape,
                     .inputs = {node.inputs[0], weights},
                     .attributes = ir::attr::Matmul{ir::sum_order_of(node)}});
    }
    const std::int64_t groups = depthwise ? 1 : geometry.groups;
    const Id weights = packed(b_.reshape(filter, {groups, floordiv(shape[0], groups), taps, shape[last]}), node);
    node.inputs = {streamed(node.inputs[0], node, groups), b_.reshape(weights, shape)};
    return b_.add(std::move(node));
  }

  /// A part of a bias that lies transposed is stored again. So is a mask of keys that each score would have to look up.
  Id with_adjacent_keys(Id x) {
    const Expr offset = layouts_.offset_in_base(x, index_variables(b_.shape(x)));
    const std::optional<Expr> stride = uniform_stride(offset, b_.rank(x) - 1);
    if (!canonical::spans_queries_and_keys(b_[x])) {
      const bool is_plain = stride && uniform_stride(offset, b_.rank(x) - 2);
      return is_plain && b_[ir::base_of(b_, x)].op != Op::gather ? x : b_.copy(x);
    }
    return stride && (*stride == 0 || *stride == 1 || !stride->constant()) ? x : b_.copy(x);
  }

  Id head_rows(Id x, bool on_tensor_cores) {
    x = with_one_batch_axis(on_tensor_cores ? x : widened(x));
    const auto alignment = static_cast<std::int64_t>(traits_.aligns_heads ? 16 / size_of(b_.dtype(x)) : 1);
    const Expr size = b_.shape(x).back();
    if (is_multiple(size, alignment)) return with_adjacent_channels(x, 0, alignment);
    const Shape after{0, 0, ceildiv(size, alignment) * alignment - size};
    return b_.slice_axis(b_.copy(b_.pad(x, Shape(3, 0), after, b_.scalar(b_.dtype(x), 0))), 2, 0, size);
  }

  /// Whether each `group` of adjacent heads of x[…, heads, keys, size] lies in one place.
  bool repeats_heads(Id x, std::int64_t group) {
    const int axis = b_.rank(x) - 3, member = b_.rank(x);
    Index index = index_variables(b_.shape(x));
    index[axis] = Expr::index(axis, floordiv(b_.shape(x)[axis], group)) * group + Expr::index(member, group);
    return !layouts_.offset_in_base(x, index).uses_index(member);
  }

  /// In a decoding step, the heads that share their keys and their mask become the queries of one, which reads those
  /// keys once.
  Node with_heads_as_queries(Node node) {
    constexpr std::int64_t kMostQueries = 64;
    const int axis = node.rank() - 3;
    if (axis < 0 || node.shape[axis + 1] != 1) return node;
    const std::int64_t heads = node.shape[axis].constant().value_or(1);
    std::int64_t group = std::min(heads, kMostQueries);
    while (group > 1 &&
           (heads % group != 0 || !repeats_heads(node.inputs[1], group) || !repeats_heads(node.inputs[2], group)))
      --group;
    if (group <= 1) return node;
    const auto grouped = [&](Shape shape, bool has_queries) {
      shape[axis] = heads / group;
      if (has_queries) shape[axis + 1] = group;
      return shape;
    };
    Ints steps(node.rank(), 1);
    steps[axis] = group;
    std::vector<Id> inputs{b_.reshape(node.inputs[0], grouped(b_.shape(node.inputs[0]), true))};
    for (const Id x : std::span(node.inputs).subspan(1, 2))
      inputs.push_back(b_.slice(x, Shape(node.rank(), 0), grouped(b_.shape(x), false), steps));
    const ir::AttentionInputs given(b_, node);
    for (const Id x : std::span(node.inputs).subspan(3)) {
      const Id compact = canonical::unrepeated(b_, x);
      if (b_.shape(compact)[axis] != 1) return node;
      inputs.push_back(b_.broadcast(compact, grouped(b_.shape(x), x != given.first_key && x != given.scale)));
    }
    node.inputs = std::move(inputs);
    node.shape = grouped(node.shape, true);
    return node;
  }

  Id attention(Node node) {
    const Shape result = node.shape;
    node = with_heads_as_queries(std::move(node));
    const ir::AttentionInputs given(b_, node);
    ir::AttentionOrder& order = node.as<ir::attr::Attention>().order;
    std::vector<Id> inputs;
    for (const Id x : std::span(node.inputs).first(3))
      inputs.push_back(head_rows(x, order.summation == ir::Summation::tensor_core));
    std::vector<Id> terms;
    terms.reserve(given.biases.size());
    for (const Id bias : given.biases)
      terms.push_back(canonical::unrepeated(
          b_, bias, [&](Id leaf) { return with_adjacent_keys(canonical::unrepeated(b_, as_positions(b_, leaf))); }));
    bool hides = false;
    if (!terms.empty()) {
      const AttentionMask mask = plan_mask(b_, node, terms);
      Shape shape = b_.shape(given.biases[0]);
      inputs.push_back(with_one_batch_axis(b_.broadcast(mask.bias, shape)));
      for (Expr& size : std::span(shape).last(2)) size = ceildiv(size, ir::kSurveyCell);
      if (mask.survey) inputs.push_back(with_one_batch_axis(b_.broadcast(*mask.survey, shape)));
      hides = mask.hides;
    }
    if (given.scale) inputs.push_back(with_one_batch_axis(*given.scale));
    if (given.first_key) inputs.push_back(with_one_batch_axis(*given.first_key));
    order.hides_masked_keys = hides;
    node.inputs = inputs;
    node.shape = b_.shape(inputs[0]);
    node.shape.back() = result.back();
    return b_.reshape(b_.add(std::move(node)), result);
  }

  Builder& b_;
  const Traits& traits_;
  Layouts<Builder> layouts_;
};

}  // namespace

std::optional<Expr> uniform_stride(const Expr& offset, int index) {
  std::optional<Expr> stride = offset.stride_of(index);
  bool uniform = stride.has_value();
  if (stride)
    stride->for_each_variable([&](const Atom& variable) { uniform = uniform && variable.kind == Atom::Kind::symbol; });
  return uniform ? stride : std::nullopt;
}

ir::Graph prepare_operands(ir::Graph graph, const Traits& traits) {
  std::optional<Preparer> preparer;
  return ir::rewrite(std::move(graph), [&](Builder& b, Node node, Id) {
    if (!preparer) preparer.emplace(b, traits);
    return preparer->prepare(std::move(node));
  });
}

bool is_depthwise_product(const Node& conv, const Shape& filter, const Traits& traits) {
  const std::int64_t groups = conv.as<ir::attr::Conv>().groups;
  if (!traits.depthwise_products || groups == 1 || filter[0] != filter.back() * groups) return false;
  const std::int64_t channels = filter.back().constant().value_or(0);
  return channels == 1 || (channels > 1 && channels < traits.panel_lanes && traits.panel_lanes % channels == 0 &&
                           conv.as<ir::attr::Conv>().order.summation == ir::Summation::fma);
}

template <class Nodes>
bool is_unrolled(const Nodes& nodes, const Node& node) {
  const auto is_few = [](const Expr& terms, std::int64_t most) {
    return terms.constant() && terms != 0 && terms.bounds().high <= most;
  };
  if (node.op == Op::conv) {
    const Shape& filter = nodes[node.inputs[1]].shape;
    return node.as<ir::attr::Conv>().groups > 1 && filter.back() == 1 &&
           is_few(product(std::span(filter).subspan(1)), kMostTerms);
  }
  if (node.op != Op::reduce) return false;
  Expr terms = 1;
  for (const std::int64_t axis : node.as<ir::attr::Reduce>().axes) terms = terms * nodes[node.inputs[0]].shape[axis];
  bool pools = false;
  for (Id id = node.inputs[0]; ir::is_view(nodes[id].op); id = nodes[id].inputs[0])
    pools = pools || nodes[id].op == Op::window;
  return is_few(terms, pools ? 32 : 4);
}

template <class Nodes>
std::optional<Operand> strided_operand(const Nodes& nodes, Layouts<Nodes>& layouts, Id id, std::int64_t groups) {
  Shape shape = nodes[id].shape;
  if (groups > 0) shape.back() = floordiv(shape.back(), groups);
  Index index = index_variables(shape, groups > 0 ? 1 : 0);
  if (groups > 0) index.back() = index.back() + Expr::index(kBatchIndex, groups) * shape.back();
  Operand operand{.offset = layouts.offset_in_base(id, index)};
  for (int variable = 1; variable < std::ssize(shape) + (groups > 0 ? 1 : 0); ++variable) {
    const std::optional<Expr> stride = uniform_stride(operand.offset, variable);
    if (!stride) return std::nullopt;
    operand.strides.push_back(*stride);
    operand.offset = operand.offset.with_index(variable, 0);
  }
  return operand;
}

template <class Nodes>
std::optional<Shape> leading_strides(const Nodes& nodes, Layouts<Nodes>& layouts, Id id, std::size_t count) {
  const Expr offset = layouts.offset_in_base(id, index_variables(nodes[id].shape));
  Shape strides;
  for (std::size_t axis = 0; axis < count; ++axis) {
    const std::optional<Expr> stride = uniform_stride(offset, static_cast<int>(axis));
    if (!stride) return std::nullopt;
    strides.push_back(*stride);
  }
  return strides;
}

template bool is_unrolled(const ir::Graph&, const Node&);
template bool is_unrolled(const Builder&, const Node&);
template std::optional<Operand> strided_operand(const ir::Graph&, Layouts<ir::Graph>&, Id, std::int64_t);
template std::optional<Shape> leading_strides(const ir::Graph&, Layouts<ir::Graph>&, Id, std::size_t);

}  // namespace isobit::schedule
