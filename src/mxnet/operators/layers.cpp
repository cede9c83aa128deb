// Products, convolutions, pooling, normalisations and softmax.
#include "base/errors.hpp"
#include "base/text.hpp"
#include "mxnet/operators.hpp"
#include "ops/convolution.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/normalisation.hpp"
#include "ops/pooling.hpp"
#include "ops/reduction.hpp"

namespace isobit::mxnet {
namespace {

/// x, with a size that the weights decide in place of one that may be open.
Value with_size(Value x, int axis, const Expr& size, std::string_view what) {
  x.builder().require_equal(x.size(axis), size,
                            format("its weights need {} {}, and its input has the shape {}", to_string(size), what,
                                   to_string(x.shape(), x.builder().symbols())));
  return reshape_axes(x, x.axis(axis), x.axis(axis) + 1, {size});
}

Value flatten(Value x) { return reshape_axes(x, 1, x.rank(), {-1}); }
Ints spatial_axes(Value x) { return ops::axis_range(2, x.rank()); }

ops::OptionalValue bias_of(const Call& c, bool no_bias_by_default = false) {
  return c.flag("no_bias", no_bias_by_default) ? std::nullopt : ops::OptionalValue(c.input(2));
}

Value fully_connected(const Call& c) {
  const Value x = c.flag("flatten", true) ? flatten(c.input()) : c.input();
  const Value weight = c.input(1);
  weight.expect_rank(2, 2);
  if (weight.size(0) != c.integer("num_hidden")) reject("its weights do not have num_hidden rows");
  return gemm(with_size(x, -1, weight.size(1), "features"), transpose(weight), bias_of(c));
}

ops::Window window_of(const Call& c) {
  static_cast<void>(c.choice<int>("layout", {{"NCW", 1}, {"NCHW", 2}, {"NCDHW", 3}}));
  return {.size = c.integers("kernel"),
          .strides = c.integers("stride"),
          .dilations = c.integers("dilate"),
          .before = c.integers("pad"),
          .after = c.integers("pad")};
}

Value filter_of(const Call& c) {
  const Value filter = c.input(1);
  if (taps_of(filter) != c.integers("kernel")) reject("its weights do not have the size of its kernel");
  return filter;
}

Value convolution(const Call& c) {
  const Value x = c.input();
  const Value filter = filter_of(c);
  const std::int64_t groups = ops::positive(c.integer("num_group", 1), "num_group");
  if (filter.size(0) != c.integer("num_filter")) reject("its weights do not have num_filter filters");
  return conv(with_size(x, 1, filter.size(1) * groups, "channels"), filter, bias_of(c), window_of(c), groups);
}

Value deconvolution(const Call& c) {
  const Value x = c.input();
  const Value filter = filter_of(c);
  const std::int64_t groups = ops::positive(c.integer("num_group", 1), "num_group");
  if (filter.size(1) * groups != c.integer("num_filter")) reject("its weights do not have num_filter filters");
  ops::TransposedSize size{.extra = c.integers("adj")};
  if (const Ints target = c.integers("target_shape"); target != Ints(target.size(), 0)) size = {.space = target};
  return conv_transpose(with_size(x, 1, filter.size(0), "channels"), filter, bias_of(c, true), window_of(c), groups,
                        size);
}

enum class Pool : std::uint8_t { max, avg, sum, lp };

Value pool_everything(Value x, Pool kind, std::int64_t p) {
  x.expect_rank(3);
  if (kind == Pool::lp) return norm(x, spatial_axes(x), p);
  return kind == Pool::avg ? mean(x, spatial_axes(x))
                           : reduce(kind == Pool::max ? Fn::max : Fn::add, x, spatial_axes(x));
}

/// MXNet rounds up even where the last window then holds only padding, and its back ends differ on that result.
void expect_no_empty_window(Value x, const std::vector<ops::Sweep>& sweeps) {
  for (std::size_t axis = 0; axis < sweeps.size(); ++axis) {
    const ops::Sweep& sweep = sweeps[axis];
    const Expr room = x.shape()[axis + 2] + sweep.before + sweep.after - sweep.extent();
    x.builder().require_equal(sweep.count, ceildiv(room, sweep.stride) + 1,
                              "at this size the last window of pooling_convention=full lies outside the input. Use "
                              "another input size, or the convention valid.");
  }
}

Value pooling(const Call& c) {
  using enum Pool;
  const Value x = c.input();
  const Pool kind = c.choice<Pool>("pool_type", {{"max", max}, {"avg", avg}, {"sum", sum}, {"lp", lp}});
  const bool count_padding = c.flag("count_include_pad", true);
  const std::int64_t p = c.integer("p_value", 0);
  // For an odd p MXNet keeps the signs, which is no norm.
  if (kind == lp && p != 2) c.refuse("p_value");
  ops::Window window = window_of(c);
  window.round_up = c.choice<bool>("pooling_convention", {{"valid", false}, {"full", true}});
  if (c.flag("global_pool")) return pool_everything(x, kind, p);

  x.expect_rank(3);
  const std::vector<ops::Sweep> sweeps = sweeps_over(x.sizes(2, x.rank()), window);
  if (window.round_up) expect_no_empty_window(x, sweeps);
  if (kind == max) return max_pool(x, window);
  if (kind == avg) return average_pool(x, window, count_padding);
  if (kind == lp) return norm_pool(x, window, p);
  const Ints taps = ops::tap_axes(sweeps.size());
  return squeeze(ops::sum(unfold(x, sweeps, 0), taps), taps);
}

Value upsampling(const Call& c) {
  c.ignore({"num_filter", "multi_input_mode", "num_args"});
  static_cast<void>(c.choice<bool>("sample_type", {{"nearest", true}}));
  if (c.inputs().size() != 1) c.refuse("num_args");
  const std::int64_t scale = ops::positive(c.integer("scale"), "scale");
  c.input().expect_rank(4, 4);
  return repeat_each(repeat_each(c.input(), 2, scale), 3, scale);
}

Value batch_norm(const Call& c) {
  c.ignore({"momentum", "use_global_stats", "output_mean_var"});
  const std::int64_t axis = c.integer("axis", 1);
  const Value x = move_axis(c.input(), axis, 1);
  const Value shift = c.input(2);
  const Value scale = c.flag("fix_gamma", true) ? ops::full(x.builder(), shift.dtype(), shift.shape(), 1) : c.input(1);
  const Value y = ops::batch_norm(with_size(x, 1, shift.size(0), "channels"), scale, shift, {c.input(3), c.input(4)},
                                  c.real("eps", 1e-3F));
  return move_axis(y, 1, axis);
}

Value layer_norm(const Call& c) {
  c.ignore({"output_mean_var"});
  const Value x = c.input();
  const int axis = x.axis(c.integer("axis", -1));
  const auto along_axis = [&](Value vector) { return with_trailing_axes(vector, x.rank() - 1 - axis); };
  return ops::layer_norm(with_size(x, axis, c.input(1).size(0), "features"), {axis},
                         {along_axis(c.input(1)), along_axis(c.input(2))}, c.real("eps", 1e-5F));
}

Value instance_norm(const Call& c) {
  const Value x = c.input();
  return ops::instance_norm(with_size(x, 1, c.input(1).size(0), "channels"), {c.input(1), c.input(2)},
                            c.real("eps", 1e-3F));
}

Value l2_normalisation(const Call& c) {
  const Value x = c.input();
  const Ints axes = c.choice<Ints>(
      "mode", {{"instance", ops::axis_range(1, x.rank())}, {"channel", {1}}, {"spatial", spatial_axes(x)}});
  return rounded_once(x, [&](Value v) { return v / sqrt(sum(v * v, axes) + c.real("eps", 1e-10)); });
}

Value local_response_norm(const Call& c) {
  return ops::local_response_norm(
      c.input(), {c.integer("nsize"), c.real("alpha", 1e-4), c.real("beta", 0.75), c.real("knorm", 2)});
}

template <Value (*Softmax)(Value, std::int64_t)>
Value softmax(const Call& c) {
  if (c.flag("use_length")) c.refuse("use_length");
  const Value x = cast(c.input(), c.dtype("dtype", c.input().dtype()));
  return Softmax(c.has("temperature") ? x / c.real("temperature") : x, c.integer("axis", -1));
}

Value softmax_activation(const Call& c) {
  return ops::softmax(c.input(), c.choice<int>("mode", {{"instance", -1}, {"channel", 1}}));
}

Value softmax_output(const Call& c) {
  c.ignore({"grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha", "preserve_shape"});
  if (c.flag("multi_output")) return ops::softmax(c.input(), 1);
  if (c.flag("preserve_shape")) return ops::softmax(c.input(), -1);
  return reshape(ops::softmax(flatten(c.input()), 1), c.input().shape());
}

Value embedding(const Call& c) {
  c.ignore({"input_dim", "output_dim", "dtype", "sparse_grad"});
  // MXNet clamps a negative index, where take would count from the end.
  const Value indices = maximum(cast(c.input(), DType::i64), 0);
  return take(c.input(1), indices, 0);
}

template <int LeastRank, int HighestRank>
Value dot(const Call& c) {
  const auto operand = [&](std::size_t position, std::string_view transposed) {
    c.input(position).expect_rank(LeastRank, HighestRank);
    return c.flag(transposed) ? transpose(c.input(position)) : c.input(position);
  };
  const Value a = operand(0, "transpose_a");
  return matmul(a, operand(1, "transpose_b"));
}

}  // namespace

OperatorTable layer_operators() {
  using enum Role;
  return {
      {"BatchNorm", {batch_norm, per_channel}},
      {"Convolution", {convolution, layer}},
      {"Deconvolution", {deconvolution, layer}},
      {"Embedding", {embedding, layer}},
      {"FullyConnected", {fully_connected, layer}},
      {"InstanceNorm", {instance_norm, per_channel}},
      {"L2Normalization", {l2_normalisation, elementwise}},
      {"LRN", {local_response_norm, elementwise}},
      {"LayerNorm", {layer_norm, per_channel}},
      {"Pooling", {pooling}},
      {"SoftmaxActivation", {softmax_activation, elementwise}},
      {"SoftmaxOutput", {softmax_output, elementwise}},
      {"UpSampling", {upsampling}},
      {"batch_dot", {dot<3, ir::kHighestRank>}},
      {"dot", {dot<2, 2>}},
      {"log_softmax", {softmax<ops::log_softmax>, elementwise}},
      {"softmax", {softmax<ops::softmax>, elementwise}},
  };
}

}  // namespace isobit::mxnet
