#include "schedule/memory.hpp"

#include <gtest/gtest.h>

#include <random>

namespace isobit::schedule {
namespace {

struct Use {
  std::int64_t blocks;
  int first, last;
};

MemoryPlan place(const std::vector<Use>& uses, int steps, Use output = {0, 0, 0}) {
  Plan plan;
  plan.kernels.resize(steps);
  for (const Use& use : uses) {
    plan.kernels[use.first].buffers.push_back(static_cast<int>(plan.buffers.size()));
    plan.buffers.push_back({.kind = Buffer::Kind::temporary,
                            .dtype = DType::u8,
                            .elements = use.blocks * kBufferAlignment,
                            .first = use.first,
                            .last = use.last});
  }
  plan.outputs.push_back({"y", DType::u8, {}, static_cast<int>(plan.buffers.size())});
  plan.buffers.push_back({.kind = Buffer::Kind::output,
                          .dtype = DType::u8,
                          .elements = output.blocks * kBufferAlignment,
                          .first = output.first,
                          .last = output.last});
  return plan_memory(plan, 0, steps, {});
}

TEST(Memory, ASmallTensorDoesNotSplitTheRoomOfLargeOnes) {
  EXPECT_EQ(place({{2, 0, 1}, {10, 1, 2}, {5, 2, 3}}, 4).bytes, 15 * kBufferAlignment);
}

TEST(Memory, ALargeOutputHoldsTensorsUntilItIsWritten) {
  EXPECT_EQ(place({{5000, 0, 1}, {3000, 1, 2}}, 3, {5001, 2, 2}).bytes, 3000 * kBufferAlignment);
}

TEST(Memory, TensorsThatLiveTogetherNeverOverlap) {
  constexpr int kSteps = 30;
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    std::vector<Use> uses(40);
    for (Use& use : uses) {
      const int first = below(kSteps);
      use = {1 + below(4000), first, first + below(std::min(6, kSteps - first))};
    }
    const Use output{below(12000), below(kSteps), kSteps - 1};
    const MemoryPlan memory = place(uses, kSteps, output);
    ASSERT_EQ(memory.entries.size(), uses.size());
    for (const MemoryPlan::Entry& a : memory.entries) {
      ASSERT_LE(a.offset + a.bytes, a.offset < 0 ? 0 : memory.bytes);
      ASSERT_TRUE(a.offset >= 0 ||
                  (-a.offset < output.blocks * kBufferAlignment && uses[a.buffer].last < output.first));
      for (const MemoryPlan::Entry& b : memory.entries) {
        if (&a == &b || uses[a.buffer].last < uses[b.buffer].first || uses[b.buffer].last < uses[a.buffer].first)
          continue;
        ASSERT_TRUE(a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset) << "seed " << seed;
      }
    }
  }
}

}  // namespace
}  // namespace isobit::schedule
