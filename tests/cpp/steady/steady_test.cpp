// A server's life: the same shapes over and over, from many threads, on the CPU and on a GPU.
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <cstring>
#include <fstream>
#include <random>
#include <thread>

#include "allocations.hpp"
#include "cuda/device.hpp"
#include "engine/build.hpp"
#include "engine/state.hpp"

namespace isobit {
namespace {

using ir::Fn;
using ir::Id;

constexpr std::int64_t kWidth = 16;

Tensor noise(Ints shape, unsigned seed) {
  Tensor tensor = Tensor::allocate(DType::f32, std::move(shape));
  std::mt19937 random(seed);
  std::generate_n(tensor.as<float>(), tensor.elements(),
                  [&] { return static_cast<int>(random() % 255 - 127) / 256.0F; });
  return tensor;
}

/// From x[batch, length, kWidth] to y of that shape: a convolution, attention and a layer norm, and with `every_kind`
/// the kinds of kernel that those lack.
ir::Model small_model(bool every_kind) {
  ir::Builder b;
  const Expr length = b.new_symbol("length", {1, 64});
  const Id x = b.input("x", DType::f32, {b.new_symbol("batch", {1, 8}), length, kWidth});
  const Id filter = b.constant(noise({kWidth, 3, kWidth}, 1));
  const Id h = b.map(Fn::tanh, {b.conv(x, filter, {.strides = {1}, .dilations = {1}, .padding = {1}}, {length})});
  Id y = b.layer_norm(b.map(Fn::add, {x, b.matmul(b.softmax(b.matmul(h, b.permute(x, {0, 2, 1}))), h)}), {2}, 1e-5);
  if (every_kind) {
    const Id order = b.sort(b.scan(Fn::add, y), false);
    y = b.map(Fn::add, {y, b.gather(b.scatter(b.constant(noise({kWidth}, 2)), {order}, y, Fn::max), {order})});
  }
  b.output("y", y);
  return {.graph = std::move(b).finish(), .own_outputs = 1};
}

std::int64_t resident_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

/// An input, and the output that a context of its own gives for it.
struct Example {
  Tensor x, y;
};

/// One thread's stream, context and memory. It has several buffers for each example.
class Client {
 public:
  Client(const Engine& engine, std::span<const Example> examples, int buffers, Memory memory)
      : backend_(*engine.state().backend), context_(engine.create_context()) {
    if (engine.target() != "cpu") stream_ = cuda::Device(0).create_stream();
    for (const Example& example : examples) {
      const auto allocate = [&] {
        return memory == Memory::host ? Tensor::allocate(DType::f32, example.x.shape)
                                      : backend_.allocate(DType::f32, example.x.shape, stream_.get());
      };
      for (int copy = 0; copy < buffers; ++copy) {
        slots_.push_back({&example, allocate(), allocate(), Tensor::allocate(DType::f32, example.x.shape)});
        backend_.copy(slots_.back().x.data, example.x.data, example.x.bytes(), stream_.get());
      }
    }
    backend_.synchronize(stream_.get());
  }

  [[nodiscard]] std::int64_t runs_per_round() const { return std::ssize(slots_); }

  /// Queues a run on each buffer, in a new order, and only then waits. Returns how many gave other bits.
  std::int64_t round(std::mt19937& random) {
    std::ranges::shuffle(slots_, random);
    for (const Slot& slot : slots_) {
      backend_.copy(slot.y.data, slot.x.data, slot.x.bytes(), stream_.get());  // spoils the last result
      context_.bind("x", slot.x);
      context_.bind("y", slot.y);
      context_.enqueue(stream_.get());
    }
    for (const Slot& slot : slots_) backend_.copy(slot.seen.data, slot.y.data, slot.y.bytes(), stream_.get());
    context_.synchronize();
    return std::ranges::count_if(slots_, [](const Slot& slot) {
      return std::memcmp(slot.seen.data, slot.example->y.data, slot.y.bytes()) != 0;
    });
  }

 private:
  struct Slot {
    const Example* example;
    Tensor x, y, seen;
  };

  const schedule::Backend& backend_;
  cuda::Owned stream_;
  Context context_;
  std::vector<Slot> slots_;
};

class Steady : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !gpu_architecture()) GTEST_SKIP() << "no GPU";
  }

  static Engine build_small(bool every_kind, Precision precision, int threads) {
    return engine::build(
        [&](const ir::ReadOptions&) { return small_model(every_kind); },
        {.target = GetParam(), .precision = precision, .tune = Tune::none, .use_cache = false, .threads = threads});
  }

  static std::vector<Example> examples_for(const Engine& engine, const std::vector<Ints>& shapes) {
    std::vector<Example> examples;
    for (const Ints& shape : shapes) {
      const Tensor x = noise(shape, examples.size() + 3);
      Context context = engine.create_context();
      context.bind("x", x);
      context.enqueue();
      examples.push_back({x, context.output("y")});
    }
    return examples;
  }
};

TEST_P(Steady, ARunAllocatesNothingThoughShapesAndBuffersChange) {
  constexpr int kWarmUpRounds = 10;
  for (const Precision precision : {Precision::model, Precision::fp16}) {
    const Engine engine = build_small(true, precision, 1);
    const std::vector<Example> examples = examples_for(engine, {{1, 5, kWidth}, {8, 64, kWidth}, {3, 17, kWidth}});
    for (const Memory memory : {Memory::host, engine.state().backend->memory()}) {
      const std::int64_t at_first = allocations_so_far();
      Client client(engine, examples, 6, memory);
      std::mt19937 random;
      std::int64_t wrong = 0;
      for (int round = 0; round < kWarmUpRounds; ++round) wrong += client.round(random);
      const std::int64_t when_warm = allocations_so_far();
      for (int round = 0; round < 5; ++round) wrong += client.round(random);
      EXPECT_EQ(allocations_so_far() - when_warm, 0);
      EXPECT_GT(when_warm, at_first) << "nothing is being counted";
      EXPECT_EQ(wrong, 0);
    }
  }
}

TEST_P(Steady, AShapeThatWasNeverSeenAllocatesNothing) {
  const Engine engine = build_small(true, Precision::fp16, 1);
  // The first gives a CPU's thread its largest task.
  std::vector<Ints> shapes{{8, 64, kWidth}, {1, 1, kWidth}};
  for (std::int64_t length = 2; length < 64; ++length) shapes.push_back({1 + length % 8, length, kWidth});
  const std::vector<Example> examples = examples_for(engine, shapes);
  const Tensor room = Tensor::allocate(DType::f32, shapes[0]);
  Tensor y = room;
  Context context = engine.create_context();
  for (const Example& example : examples) {
    const std::int64_t before = allocations_so_far();
    y.shape = example.y.shape;
    context.bind("x", example.x);
    context.bind("y", y);
    context.enqueue();
    const std::int64_t made = allocations_so_far() - before;
    EXPECT_TRUE(&example < &examples[2] || made == 0) << made << " at a length of " << y.shape[1];
    EXPECT_EQ(std::memcmp(y.data, example.y.data, y.bytes()), 0);
  }
}

TEST_P(Steady, EightThreadsGiveTheBitsOfOneWithFlatMemory) {
  constexpr int kThreads = 8;
  constexpr std::int64_t kRuns = 100'000;
  const Engine engine = build_small(false, Precision::fp16, 2);
  // The last is large enough for the pool to divide its convolution.
  const std::vector<Example> examples =
      examples_for(build_small(false, Precision::fp16, 1),
                   {{1, 1, kWidth}, {1, 7, kWidth}, {2, 3, kWidth}, {3, 4, kWidth}, {1, 17, kWidth}, {8, 24, kWidth}});
  // After a tenth of the runs, and after all.
  std::array<std::int64_t, 2> live{}, resident{};
  std::size_t readings = 0;
  std::barrier all(kThreads, [&]() noexcept {
    live.at(readings) = live_allocations();
    resident.at(readings++) = resident_bytes();
  });
  std::atomic<std::int64_t> runs = 0, wrong = 0;
  const auto serve = [&](int thread) {
    Client client(engine, examples, 1 + thread, engine.state().backend->memory());
    std::mt19937 random(thread);
    std::int64_t done = 0;
    for (const std::int64_t goal : {kRuns / kThreads / 10, kRuns / kThreads}) {
      for (; done < goal; done += client.runs_per_round()) wrong += client.round(random);
      all.arrive_and_wait();
    }
    runs += done;
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(serve, thread);
  }
  EXPECT_GE(runs, kRuns);
  EXPECT_EQ(wrong, 0);
  // A context gets scratch memory for the pool's other thread only when it first finds the pool free.
  EXPECT_LT(live[1] - live[0], 50 * kThreads);
  EXPECT_LT(resident[1] - resident[0], 2 << 20);
  RecordProperty("resident_growth", std::to_string(resident[1] - resident[0]));
}

INSTANTIATE_TEST_SUITE_P(On, Steady, testing::Values("cpu", "cuda"), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace isobit
