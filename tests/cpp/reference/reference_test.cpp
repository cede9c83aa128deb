#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "ir/builder.hpp"
#include "reference/interpreter.hpp"
#include "reference/scalar.hpp"

namespace isobit::reference {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using Reals = std::vector<double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor tensor_of(DType dtype, const Ints& shape, const Reals& values) {
  Tensor tensor = Tensor::allocate(dtype, shape);
  for (std::int64_t i = 0; i < tensor.elements(); ++i) set_real(tensor, i, values.at(i));
  return tensor;
}

Reals value_of(const Builder& builder, Id id, Rounding rounding = Rounding::none) {
  const Tensor result = run(builder.extract({id}), {}, rounding)[0];
  Reals values(result.elements());
  for (std::int64_t i = 0; i < result.elements(); ++i) values[i] = real_at(result, i);
  return values;
}

TEST(Reference, RoundsOnlyWhenAsked) {
  Builder b;
  const Id big = b.scalar(DType::f16, 2048);
  const Id difference = b.map(Fn::sub, {b.map(Fn::add, {big, b.scalar(DType::f16, 1)}), big});
  EXPECT_EQ(value_of(b, difference), Reals{1});
  EXPECT_EQ(value_of(b, difference, Rounding::to_type), Reals{0});
  EXPECT_EQ(run(b.extract({difference}), {})[0].dtype, DType::f64);
}

TEST(Reference, RoundsAsStoringDoes) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (int exponent = -140; exponent < 130; ++exponent) {
      for (const double fraction :
           {1.0, 1 + 0x1p-11, 1 + 0x1p-11 + 0x1p-40, 1 + 0x3p-8, 1.5, 2 - 0x1p-11, -2 + 0x1p-10}) {
        const double value = std::ldexp(fraction, exponent);
        EXPECT_EQ(rounded(value, dtype), real_at(tensor_of(dtype, {}, {value}), 0)) << value;
      }
    }
  }
}

TEST(Reference, RoundsALargeIntegerOnce) {
  Builder b;
  const Id above_a_tie = b.integer(DType::i64, (std::int64_t{1} << 60) + (std::int64_t{1} << 36) + 1);
  EXPECT_EQ(value_of(b, b.cast(above_a_tie, DType::f32), Rounding::to_type), Reals{0x1p60 + 0x1p37});
}

TEST(Reference, ComposesViews) {
  Builder b;
  const Id padded = b.pad(b.iota(6), {1}, {-1}, b.integer(DType::i64, 9));  // 9 0 1 2 3 4
  const Id windows = b.window(b.slice_axis(padded, 0, 5, 6, -1), 0, 2, 2, 2, 3);
  EXPECT_EQ(value_of(b, b.permute(windows, {1, 0})), (Reals{4, 2, 1, 9}));
}

TEST(Reference, ConvolvesInGroups) {
  Builder b;
  const Id x = b.constant(tensor_of(DType::f32, {1, 3, 2}, {1, 10, 2, 20, 3, 30}));
  const Id filter = b.constant(tensor_of(DType::f32, {2, 2, 1}, {1, 2, 3, 4}));
  EXPECT_EQ(value_of(b, b.conv(x, filter, {{1}, {2}, {1}, 2}, {3})), (Reals{4, 80, 7, 150, 2, 60}));
}

TEST(Reference, GuardsAttentionOnlyWhenAsked) {
  Builder b;
  const Id ones = b.broadcast(b.scalar(DType::f16, 1), {2, 8});
  const Id values = b.broadcast(b.constant(tensor_of(DType::f16, {2, 1}, {2, 4})), {2, 8});
  const Id bias = b.constant(tensor_of(DType::f32, {2, 2}, {0, 0, -kInfinity, -kInfinity}));
  const Reals guarded = value_of(b, b.attention(ones, ones, values, {bias}, {.nan_guard = true}));
  EXPECT_EQ(guarded.front(), 3);
  EXPECT_EQ(guarded.back(), 0);
  EXPECT_TRUE(std::isnan(value_of(b, b.attention(ones, ones, values, {bias}, {})).back()));
}

TEST(Reference, ChecksInputsRequirementsAndMeasures) {
  Builder b;
  const Expr length = b.new_symbol("length");
  b.input("x", DType::f32, {length});
  b.require_nonnegative(2 - length, "too long");
  b.output("y", b.iota(b.measure(b.input("count", DType::i64, {}), "count", {0, 5})));
  const ir::Graph graph = std::move(b).finish();
  const auto with = [&](const Ints& shape, double count) {
    return run(graph, std::vector{tensor_of(DType::f32, shape, Reals(3)), tensor_of(DType::i64, {}, {count})});
  };
  EXPECT_EQ(with({2}, 4)[0].shape, Ints{4});
  EXPECT_THROW(with({3}, 4), Error);
  EXPECT_THROW(with({2}, 6), Error);
  EXPECT_THROW(with({1, 2}, 4), Error);
}

}  // namespace
}  // namespace isobit::reference
