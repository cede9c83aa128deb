// One small graph per canonical pass, as text.
#include <gtest/gtest.h>

#include <numbers>

#include "canonical/passes.hpp"
#include "cpu/backend.hpp"
#include "engine/runner.hpp"
#include "schedule/schedule.hpp"

namespace isobit::canonical {
namespace {

using ir::Fn;
using ir::Id;

std::vector<Tensor> evaluate_on_cpu(const ir::Graph& graph) {
  const cpu::Isa& isa = cpu::select_isa();
  const auto backend = cpu::create_backend(isa, std::make_shared<ThreadPool>(1), std::nullopt);
  auto plan =
      std::make_shared<schedule::Plan>(schedule::make_plan(apply_arithmetic(graph, false), {cpu::traits_of(isa)}));
  const engine::CompiledPlan compiled(std::move(plan), *backend, {});
  return engine::Runner(compiled, *backend).call({}, nullptr);
}

/// Starts on a line of its own, as the expected text does.
std::string text_of(const ir::Graph& graph) { return "\n" + ir::to_string(graph); }

class Canonical : public testing::Test {
 protected:
  Id input(const char* name, Shape shape, DType dtype = DType::f32) { return b.input(name, dtype, std::move(shape)); }
  Id number(double value) { return b.scalar(DType::f32, value); }
  Id filled(Ints shape, double value) {
    const Tensor tensor = Tensor::allocate(DType::f32, std::move(shape));
    for (std::int64_t i = 0; i < tensor.elements(); ++i) set_real(tensor, i, value);
    return b.constant(tensor);
  }
  Id gelu_gate(Id x, double divisor) {
    return b.map(Fn::add, {b.map(Fn::erf, {b.map(Fn::div, {x, number(divisor)})}), number(1)});
  }
  ir::Graph returning(Id y) {
    b.output("y", y);
    return std::move(b).finish();
  }

  ir::Builder b;
};

TEST_F(Canonical, FoldingComputesConstantsAndKeepsBroadcasts) {
  const Id six = b.map(Fn::mul, {b.broadcast(number(2), {1000}), number(3)});
  const ir::Graph graph = returning(b.map(Fn::add, {input("x", {1000}), six}));
  EXPECT_EQ(text_of(fold_constants(graph, evaluate_on_cpu)), R"(
%0 = constant 6 : float32 [1]
%1 = broadcast %0 : float32 [1000]
%2 = input [0] : float32 [1000]
%3 = add %1 %2 : float32 [1000]
y = %3
)");
}

TEST_F(Canonical, FoldingFixesASizeThatIsMeasuredOnAConstant) {
  const Id five = b.map(Fn::add, {b.integer(DType::i64, 2), b.integer(DType::i64, 3)});
  const Id x = input("x", {9});
  const ir::Graph graph = returning(b.slice_axis(x, 0, 0, b.measure(five, "count")));
  EXPECT_EQ(text_of(fold_constants(graph, evaluate_on_cpu)), R"(
%0 = input [0] : float32 [9]
%1 = slice %0 [1] [0] : float32 [5]
y = %1
)");
}

TEST_F(Canonical, GeluIsRecognisedAndItsGateComputedOnTheSide) {
  const Id x = input("x", {});
  const Id gate = gelu_gate(x, std::numbers::sqrt2);
  b.output("gate", gate);
  const ir::Graph graph = returning(b.map(Fn::mul, {b.map(Fn::mul, {x, number(0.5)}), gate}));
  EXPECT_EQ(text_of(recognise_patterns(graph)), R"(
%0 = input [0] : float32 []
%1 = constant 1.4142135381698608 : float32 []
%2 = div %0 %1 : float32 []
%3 = erf %2 : float32 []
%4 = constant 1 : float32 []
%5 = add %3 %4 : float32 []
%6 = gelu %0 : float32 []
gate = %5
y = %6
)");
}

TEST_F(Canonical, ANearMissOfGeluIsLeftAlone) {
  const Id x = input("x", {});
  const Id gate = gelu_gate(x, 1.41);
  const ir::Graph graph = returning(b.map(Fn::mul, {b.map(Fn::mul, {x, number(0.5)}), gate}));
  EXPECT_EQ(text_of(recognise_patterns(graph)), text_of(graph));
}

TEST_F(Canonical, LayerNormIsRecognisedWithItsScale) {
  const auto mean = [&](Id x) { return b.map(Fn::div, {b.reduce(Fn::add, x, {0}), number(8)}); };
  const Id x = input("x", {8});
  const Id centred = b.map(Fn::sub, {x, mean(x)});
  const Id deviation = b.map(Fn::sqrt, {b.map(Fn::add, {mean(b.map(Fn::mul, {centred, centred})), number(0.25)})});
  const ir::Graph graph = returning(b.map(Fn::mul, {b.map(Fn::div, {centred, deviation}), filled({8}, 2)}));
  EXPECT_EQ(text_of(recognise_patterns(graph)), R"(
%0 = input [0] : float32 [8]
%1 = constant : float32 [8]
%2 = layer_norm %0 %1 [0] 0.25 : float32 [8]
y = %2
)");
}

TEST_F(Canonical, AttentionIsRecognisedWithItsScaleAndBias) {
  const Id x = input("x", {4, 16});
  const Id bias = input("bias", {4, 4});
  const Id scores = b.map(Fn::add, {b.map(Fn::div, {b.matmul(x, b.permute(x, {1, 0})), number(4)}), bias});
  EXPECT_EQ(text_of(recognise_patterns(returning(b.matmul(b.softmax(scores), x)))), R"(
%0 = input [0] : float32 [4, 16]
%1 = input [1] : float32 [4, 4]
%2 = attention %0 %0 %0 %1 [0] 0.25 : float32 [4, 16]
y = %2
)");
}

TEST_F(Canonical, BatchNormMovesIntoTheWeights) {
  const Id x = input("x", {1, 1});
  const Id product = b.matmul(x, filled({1, 1}, 3));
  const Id y = b.batch_norm(product, filled({1}, 10), filled({1}, 7), filled({1}, 1), filled({1}, 4), 0);
  EXPECT_EQ(text_of(fold_constants(recognise_patterns(returning(y)), evaluate_on_cpu)), R"(
%0 = input [0] : float32 [1, 1]
%1 = constant 2 : float32 [1]
%2 = constant 15 : float32 [1, 1]
%3 = matmul %0 %2 [0] : float32 [1, 1]
%4 = reshape %1 : float32 [1, 1]
%5 = add %3 %4 : float32 [1, 1]
y = %5
)");
}

TEST_F(Canonical, PrecisionRoundsAProductAfterItsBiasAndKeepsALargeConstantWide) {
  const Id x = input("x", {1, 1});
  const Id product = b.matmul(x, filled({1, 1}, 3));
  const Id biased = b.map(Fn::add, {product, filled({1, 1}, 2)});
  const ir::Graph graph = returning(b.map(Fn::sub, {biased, filled({1, 1}, 1e9)}));
  EXPECT_EQ(text_of(assign_precision(graph, Precision::fp16)), R"(
%0 = input [0] : float32 [1, 1]
%1 = constant 3 : float32 [1, 1]
%2 = cast %0 : float16 [1, 1]
%3 = cast %1 : float16 [1, 1]
%4 = matmul %2 %3 [0] : float32 [1, 1]
%5 = constant 2 : float32 [1, 1]
%6 = add %4 %5 : float16 [1, 1]
%7 = constant 1000000000 : float32 [1, 1]
%8 = sub %6 %7 : float32 [1, 1]
y = %8
)");
}

TEST_F(Canonical, SoftmaxIsFloat32Inside) {
  EXPECT_EQ(text_of(lower_normalisations(returning(b.softmax(input("x", {5}, DType::f16))))), R"(
%0 = input [0] : float16 [5]
%1 = reduce.max %0 [0] : float32 [1]
%2 = broadcast %1 : float32 [5]
%3 = sub %0 %2 : float32 [5]
%4 = exp %3 : float32 [5]
%5 = constant 1 : float32 []
%6 = reduce.add %4 [0] : float32 [1]
%7 = reshape %5 : float32 [1]
%8 = div %7 %6 : float32 [1]
%9 = broadcast %8 : float32 [5]
%10 = mul %4 %9 : float16 [5]
y = %10
)");
}

TEST_F(Canonical, OnlyHalvesAreSummedOnTensorCores) {
  const Id x = input("x", {2, 2}, DType::f16);
  const Id wide = b.cast(b.matmul(x, x), DType::f32);
  const ir::Graph graph = returning(b.matmul(wide, wide));
  EXPECT_EQ(text_of(apply_arithmetic(graph, false)), text_of(graph));
  EXPECT_EQ(text_of(apply_arithmetic(graph, true)), R"(
%0 = input [0] : float16 [2, 2]
%1 = matmul %0 %0 [1] : float16 [2, 2]
%2 = cast %1 : float32 [2, 2]
%3 = matmul %2 %2 [0] : float32 [2, 2]
y = %3
)");
}

/// The hash of a graph with two vectors as inputs, which returns the length of the first.
Hash hash_of_first_length(const char* first, const char* second) {
  ir::Builder b;
  const Id x = b.input(first, DType::f32, {b.new_symbol("m")});
  b.input(second, DType::f32, {b.new_symbol("n")});
  b.output("y", b.sizes(b.shape(x), {}));
  return structural_hash(std::move(b).finish(), 1);
}

TEST(StructuralHash, KnowsWhichInputASizeComesFrom) {
  EXPECT_EQ(hash_of_first_length("a", "b"), hash_of_first_length("a", "c"));
  EXPECT_NE(hash_of_first_length("a", "b"), hash_of_first_length("b", "a"));
}

}  // namespace
}  // namespace isobit::canonical
