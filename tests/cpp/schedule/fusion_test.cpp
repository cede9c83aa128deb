// Which kernel computes what, and where the tensors between kernels lie.
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "schedule/memory.hpp"
#include "schedule/schedule.hpp"

namespace isobit::schedule {
namespace {

using ir::Fn;
using ir::Id;

/// One line per kernel: its kind, and the functions and stores of its program.
std::string text_of(const Plan& plan) {
  std::string text = "\n";
  for (const Kernel& kernel : plan.kernels) {
    text += format("{}:", name_of(kernel.kind()));
    for (const Instruction& step : kernel.program) {
      if (step.kind == Instruction::Kind::map) text += format(" {}", name_of(step.fn));
      if (step.kind == Instruction::Kind::reduce) text += format(" reduce.{}", name_of(step.fn));
      if (step.kind == Instruction::Kind::store) text += " store";
    }
    text += '\n';
  }
  return text;
}

class Fusing : public testing::Test {
 protected:
  Plan plan_for(Id y) {
    b.output("y", y);
    return make_plan(canonical::lower_normalisations(std::move(b).finish()), {.traits = {false, 16}});
  }

  ir::Builder b;
  const Id x = b.input("x", DType::f32, {64, 64});
  /// Not a constant, so a product is preceded by a kernel that packs it.
  const Id weights = b.input("weights", DType::f32, {64, 64});
};

TEST_F(Fusing, MapsAndViewsAreOneKernel) {
  const Id y = b.map(Fn::add, {b.permute(b.map(Fn::neg, {x}), {1, 0}), x});
  EXPECT_EQ(text_of(plan_for(b.reshape(y, {4096}))), R"(
pointwise: neg add store
)");
}

TEST_F(Fusing, AProductTakesItsEpilogueAndAnInnerOutput) {
  const Id residual = b.map(Fn::add, {b.matmul(x, weights), x});
  b.output("inner", residual);
  EXPECT_EQ(text_of(plan_for(b.map(Fn::gelu, {residual}))), R"(
pointwise: store
contraction: add store gelu store
)");
}

TEST_F(Fusing, AProductIsStoredForAReaderOfOtherPositions) {
  const Id product = b.matmul(x, weights);
  EXPECT_EQ(text_of(plan_for(b.map(Fn::add, {product, b.permute(product, {1, 0})}))), R"(
pointwise: store
contraction: store
pointwise: add store
)");
}

TEST_F(Fusing, SoftmaxIsOneKernel) {
  EXPECT_EQ(text_of(plan_for(b.softmax(x))), R"(
reduction: reduce.max sub exp reduce.add div mul store
)");
}

TEST_F(Fusing, AChainOfProductsReusesItsMemory) {
  Id y = x;
  for (int layer = 0; layer < 8; ++layer) y = b.matmul(y, weights);
  const Plan plan = plan_for(y);
  const std::int64_t packed_weights_and_two_layers = 3 * 64 * 64 * sizeof(float);
  EXPECT_EQ(plan_memory(plan, 0, static_cast<int>(plan.kernels.size()), {}).bytes, packed_weights_and_two_layers);
}

}  // namespace
}  // namespace isobit::schedule
