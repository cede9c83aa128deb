// Products, convolutions, normalisations and attention.
#include <cmath>
#include <limits>

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "ops/attention.hpp"
#include "ops/convolution.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/normalisation.hpp"

namespace isobit::aten {
namespace {

Value convolution(const Call& c) {
  const auto per_axis = [&](std::string_view name) {
    const Ints given = c.integers(name);
    return given.size() == 1 ? Ints(c.tensor(1).rank() - 2, given[0]) : given;
  };
  const ops::Window window{.strides = per_axis("stride"),
                           .dilations = per_axis("dilation"),
                           .before = per_axis("padding"),
                           .after = per_axis("padding")};
  if (!c.flag("transposed")) return conv(c.tensor(0), c.tensor(1), c.optional_tensor(2), window, c.integer("groups"));
  return conv_transpose(c.tensor(0), c.tensor(1), c.optional_tensor(2), window, c.integer("groups"),
                        {.extra = per_axis("output_padding")});
}

ops::Affine affine(const Call& c) { return {c.optional_tensor("weight"), c.optional_tensor("bias")}; }

Value batch_norm(const Call& c) {
  const Value mean = c.tensor("running_mean");
  const auto parameter = [&](std::string_view name, int otherwise) {
    return c.has(name) ? c.tensor(name) : ops::full(c.builder(), mean.dtype(), mean.shape(), otherwise);
  };
  return ops::batch_norm(c.tensor(), parameter("weight", 1), parameter("bias", 0), {mean, c.tensor("running_var")},
                         c.real("eps"));
}

/// With the batch's own statistics, which is also how PyTorch spells instance norm.
Value batch_norm_without_statistics(const Call& c) {
  if (!c.flag("training")) fail("it has no statistics");
  const Value channels_first = with_rank(move_axis(c.tensor(), 1, 0), c.tensor().rank() + 1);
  return move_axis(squeeze(instance_norm(channels_first, affine(c), c.real("eps")), {0}), 0, 1);
}

Ints normalised_axes(const Call& c) {
  const int rank = c.tensor().rank();
  return ops::axis_range(rank - static_cast<int>(c.sizes("normalized_shape").size()), rank);
}

Value layer_norm(const Call& c) {
  c.ignore({"cudnn_enable"});
  return ops::layer_norm(c.tensor(), normalised_axes(c), affine(c), c.real("eps"));
}

Value group_norm(const Call& c) {
  c.ignore({"cudnn_enabled"});
  return ops::group_norm(c.tensor(), c.integer(c.has("group") ? "group" : "num_groups"), affine(c), c.real("eps"));
}

Value rms_norm(const Call& c) {
  const double least =
      c.dtype() == DType::f64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  return ops::rms_norm(c.tensor(), normalised_axes(c), c.optional_tensor("weight"), c.real("eps", least));
}

Value attention(const Call& c) {
  c.ignore({"enable_gqa"});
  if (c.real("dropout_p") != 0) fail("it has dropout");
  const Value q = c.tensor(0);
  const int rank = q.rank();
  const auto with_four_axes = [&](Value x) {
    if (rank <= 4) return with_rank(x, 4);
    x = with_rank(x, rank);
    return reshape_axes(broadcast(x, ops::joined(q.sizes(0, rank - 3), x.sizes(rank - 3, rank))), 0, rank - 3, {-1});
  };
  OptionalValue mask = c.optional_tensor("attn_mask");
  // PyTorch gives zeros for a query whose keys are all masked.
  ops::AttentionOptions options{.empty_guard = mask.has_value()};
  if (c.flag("is_causal")) {
    if (mask) fail("it is causal and has a mask");
    mask = less_equal(ops::iota(c.builder(), c.tensor(1).size(-2)), ops::iota(c.builder(), q.size(-2), 1));
  }
  if (mask) options.bias = with_four_axes(mask->dtype() == DType::boolean ? mask_to_bias(*mask, q.dtype()) : *mask);
  if (c.has("scale")) options.scale = c.real("scale");
  const Value y =
      ops::attention(with_four_axes(q), with_four_axes(c.tensor(1)), with_four_axes(c.tensor(2)), options).output;
  return rank == 4 ? y : reshape(y, ops::joined(q.sizes(0, rank - 1), {y.size(-1)}));
}

}  // namespace

void add_layers(OperatorTable& table) {
  table.add("matmul mm bmm mv dot", [](const Call& c) { return matmul(c.tensor(0), c.tensor(1)); });
  table.add("addmm baddbmm", [](const Call& c) {
    const auto factor = [&](std::string_view name) {
      return is_float(c.dtype()) ? c.real(name) : std::trunc(c.real(name));
    };
    return gemm(c.tensor(1), c.tensor(2), c.tensor(0), factor("alpha"), factor("beta"));
  });
  table.add("linear", [](const Call& c) {
    const Value weight = c.tensor(1);
    return gemm(c.tensor(0), weight.rank() == 1 ? weight : transpose(weight), c.optional_tensor(2));
  });
  table.add("einsum", [](const Call& c) {
    c.ignore({"path"});
    const Values operands = c.tensors("tensors");
    std::vector<bool> is_weight;
    for (const Value x : operands) is_weight.push_back(x.node().op == ir::Op::constant);
    return ops::einsum(c.text("equation"), operands, is_weight);
  });
  table.add("convolution", convolution);

  table.add("_native_batch_norm_legit_no_training", batch_norm);
  table.add("_native_batch_norm_legit.no_stats", batch_norm_without_statistics);
  table.add("layer_norm native_layer_norm", layer_norm);
  table.add("group_norm native_group_norm", group_norm);
  table.add("rms_norm", rms_norm);
  table.add("scaled_dot_product_attention", attention);
}

}  // namespace isobit::aten
