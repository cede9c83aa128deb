// The ways in which a GPU can run one kernel of a plan. All of them give the same bits.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "cuda/target.hpp"
#include "schedule/plan.hpp"

namespace isobit::cuda {

constexpr std::int64_t kPanelWidth = 64;

/// A tensor as TMA sees it, innermost axis first.
struct TensorMapSpec {
  int slot;
  Expr offset;
  Shape sizes;
  /// Of all axes but the innermost, in elements.
  Shape strides;
  /// What one copy takes. For a convolution's input: channels, then pixels.
  Ints box;
  /// For a convolution's input, by spatial axis: the first and last corner of a window, relative to the first and
  /// last pixel, and the distance between windows.
  Shape lower{}, upper{};
  Ints steps{};
  /// TMA rounds float32 to TF32.
  DType dtype = DType::f16;
};

struct Variant {
  /// Of the kernel's function, as profilers show it.
  std::string name{};
  std::string source{};
  /// The symbols that the kernel takes, in order.
  std::vector<int> symbols{};
  int threads = 0;
  int shared_bytes = 0;
  Expr blocks;
  /// If not 0, blocks loop over their work, and at most this many per multiprocessor are launched.
  int resident_blocks = 0;
  int cluster = 1;
  std::vector<TensorMapSpec> maps{};
  /// A large first-level cache is worth more to it than overlapping with the kernels around it.
  bool wants_cache = false;
  /// Its blocks slow each other down, so a few of them should not share a multiprocessor while others are idle.
  bool spreads = false;
};

struct Candidate {
  /// Unique among a kernel's candidates. Its first word names a family of them.
  std::string name;
  /// Estimated, in any unit that a kernel's candidates share.
  double cost;
  std::function<Variant()> generate;
};

/// A kernel in its setting.
struct Task {
  const schedule::Plan& plan;
  const schedule::Kernel& kernel;
  const Target& target;
  /// Typical values of the symbols, for estimates.
  std::span<const std::int64_t> typical;

  [[nodiscard]] const schedule::Buffer& buffer(int slot) const { return plan.buffers[kernel.buffers[slot]]; }
  [[nodiscard]] double estimate(const Expr& size) const;
};

/// The first is the plain one, which the tuner trusts if others disagree. They refer to what `task` refers to.
std::vector<Candidate> candidates_for(const Task& task);

std::vector<Candidate> pointwise_candidates(const Task& task);
std::vector<Candidate> reduction_candidates(const Task& task);
std::vector<Candidate> fma_candidates(const Task& task);
std::vector<Candidate> mma_candidates(const Task& task);
/// For weights that stay in blocks.
std::vector<Candidate> block_candidates(const Task& task);
/// None unless the weights are few.
std::vector<Candidate> direct_candidates(const Task& task);
/// None unless the rows are few and the weights constant.
std::vector<Candidate> streamed_candidates(const Task& task);
/// Whether the weights of a plan's products push each other out of the second-level cache.
bool outgrows_cache(const schedule::Plan& plan);
/// None where TMA cannot reach the operands.
std::vector<Candidate> wgmma_candidates(const Task& task);
std::vector<Candidate> attention_candidates(const Task& task);
std::vector<Candidate> paged_attention_candidates(const Task& task);
/// Of the kinds that take whole tensors and have no program. Each has one.
std::vector<Candidate> algorithm_candidates(const Task& task);

}  // namespace isobit::cuda
