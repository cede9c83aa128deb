// The C API gives what the C++ API gives, and turns every failure into a value.
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <fstream>
#include <iterator>
#include <memory>
#include <utility>

#include "isobit/isobit.h"
#include "isobit/isobit.hpp"

namespace isobit {
namespace {

constexpr const char* kModel = ISOBIT_SOURCE_DIR "/examples/lenet5/lenet5.onnx";
constexpr std::array<std::int64_t, 4> kShape{2, 1, 28, 28};

/// Empty for success.
std::string message_of(isobit_error* error) {
  const std::unique_ptr<isobit_error, void (*)(isobit_error*)> owner(error, isobit_error_destroy);
  return error == nullptr ? "" : isobit_error_message(error);
}

testing::AssertionResult says(isobit_error* error, std::string_view words) {
  const std::string message = message_of(error);
  return testing::AssertionResult(message.find(words) != std::string::npos) << "the error is: " << message;
}

class CApi : public testing::Test {
 protected:
  CApi() {
    for (std::size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<float>(i % 7) / 7;
    EXPECT_EQ(message_of(isobit_options_create(&options)), "");
    EXPECT_EQ(message_of(isobit_options_set(options, "target", "cpu")), "");
    EXPECT_EQ(message_of(isobit_options_set(options, "use_cache", "false")), "");
  }
  ~CApi() override {
    isobit_options_destroy(options);
    isobit_engine_destroy(engine);
    isobit_context_destroy(context);
  }

  std::vector<float> pixels = std::vector<float>(2 * 28 * 28);
  isobit_tensor image{pixels.data(), ISOBIT_FLOAT32, ISOBIT_HOST, kShape.size(), kShape.data()};
  isobit_options* options = nullptr;
  isobit_engine* engine = nullptr;
  isobit_context* context = nullptr;
};

TEST_F(CApi, TakesSeeds) {
  ASSERT_EQ(message_of(isobit_load(ISOBIT_SOURCE_DIR "/tests/data/engine_format_2_variants.isobit", options, &engine)),
            "");
  ASSERT_EQ(message_of(isobit_context_create(engine, &context)), "");
  const std::array<std::int64_t, 2> rows{5, 300}, column{5, 1};
  for (const auto& [name, shape] : {std::pair{"rows", &rows}, {"column", &column}}) {
    const isobit_tensor input{pixels.data(), ISOBIT_FLOAT32, ISOBIT_HOST, shape->size(), shape->data()};
    ASSERT_EQ(message_of(isobit_context_bind(context, name, &input)), "");
  }
  const auto last_noise = [&](const std::vector<std::uint64_t>& seeds) {
    isobit_tensor noise{};
    EXPECT_EQ(message_of(isobit_context_set_seeds(context, seeds.data(), seeds.size())), "");
    EXPECT_EQ(message_of(isobit_context_enqueue(context, nullptr)), "");
    EXPECT_EQ(message_of(isobit_context_output(context, "noise", &noise)), "");
    return static_cast<const float*>(noise.data)[9];
  };
  EXPECT_NE(last_noise({1}), last_noise({2}));
  EXPECT_EQ(last_noise({1, 2, 3, 4, 5}), last_noise({9, 9, 9, 9, 5}));
  EXPECT_TRUE(says(isobit_context_set_seeds(context, nullptr, 1), "seeds"));
}

TEST_F(CApi, KeepsState) {
  EXPECT_TRUE(says(isobit_options_set(options, "state", "past"), "input=output"));
  ASSERT_EQ(message_of(isobit_load(ISOBIT_SOURCE_DIR "/tests/data/engine_format_2_paged.isobit", options, &engine)),
            "");
  ASSERT_EQ(message_of(isobit_context_create(engine, &context)), "");
  std::size_t count = 0;
  ASSERT_STREQ(isobit_engine_states(engine, &count)->name, "keys");
  ASSERT_EQ(count, 2);
  isobit_tensor keys{};
  const auto keys_of = [&](isobit_context* owner) {
    EXPECT_EQ(message_of(isobit_context_read_state(owner, "keys", &keys)), "");
    const auto* first = static_cast<const std::uint16_t*>(keys.data);
    return std::vector(first, first + keys.shape[0] * keys.shape[1] * keys.shape[2] * keys.shape[3]);
  };
  const std::vector zeros = keys_of(context);
  ASSERT_EQ(message_of(isobit_context_enqueue(context, nullptr)), "");
  const std::vector written = keys_of(context);
  EXPECT_NE(written, zeros);

  isobit_context* twin = nullptr;
  ASSERT_EQ(message_of(isobit_context_create(engine, &twin)), "");
  EXPECT_EQ(message_of(isobit_context_copy_state(twin, context)), "");
  EXPECT_EQ(message_of(isobit_context_reset(context)), "");
  EXPECT_EQ(keys_of(context), zeros);
  EXPECT_EQ(keys_of(twin), written);
  EXPECT_EQ(message_of(isobit_context_write_state(context, "keys", &keys)), "");
  isobit_context_destroy(twin);
  EXPECT_EQ(keys_of(context), written);

  std::vector bound = zeros;
  keys.data = bound.data();
  EXPECT_EQ(message_of(isobit_context_bind(context, "keys", &keys)), "");
  EXPECT_EQ(message_of(isobit_context_enqueue(context, nullptr)), "");
  EXPECT_EQ(bound, written);
  EXPECT_TRUE(says(isobit_context_read_state(context, "y", &keys), "not a state"));
}

TEST_F(CApi, BuildsAndRunsAsCppDoes) {
  ASSERT_EQ(message_of(isobit_options_set(options, "precision", "fp16")), "");
  ASSERT_EQ(message_of(isobit_options_set(options, "keep_fp32", "Gemm")), "");
  ASSERT_EQ(message_of(isobit_options_set_sample(options, 0, "image", &image)), "");
  const std::array<std::int64_t, 4> least{1, 1, 28, 28};
  ASSERT_EQ(message_of(isobit_options_set_shapes(options, 0, "image", 4, least.data(), least.data(), kShape.data())),
            "");
  ASSERT_EQ(message_of(isobit_build(kModel, options, &engine)), "");
  const Tensor x{.data = pixels.data(), .shape = {kShape.begin(), kShape.end()}};
  const std::vector<std::int64_t> one(least.begin(), least.end());
  const Engine twin = build(kModel, {.target = "cpu",
                                     .precision = Precision::fp16,
                                     .shapes = {{{"image", {one, one, x.shape}}}},
                                     .use_cache = false,
                                     .keep_fp32 = {"Gemm"},
                                     .calibrate = {{{"image", x}}}});
  EXPECT_EQ(isobit_engine_fingerprint(engine), twin.fingerprint());
  EXPECT_STREQ(isobit_engine_target(engine), "cpu");
  EXPECT_STREQ(isobit_engine_arithmetic(engine), "ieee");
  EXPECT_EQ(isobit_version(), version());
  char* json = nullptr;
  ASSERT_EQ(message_of(isobit_engine_describe(engine, &json)), "");
  EXPECT_EQ(json, twin.describe());
  std::free(json);
  std::size_t count = 0;
  const isobit_port* input = isobit_engine_inputs(engine, &count);
  ASSERT_EQ(count, 1);
  EXPECT_STREQ(input->name, "image");
  EXPECT_EQ(std::vector(input->shape, input->shape + input->rank), twin.inputs()[0].shape);
  EXPECT_STREQ(isobit_engine_outputs(engine, &count)->name, "scores");

  ASSERT_EQ(message_of(isobit_context_create(engine, &context)), "");
  isobit_engine_destroy(std::exchange(engine, nullptr));
  std::array<std::int64_t, 2> shape{};
  isobit_tensor scores{};
  ASSERT_EQ(message_of(isobit_context_bind(context, "image", &image)), "");
  ASSERT_EQ(message_of(isobit_context_output_shape(context, "scores", 2, shape.data())), "");
  ASSERT_EQ(message_of(isobit_context_enqueue(context, nullptr)), "");
  ASSERT_EQ(message_of(isobit_context_synchronize(context)), "");
  ASSERT_EQ(message_of(isobit_context_output(context, "scores", &scores)), "");
  EXPECT_EQ(shape, (std::array<std::int64_t, 2>{2, 10}));
  EXPECT_TRUE(std::equal(shape.begin(), shape.end(), scores.shape, scores.shape + scores.rank));
  Context other = twin.create_context();
  other.bind("image", x);
  other.enqueue();
  EXPECT_EQ(std::memcmp(scores.data, other.output("scores").data, other.output("scores").bytes()), 0);

  std::array<float, 20> room{};
  scores.data = room.data();
  EXPECT_TRUE(says(isobit_context_bind_output(context, "image", &image), "is not an output"));
  ASSERT_EQ(message_of(isobit_context_bind_output(context, "scores", &scores)), "");
  ASSERT_EQ(message_of(isobit_context_enqueue(context, nullptr)), "");
  EXPECT_TRUE(std::equal(room.begin(), room.end(), other.output("scores").as<float>()));
}

TEST_F(CApi, ModelsAndEnginesTravelThroughMemory) {
  std::ifstream stream(kModel, std::ios::binary);
  const std::string model(std::istreambuf_iterator<char>(stream), {});
  ASSERT_EQ(message_of(isobit_build_from_memory(model.data(), model.size(), options, &engine)), "");
  void* file = nullptr;
  std::size_t bytes = 0;
  ASSERT_EQ(message_of(isobit_engine_serialize(engine, &file, &bytes)), "");
  isobit_engine* loaded = nullptr;
  EXPECT_TRUE(says(isobit_load_from_memory(file, bytes - 1, options, &loaded), "is damaged"));
  EXPECT_EQ(loaded, nullptr);
  EXPECT_EQ(message_of(isobit_load_from_memory(file, bytes, options, &loaded)), "");
  std::free(file);
  EXPECT_STREQ(isobit_engine_fingerprint(loaded), isobit_engine_fingerprint(engine));
  isobit_engine_destroy(loaded);
}

TEST_F(CApi, CallbacksGetMessagesAndEndABuild) {
  std::string heard;
  const auto listen = [](void* user, isobit_severity, const char* text) { *static_cast<std::string*>(user) += text; };
  const auto stop = [](void*, const char* stage, int, int) { return std::strcmp(stage, "scheduling") == 0 ? 1 : 0; };
  ASSERT_EQ(message_of(isobit_options_set(options, "precision", "fp16")), "");
  ASSERT_EQ(message_of(isobit_options_set_sample(options, 0, "image", &image)), "");
  ASSERT_EQ(message_of(isobit_options_set_callbacks(options, listen, stop, &heard)), "");
  EXPECT_TRUE(says(isobit_build(kModel, options, &engine), "callback ended the build"));
  EXPECT_NE(heard.find("Calibration"), std::string::npos);

  const auto throws = [](void*, const char*, int, int) -> int { throw 1; };  // NOLINT(bugprone-std-exception-baseclass)
  ASSERT_EQ(message_of(isobit_options_set_callbacks(options, nullptr, throws, nullptr)), "");
  EXPECT_TRUE(says(isobit_build(kModel, options, &engine), "threw an exception"));
  const auto starves = [](void*, const char*, int, int) -> int { throw std::bad_alloc(); };
  ASSERT_EQ(message_of(isobit_options_set_callbacks(options, nullptr, starves, nullptr)), "");
  EXPECT_TRUE(says(isobit_build(kModel, options, &engine), "out of host memory"));
  EXPECT_EQ(engine, nullptr);
}

TEST_F(CApi, ABadOptionIsNamed) {
  EXPECT_TRUE(says(isobit_options_set(options, "precison", "fp16"), "no option 'precison'"));
  EXPECT_TRUE(says(isobit_options_set(options, "precision", "half"), "one of: model, fp16, bf16"));
  for (const char* number : {"", "-1", "2x", "99999999999"})
    EXPECT_TRUE(says(isobit_options_set(options, "threads", number), "Pass an integer"));
  EXPECT_TRUE(says(isobit_options_set_shapes(options, 1, "image", 0, nullptr, nullptr, nullptr), "the next is 0"));
  EXPECT_TRUE(says(isobit_load("missing.isobit", options, &engine), "missing.isobit"));
  ASSERT_EQ(message_of(isobit_options_set(options, "tune", "none")), "");
  EXPECT_TRUE(says(isobit_load("missing.isobit", options, &engine), "'tune' is fixed in a saved engine"));
  ASSERT_EQ(message_of(isobit_options_set(options, "strict", "true")), "");
  EXPECT_TRUE(says(isobit_build(kModel, options, &engine), "'strict' is for loading"));
}

TEST_F(CApi, MisuseIsAnErrorAndLeavesTheHandlesUsable) {
  EXPECT_TRUE(says(isobit_build(nullptr, options, &engine), "'path' is NULL"));
  EXPECT_TRUE(says(isobit_build(kModel, options, nullptr), "'engine' is NULL"));
  EXPECT_TRUE(says(isobit_context_create(nullptr, &context), "'engine' is NULL"));
  EXPECT_TRUE(says(isobit_context_enqueue(nullptr, nullptr), "'context' is NULL"));
  EXPECT_EQ(isobit_engine_inputs(nullptr, nullptr), nullptr);
  ASSERT_EQ(message_of(isobit_build(kModel, options, &engine)), "");
  ASSERT_EQ(message_of(isobit_context_create(engine, &context)), "");
  EXPECT_TRUE(says(isobit_engine_save(engine, ISOBIT_SOURCE_DIR "/no/such/folder"), "no/such"));
  EXPECT_TRUE(says(isobit_context_enqueue(context, nullptr), "'image' is missing"));
  EXPECT_TRUE(says(isobit_context_bind(context, "image", nullptr), "'tensor' is NULL"));
  isobit_tensor odd = image;
  std::memset(&odd.dtype, 1, sizeof odd.dtype);
  EXPECT_TRUE(says(isobit_context_bind(context, "image", &odd), "Pass an isobit_dtype"));
  ASSERT_EQ(message_of(isobit_context_bind(context, "image", &image)), "");
  EXPECT_TRUE(says(isobit_context_output_shape(context, "scores", 1, nullptr), "has 2 axes"));
  EXPECT_EQ(message_of(isobit_context_enqueue(context, nullptr)), "");
  EXPECT_EQ(message_of(isobit_context_unbind(context)), "");
  EXPECT_TRUE(says(isobit_context_enqueue(context, nullptr), "'image' is missing"));
}

}  // namespace
}  // namespace isobit
