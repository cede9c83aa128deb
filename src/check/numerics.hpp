// What an honest implementation may do: the formats that it stores tensors in, and how it accumulates.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "ir/graph.hpp"
#include "isobit/isobit.hpp"

namespace isobit::check {

/// `tf32`: float32 products keep 10 bits of their operands' fractions. `fp16`: 16-bit products add in float16.
/// The others: products with weights are quantised, as by the setting `quantize`.
enum class Accumulation : std::uint8_t { fp32, tf32, fp16, int8, fp8, int4 };

/// What a result is declared to have been computed with.
struct Numerics {
  Precision precision = Precision::model;
  Accumulation accumulation = Accumulation::fp32;

  auto operator<=>(const Numerics&) const = default;
};

/// A binary floating-point format. Its functions round as if there were no largest value.
struct Format {
  double epsilon, least_normal, largest;
  DType dtype;

  [[nodiscard]] double ulp(double value) const {
    constexpr std::uint64_t kExponent = 0x7ffULL << 52;
    const double binade = std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) & kExponent);
    return (binade > least_normal ? binade : least_normal) * epsilon;
  }
  [[nodiscard]] double nearest(double value) const {
    const double shift = ulp(value) * 0x1.8p52;
    return std::copysign(value + shift - shift, value);
  }
  /// The root mean square of a rounding's relative error, over a binade.
  [[nodiscard]] double relative_error() const { return 0.213 * epsilon; }
};

constexpr Format kFloat16{0x1p-10, 0x1p-14, 65504, DType::f16};
constexpr Format kBfloat16{0x1p-7, 0x1p-126, 0x1.fep127, DType::bf16};
constexpr Format kTensorFloat32{0x1p-10, 0x1p-126, 0x1.ffcp127, DType::f32};
constexpr Format kFloat32{0x1p-23, 0x1p-126, 0x1.fffffep127, DType::f32};
/// Two bits short, since the reference's own errors are as large as the candidate's.
constexpr Format kFloat64{0x1p-50, 0x1p-960, 0x1p960, DType::f64};

Format format_of(DType dtype);

constexpr bool is_product(const ir::Node& node) { return node.op == ir::Op::matmul || node.op == ir::Op::conv; }
/// Whether a node is in the formula of an operator of the model that has this type.
bool is_part_of(const ir::Graph& graph, ir::Id id, std::string_view type);
/// Whether a small change of a float operand can make the result jump, as in a comparison or a floor.
bool decides(const ir::Graph& graph, ir::Id id);

/// Where a graph's tensors are rounded, and to what. The functions take the graph or one of its bodies.
class Storage {
 public:
  /// The graph's outputs are all the tensors that the model names.
  Storage(const ir::Graph& graph, Numerics numerics);

  [[nodiscard]] const Numerics& numerics() const { return numerics_; }
  /// The coarsest format that a float tensor may be kept in.
  [[nodiscard]] Format format(const ir::Graph& graph, ir::Id id) const;
  /// Whether a node makes floats that may not fit its format.
  [[nodiscard]] bool rounds(const ir::Graph& graph, ir::Id id) const;

 private:
  [[nodiscard]] bool is_named(const ir::Graph& graph, ir::Id id) const { return &graph == graph_ && named_[id]; }

  const ir::Graph* graph_;
  Numerics numerics_;
  std::vector<bool> named_;
  bool names_float64_ = false;
};

}  // namespace isobit::check
