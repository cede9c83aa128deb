// Builds quantised products, and folds the scales and shifts between them into single steps.
//
// A scaled product, a dequantised tensor and sums of these are *linear*: codes or integer sums times input-free
// scales, plus an input-free shift. Quantising a linear tensor changes those constants, and adds no operation.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "canonical/input_free.hpp"
#include "ir/builder.hpp"

namespace isobit::canonical {

/// (codes - zero) * scale. The parameters are float32, and broadcast to the codes.
struct Quantised {
  ir::Id codes, scale;
  std::optional<ir::Id> zero{};
};

/// How a whole tensor is quantised. The scale is positive.
struct Steps {
  DType dtype;
  float scale, zero = 0;

  /// Steps whose zero point is given as a uint8.
  static Steps of_bytes(float scale, float zero) {
    return zero == 128 ? Steps{kQInt8, scale} : Steps{kQUInt8, scale, zero};
  }
};

class QuantisedBuilder {
 public:
  explicit QuantisedBuilder(ir::Builder& builder) : b_(builder) {}

  /// As Builder::add, but a constant factor or term of a quantised product joins the product's own.
  ir::Id add(ir::Node node);

  /// The codes of x. They are computed as early as may be: before views, pads, concatenations, lookups and maxima.
  Quantised quantise(ir::Id x, const Steps& steps);
  /// With a scale for each row, which brings its largest magnitude to the end of the type's range.
  Quantised quantise_rows(ir::Id x, DType dtype);
  ir::Id dequantise(const Quantised& x, DType dtype);

  /// A matmul or a convolution of other operands, whose parameters have a size of 1 along the summed axes.
  ir::Id product(const ir::Node& product, const Quantised& a, const Quantised& b, std::optional<ir::Id> bias = {});

  [[nodiscard]] bool is_input_free(ir::Id id) { return input_free_.contains(b_, id); }
  /// These fold what they can into a scalar.
  ir::Id number(double value) { return b_.scalar(DType::f32, value); }
  ir::Id times(ir::Id a, ir::Id b) { return combine(ir::Fn::mul, a, b); }
  ir::Id plus(ir::Id a, ir::Id b) { return combine(ir::Fn::add, a, b); }

 private:
  struct Term {
    ir::Id x, scale;
  };
  struct Linear {
    /// A product comes first.
    std::vector<Term> terms;
    ir::Id shift;
    bool has_product = false;
  };

  ir::Id combine(ir::Fn fn, ir::Id a, ir::Id b);
  std::optional<Linear> linear_of(ir::Id id);
  Linear scaled(Linear linear, ir::Id factor, ir::Id shift);
  std::optional<Linear> with_constants(const ir::Node& map);
  std::optional<Linear> sum_of(const ir::Node& add);
  ir::Id compute(const Linear& linear, DType dtype);
  ir::Id codes_of(ir::Id x, const Steps& steps);
  ir::Id new_codes(ir::Id x, const Steps& steps);
  std::optional<ir::Id> clamped_codes(const ir::Node& map, const Steps& steps);

  ir::Builder& b_;
  InputFree input_free_;
  std::map<ir::Id, Linear> linear_;
  std::map<std::tuple<ir::Id, DType, float, float>, ir::Id> codes_;
};

/// The largest magnitude that a signed quantised type holds with both signs.
constexpr double reach_of(DType dtype) { return dtype == kFloat8 ? 448 : 127; }

/// How many of a node's inputs, the first ones, it only moves or chooses among; or 0. Quantising commutes with that.
std::size_t moved_inputs(const ir::Node& node);

}  // namespace isobit::canonical
