// The steps that the host takes allocate nothing either.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "allocations.hpp"
#include "engine/build.hpp"
#include "ir/plugin.hpp"
#include "isobit/plugin.h"
#include "ops/control.hpp"

namespace isobit {
namespace {

using ir::Fn;
using ir::Id;

const char* add_one(void* /*self*/, const isobit_invocation* call) {
  const auto* x = static_cast<const std::int64_t*>(call->inputs[0].data);
  std::transform(x, x + call->inputs[0].shape[0], static_cast<std::int64_t*>(call->outputs[0].data),
                 [](std::int64_t value) { return value + 1; });
  return nullptr;
}

/// Doubles the length of a vector and adds one to it, while `turns` lasts.
ir::Graph loop_body() {
  ir::Builder b;
  b.input("going", DType::boolean, {});
  const Id turns = b.map(Fn::sub, {b.input("turns", DType::i64, {}), b.integer(DType::i64, 1)});
  const Id x = b.input("x", DType::i64, {b.new_symbol("n")});
  const Id twice = b.concat({x, x}, 0);
  b.output("going", b.map(Fn::less, {b.integer(DType::i64, 0), turns}));
  b.output("turns", turns);
  b.output("x", b.plugin({"test::AddOne", "1"}, {twice}, {{DType::i64, b.shape(twice)}})[0]);
  return std::move(b).finish();
}

ir::Graph branch_body(Fn fn) {
  ir::Builder b;
  b.output("y", b.map(fn, {b.input("x", DType::i64, {b.new_symbol("n")})}));
  return std::move(b).finish();
}

/// y = the sum of 0, 1, …, turns - 1, plus turns * 2^turns; the second term is negative from 3 turns on.
ir::Model model(const ir::ReadOptions& /*options*/) {
  ir::Builder b;
  const Id turns = b.input("turns", DType::i64, {});
  const Id zero = b.integer(DType::i64, 0);
  const Id grown = b.loop({b.map(Fn::less, {zero, turns}), turns, b.reshape(zero, {1})}, loop_body())[2];
  const Id few = b.map(Fn::less, {turns, b.integer(DType::i64, 3)});
  const Id chosen = b.branch(few, {grown}, branch_body(Fn::abs), branch_body(Fn::neg))[0];
  b.output("y", b.reduce(Fn::add, b.concat({chosen, b.iota(b.measure(turns, "count"))}, 0), {0}));
  return {std::move(b).finish(), 1};
}

TEST(HostSteps, LoopsBranchesSizesAndPluginsAllocateNothing) {
  const isobit_plugin plugin{ISOBIT_PLUGIN_INTERFACE,
                             "test::AddOne",
                             "1",
                             nullptr,
                             [](void*, isobit_inference*) { return "it is not asked"; },
                             add_one,
                             nullptr};
  Context context =
      engine::build(model, {.target = "cpu", .use_cache = false, .threads = 1, .plugins = {make_plugin(plugin)}})
          .create_context();
  std::int64_t turns = 0;
  std::int64_t y = 0;
  context.bind("turns", {.data = &turns, .dtype = DType::i64});
  context.bind("y", {.data = &y, .dtype = DType::i64, .shape = {1}});
  std::array<std::int64_t, 3> allocations{};
  for (std::int64_t& so_far : allocations) {
    for (const std::int64_t given : {2, 0, 9, 1, 4}) {
      turns = given;
      context.enqueue();
      EXPECT_EQ(y, turns * (turns - 1) / 2 + (turns < 3 ? 1 : -1) * (turns << turns));
    }
    so_far = allocations_so_far();
  }
  EXPECT_GT(allocations[0], 0);
  EXPECT_EQ(allocations[2], allocations[0]);
}

/// y = 2 * (0 + 1 + … + (turns - 1)), from the slices of a counted loop and of one with a condition.
ir::Model collecting(const ir::ReadOptions& /*options*/) {
  ir::Builder b;
  const ops::Value turns(b, b.input("turns", DType::i64, {}));
  const auto collect = [&](const ops::OptionalValue& stop) {
    const auto step = [&](ops::Body& body, ops::Value turn, const ops::Values& state) {
      return ops::Step{.state = {state[0] + 1},
                       .slices = {state[0]},
                       .proceed = stop ? ops::OptionalValue(less(turn, body.capture(*stop))) : std::nullopt};
    };
    return ops::loop(ops::full(b, DType::boolean, {}, 1), turns, {ops::full(b, DType::i64, {}, 0)}, step)
        .slices[0]
        .id();
  };
  b.output("y", b.reduce(Fn::add, b.concat({collect(std::nullopt), collect(turns)}, 0), {0}));
  return {std::move(b).finish(), 1};
}

TEST(HostSteps, CollectingLoopsAllocateNothing) {
  Context context = engine::build(collecting, {.target = "cpu", .use_cache = false, .threads = 1}).create_context();
  std::int64_t turns = 0;
  std::int64_t y = 0;
  context.bind("turns", {.data = &turns, .dtype = DType::i64});
  context.bind("y", {.data = &y, .dtype = DType::i64, .shape = {1}});
  std::array<std::int64_t, 3> allocations{};
  for (std::int64_t& so_far : allocations) {
    for (const std::int64_t given : {2, 0, 900, 1, 40}) {
      turns = given;
      context.enqueue();
      EXPECT_EQ(y, turns * (turns - 1));
    }
    so_far = allocations_so_far();
  }
  EXPECT_EQ(allocations[2], allocations[0]);
}

}  // namespace
}  // namespace isobit
