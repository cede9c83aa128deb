// The public C++ API, on the demo's LeNet-5.
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iterator>
#include <thread>

#include "isobit/isobit.hpp"

namespace isobit {
namespace {

namespace fs = std::filesystem;
using Sizes = std::vector<std::int64_t>;

constexpr std::int64_t kSide = 28;
constexpr std::int64_t kDigits = 10;

fs::path model() { return fs::path(ISOBIT_SOURCE_DIR) / "examples" / "lenet5" / "lenet5.onnx"; }

std::span<const std::byte> bytes_of(const std::string& text) { return std::as_bytes(std::span(text)); }

/// Vertical strokes, each one column to the right of the last.
Tensor strokes(std::int64_t count) {
  Tensor images = Tensor::allocate(DType::f32, {count, 1, kSide, kSide});
  std::fill_n(images.as<float>(), images.elements(), 0.0F);
  for (std::int64_t i = 0; i < count; ++i) {
    for (std::int64_t row = 4; row < 24; ++row)
      std::fill_n(images.as<float>() + (i * kSide + row) * kSide + 13 + i, 3, 1.0F);
  }
  return images;
}

std::vector<float> values_of(const Tensor& tensor) {
  return {tensor.as<float>(), tensor.as<float>() + tensor.elements()};
}

std::vector<float> scores_of(const Engine& engine, const Tensor& images) {
  Context context = engine.create_context();
  context.bind("image", images);
  context.enqueue();
  return values_of(context.output("scores"));
}

template <class Action>
testing::AssertionResult fails_with(std::string_view words, Action action) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it failed with: " << error.what();
  }
  return testing::AssertionFailure() << "it did not fail";
}

class Api : public testing::Test {
 protected:
  Api() { fs::create_directories(folder); }
  ~Api() override {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  const Engine engine = build(model(), {.target = "cpu"});
  Context context = engine.create_context();
  const fs::path folder = fs::temp_directory_path() / ("isobit-api-test-" + std::to_string(getpid()));
};

TEST_F(Api, DescribesItsPorts) {
  ASSERT_EQ(engine.inputs().size(), 1);
  EXPECT_EQ(engine.inputs()[0].name, "image");
  EXPECT_EQ(engine.inputs()[0].shape, (Sizes{-1, 1, kSide, kSide}));
  EXPECT_EQ(engine.target(), "cpu");
  EXPECT_EQ(engine.arithmetic(), "ieee");
  context.bind("image", strokes(3));
  EXPECT_EQ(context.output_shape("scores"), (Sizes{3, kDigits}));
}

TEST_F(Api, WritesIntoTheCallersMemoryAndNoFurther) {
  std::vector<float> scores(kDigits + 1, 1234);
  context.bind("image", strokes(1));
  context.bind("scores", {.data = scores.data(), .shape = {1, kDigits}});
  context.enqueue();
  EXPECT_EQ(scores.back(), 1234);
  scores.pop_back();
  EXPECT_EQ(std::ranges::max_element(scores) - scores.begin(), 1);
}

TEST_F(Api, TakesMisalignedMemory) {
  const Tensor image = strokes(1);
  std::vector<char> input(image.bytes() + 1);
  std::vector<char> output(kDigits * sizeof(float) + 1);
  std::memcpy(&input[1], image.data, image.bytes());
  context.bind("image", {.data = &input[1], .shape = image.shape});
  context.bind("scores", {.data = &output[1], .shape = {1, kDigits}});
  context.enqueue();
  std::vector<float> scores(kDigits);
  std::memcpy(scores.data(), &output[1], output.size() - 1);
  EXPECT_EQ(scores, scores_of(engine, image));
}

TEST_F(Api, ALaterRunLeavesAFreshOutputAlone) {
  context.bind("image", strokes(1));
  context.enqueue();
  const Tensor first = context.output("scores");
  const std::vector<float> before = values_of(first);
  const Tensor blank = strokes(1);
  std::fill_n(blank.as<float>(), blank.elements(), 0.0F);
  context.bind("image", blank);
  context.enqueue();
  EXPECT_EQ(values_of(first), before);
  EXPECT_NE(values_of(context.output("scores")), before);
}

TEST_F(Api, OneContextTakesBatchesOfAnySize) {
  const std::vector<float> all = scores_of(engine, strokes(7));
  for (const std::int64_t count : {2, 7, 0, 1}) {
    context.bind("image", strokes(count));
    context.enqueue();
    EXPECT_EQ(values_of(context.output("scores")), std::vector(all.begin(), all.begin() + count * kDigits));
  }
}

TEST_F(Api, AContextOutlivesItsEngineAndTheModelsBytes) {
  std::ifstream file(model(), std::ios::binary);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  Context survivor = build(bytes_of(bytes), {.target = "cpu"}).create_context();
  std::ranges::fill(bytes, '\xff');
  survivor.bind("image", strokes(2));
  survivor.enqueue();
  EXPECT_EQ(values_of(survivor.output("scores")), scores_of(engine, strokes(2)));
}

TEST_F(Api, ThreadsShareAnEngine) {
  const std::vector<float> expected = scores_of(engine, strokes(5));
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int run = 0; run < 5; ++run) EXPECT_EQ(scores_of(engine, strokes(5)), expected);
    });
  }
}

TEST_F(Api, SavingAndLoadingKeepsTheArithmeticAndTheBits) {
  const Engine emulated = build(model(), {.emulate = "sm_90", .precision = Precision::fp16});
  emulated.save(folder / "lenet5.isobit");
  for (const Engine& loaded :
       {load(folder / "lenet5.isobit", {.target = "cpu"}), load(bytes_of(emulated.serialize()), {.target = "cpu"})}) {
    EXPECT_EQ(loaded.arithmetic(), "sm_90");
    EXPECT_EQ(loaded.fingerprint(), emulated.fingerprint());
    EXPECT_EQ(scores_of(loaded, strokes(2)), scores_of(emulated, strokes(2)));
  }
  EXPECT_NE(load(folder / "lenet5.isobit", {.target = "cpu", .arithmetic = "ieee"}).fingerprint(),
            emulated.fingerprint());
}

TEST_F(Api, ADamagedEngineIsRefused) {
  const std::string whole = engine.serialize();
  for (std::size_t position = 0; position < whole.size(); position += 1 + position / 4) {
    std::string flipped = whole;
    flipped[position] ^= 1;
    EXPECT_THROW(load(bytes_of(flipped), {.target = "cpu"}), Error) << position;
    EXPECT_THROW(load(bytes_of(whole).first(position), {.target = "cpu"}), Error) << position;
  }
}

TEST_F(Api, SavingNeverReplacesADeviceOrAPipe) {
  const fs::path pipe = folder / "pipe";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_TRUE(fails_with("is not a file", [&] { engine.save(pipe); }));
  EXPECT_TRUE(fs::is_fifo(pipe));
}

TEST_F(Api, MisuseIsNamedAndLeavesTheContextUsable) {
  const Tensor image = strokes(1);
  EXPECT_TRUE(fails_with("'image' is missing", [&] { context.enqueue(); }));
  EXPECT_TRUE(fails_with("Call enqueue first", [&] { return context.output("scores"); }));
  EXPECT_TRUE(fails_with("'picture' is neither", [&] { context.bind("picture", image); }));
  EXPECT_TRUE(fails_with("Convert it to float32", [&] { context.bind("image", {.dtype = DType::u8}); }));
  EXPECT_TRUE(fails_with("has no data", [&] { context.bind("image", {.shape = image.shape}); }));
  context.bind("image", image);
  context.bind("scores", {.data = image.data, .shape = {1, kDigits}});
  EXPECT_TRUE(fails_with("overlaps", [&] { context.enqueue(); }));
  context.bind("scores", Tensor::allocate(DType::f32, {2, kDigits}));
  EXPECT_TRUE(fails_with("has the shape [1, 10]", [&] { context.enqueue(); }));
  context.unbind();
  context.bind("image", image);
  context.enqueue();
  EXPECT_EQ(values_of(context.output("scores")), scores_of(engine, image));
}

}  // namespace
}  // namespace isobit
