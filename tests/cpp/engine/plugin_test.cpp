// The C interface of plugins.
#include "isobit/plugin.h"

#include <gtest/gtest.h>

#include <array>

#include "engine/build.hpp"
#include "ir/plugin.hpp"

namespace isobit {
namespace {

using Outputs = const char* (*)(void*, isobit_inference*);

isobit_plugin definition_with(Outputs outputs) {
  return {ISOBIT_PLUGIN_INTERFACE, "test::Op", "1", nullptr, outputs, nullptr, nullptr};
}

std::vector<ir::TensorType> results_of(Outputs outputs, const ir::Attributes& attributes = {}) {
  const std::array inputs{ir::TensorType{DType::i8, {Expr::symbol(0), 6}}};
  return make_plugin(definition_with(outputs))->results(inputs, attributes);
}

TEST(CPlugin, ComputesWithSizes) {
  const auto results = results_of([](void*, isobit_inference* inference) -> const char* {
    const isobit_size* given = inference->inputs[0].shape;
    std::vector<isobit_size> shape;
    for (int operation = ISOBIT_SIZE_ADD; operation <= ISOBIT_SIZE_MAX; ++operation)
      shape.push_back(inference->combine(inference, static_cast<isobit_size_operation>(operation), given[0], given[1]));
    for (const isobit_size size : std::span(given, 2))
      shape.push_back(inference->constant(inference, inference->value(inference, size)));
    inference->add_output(inference, {ISOBIT_BFLOAT16, shape.size(), shape.data()});
    inference->add_output(inference, {inference->inputs[0].dtype, 0, nullptr});
    return nullptr;
  });
  ASSERT_EQ(results.size(), 2U);
  EXPECT_EQ(evaluate(results[0].shape, Ints{20}), (Ints{26, 14, 120, 3, 6, 20, -1, 6}));
  EXPECT_EQ(results[0].dtype, DType::bf16);
  EXPECT_EQ(results[1].dtype, DType::i8);
}

TEST(CPlugin, SeesEachKindOfAttribute) {
  const Outputs inspect = [](void*, isobit_inference* inference) {
    const std::span seen(inference->attributes, inference->attribute_count);
    const auto text = [](isobit_string string) { return std::string(string.data, string.size + 1); };
    const bool right = seen.size() == 5 && seen[0].kind == ISOBIT_INTEGERS && seen[0].count == 1 &&
                       seen[0].integers[0] == -3 && seen[1].kind == ISOBIT_REALS && seen[1].count == 2 &&
                       seen[1].reals[1] == 2.5 && text(seen[2].strings[0]) == std::string("x\0y\0", 4) &&
                       seen[3].kind == ISOBIT_STRINGS && text(seen[3].strings[1]) == std::string("q\0", 2) &&
                       seen[4].kind == ISOBIT_TENSOR && seen[4].tensor.shape[1] == 3 && *seen[4].name == 'e';
    return right ? nullptr : "the attributes changed";
  };
  EXPECT_NO_THROW(results_of(inspect, {{"a", std::int64_t{-3}},
                                       {"b", std::vector{1.0, 2.5}},
                                       {"c", std::string("x\0y", 3)},
                                       {"d", std::vector<std::string>{"p", "q"}},
                                       {"e", Tensor::allocate(DType::u8, {2, 3})}}));
  EXPECT_THROW(results_of(inspect), Error);
}

TEST(CPlugin, ItsMistakesAreErrors) {
  const std::array<Outputs, 3> mistaken{[](void*, isobit_inference* inference) -> const char* {
                                          inference->value(inference, {99});
                                          return nullptr;
                                        },
                                        [](void*, isobit_inference* inference) -> const char* {
                                          inference->combine(inference, ISOBIT_SIZE_DIVIDE, {0},
                                                             inference->constant(inference, 0));
                                          return nullptr;
                                        },
                                        [](void*, isobit_inference* inference) -> const char* {
                                          inference->add_output(inference, {ISOBIT_FLOAT32, 17, nullptr});
                                          return nullptr;
                                        }};
  for (const Outputs outputs : mistaken) EXPECT_THROW(results_of(outputs), Error);
  EXPECT_THROW(make_plugin(definition_with(nullptr)), Error);
  isobit_plugin later = definition_with(mistaken[0]);
  ++later.interface_version;
  EXPECT_THROW(make_plugin(later), Error);
}

TEST(CPlugin, TakesManyTensorsOrNone) {
  isobit_plugin count = definition_with([](void*, isobit_inference*) { return "it is not asked"; });
  count.cpu = [](void*, const isobit_invocation* call) -> const char* {
    std::int64_t sum = 1;
    for (const isobit_tensor& input : std::span(call->inputs, call->input_count))
      sum += *static_cast<const std::int64_t*>(input.data);
    *static_cast<std::int64_t*>(call->outputs[0].data) = sum;
    return nullptr;
  };
  const auto read = [](const ir::ReadOptions&) {
    ir::Builder b;
    const ir::Id one = b.plugin({"test::Op", "1"}, {}, {{DType::i64, {}}})[0];
    b.output("y", b.plugin({"test::Op", "1"}, std::vector(40, one), {{DType::i64, {}}})[0]);
    return ir::Model{std::move(b).finish(), 1};
  };
  Context context =
      engine::build(read, {.target = "cpu", .use_cache = false, .plugins = {make_plugin(count)}}).create_context();
  context.enqueue();
  EXPECT_EQ(*context.output("y").as<std::int64_t>(), 41);
}

}  // namespace
}  // namespace isobit
