// What the Python tests cannot see: which sizes are known while a graph is built.
#include <gtest/gtest.h>

#include <limits>

#include "ops/control.hpp"
#include "ops/detection.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/resize.hpp"
#include "ops/selection.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

class Sizes : public testing::Test {
 protected:
  Value number(std::int64_t value) { return full(builder, DType::i64, {}, value); }

  Builder builder;
  Expr batch = builder.new_symbol("batch");
  Expr length = builder.new_symbol("length");
  Value x{builder, builder.input("x", DType::f32, {batch, length, 64})};
  Value shape = size_vector(builder, x.shape());
};

TEST_F(Sizes, FoldThroughViewsAndArithmetic) {
  const Value wanted = concat({unsqueeze(take(shape, number(0), 0) * pick(shape, 0, 1), {0}),
                               slice(shape, 0, -1, 9) / 16, size_vector(builder, {-1})},
                              0);
  EXPECT_EQ(known_integers(wanted), (Shape{batch * length, 4, -1}));
  EXPECT_EQ(known_integers(select(equal(wanted, -1), 1, wanted)), (Shape{batch * length, 4, 1}));
  EXPECT_EQ(reshape(x, known_integers(wanted).value()).size(-1), 16);
}

TEST_F(Sizes, FoldThroughFloatsOnlyWhereThoseAreExact) {
  const Value real = cast(pick(shape, 0, 1), DType::f32);
  EXPECT_EQ(known_integers(cast(map(Fn::ceil, {real / 7}) * 1.5, DType::i64)),
            Shape{floordiv(3 * ceildiv(length, 7), 2)});
  EXPECT_EQ(known_integers(cast(real / 7 * 7, DType::i64)), std::nullopt);
  EXPECT_EQ(known_integers(cast(cast(number((1 << 24) + 1), DType::f32), DType::i64)), std::nullopt);
}

TEST_F(Sizes, LeaveWrappingToTheRun) {
  EXPECT_EQ(known_integers(cast(number(300), DType::u8)), std::nullopt);
  EXPECT_EQ(known_integers(cast(shape, DType::i8)), std::nullopt);
  EXPECT_EQ(known_integers(number(std::numeric_limits<std::int64_t>::max()) + 1), std::nullopt);
}

TEST_F(Sizes, OfASliceToTheEndStayPlain) {
  EXPECT_EQ(slice(x, 1, 0, std::numeric_limits<std::int64_t>::max()).id(), x.id());
  EXPECT_EQ(slice(x, 1, 1, std::numeric_limits<std::int64_t>::max()).size(1), max(length - 1, 0));
  EXPECT_EQ((x / slice(x, 1, -1, std::numeric_limits<std::int64_t>::max())).shape(), x.shape());
}

TEST_F(Sizes, StayKnownInsideAndAfterALoop) {
  const Step done = repeat(builder, length, {x}, [&](Body& body, Value time, const Values& state) {
    EXPECT_EQ(known_integers(body.capture(shape)), state[0].shape());
    return Step{.state = {-state[0]}, .slices = {take(state[0], time, 1)}};
  });
  EXPECT_EQ(done.state[0].shape(), x.shape());
  EXPECT_EQ(done.slices[0].shape(), (Shape{length, batch, 64}));
}

TEST_F(Sizes, ThatDependOnDataHaveABound) {
  const Value boxes(builder, builder.input("boxes", DType::f32, {1, 500, 4}));
  const Value scores(builder, builder.input("scores", DType::f32, {1, 3, 500}));
  EXPECT_EQ(non_max_suppression(boxes, scores, {number(20), full(builder, DType::f32, {}, 0.5)}).size(0).bounds().high,
            60);
  EXPECT_EQ(nonzero(boxes).size(1).bounds().high, 2000);
  EXPECT_EQ(nonzero(boxes).id(), nonzero(boxes).id());
}

TEST_F(Sizes, TurnAScatterOverABoxIntoAChoice) {
  const Value rows = iota(builder, batch, 1);
  const Value updates = narrow(x, 1, 0, 3);
  const auto written_at = [&](const Shape& columns) {
    return scatter(x, {rows, size_vector(builder, columns)}, updates).node();
  };
  EXPECT_TRUE(written_at({2, 3, 4}).is(Fn::select));
  EXPECT_EQ(written_at({2, 3, 5}).op, ir::Op::scatter);
  EXPECT_EQ(written_at({2, 2, 2}).op, ir::Op::scatter);
  EXPECT_EQ(written_at({-1, 0, 1}).op, ir::Op::scatter);
}

TEST(Resize, FindsTheFractionThatAScaleWasMeantToBe) {
  for (std::int64_t top = 1; top < 200; ++top) {
    for (std::int64_t bottom = 1; bottom < 200; ++bottom) {
      const Ratio found = simplest_ratio(static_cast<float>(top) / static_cast<float>(bottom));
      ASSERT_EQ(found.numerator * bottom, found.denominator * top) << top << "/" << bottom;
    }
  }
  EXPECT_THROW(simplest_ratio(0), Error);
}

}  // namespace
}  // namespace isobit::ops
