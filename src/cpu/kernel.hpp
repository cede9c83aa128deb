// A plan's kernel, prepared for the CPU. Threads divide its results among them, and never a sum.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/interrupt.hpp"
#include "base/thread_pool.hpp"
#include "cpu/isa.hpp"
#include "schedule/plan.hpp"

namespace isobit::cpu {

/// Memory that only grows, and by half at least, so that rising sizes allocate rarely. Growing loses the contents.
class Scratch {
 public:
  template <class T>
  T* get(std::int64_t count) {
    const auto bytes = static_cast<std::int64_t>(count * sizeof(T));
    if (bytes > bytes_) {
      memory_ = Tensor::allocate(DType::u8, {std::max(bytes, bytes_ + bytes_ / 2)});
      bytes_ = memory_.shape[0];
    }
    return memory_.as<T>();
  }

 private:
  Tensor memory_;
  std::int64_t bytes_ = -1;
};

/// One thread's working memory.
struct alignas(64) Worker {
  Scratch registers, values, offsets, ports;  // of a tile program
  Scratch results, operands, pointers;        // of the kernel around it
  Scratch pieces, epilogue, sums;             // of a product's rows and its epilogue
  Scratch terms;                              // that a reduction keeps for later
  Scratch widened;                            // of its weights
  Scratch gathered;                           // of paged attention, around another kernel
};

struct Invocation {
  std::span<void* const> slots;
  std::span<const std::int64_t> symbols;
  ThreadPool& pool;
  std::span<Worker> workers;
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Invocation& invocation) const = 0;
};

struct KernelOptions {
  const Isa& isa;
  /// A power of two: the most elements in one tile of a program.
  std::int64_t tile_size;
  /// The most rows of a product that one task takes.
  std::int64_t block_rows;
  bool epilogues_in_registers = true;
};

/// The result refers to `kernel`.
std::unique_ptr<Kernel> prepare_pointwise(const schedule::Kernel& kernel, const KernelOptions& options);
std::unique_ptr<Kernel> prepare_reduction(const schedule::Kernel& kernel, const KernelOptions& options);
/// Null unless the reduction multiplies matrices of float64 or of integers.
std::unique_ptr<Kernel> prepare_wide_product(const schedule::Kernel& kernel, const KernelOptions& options);
/// `weights` holds the packed operand.
std::unique_ptr<Kernel> prepare_contraction(const schedule::Kernel& kernel, const KernelOptions& options,
                                            const schedule::Buffer& weights);
std::unique_ptr<Kernel> prepare_integer_product(const schedule::Kernel& kernel, const KernelOptions& options);
std::unique_ptr<Kernel> prepare_hopper_attention(const schedule::Kernel& kernel, const KernelOptions& options);
std::unique_ptr<Kernel> prepare_float32_attention(const schedule::Kernel& kernel, const KernelOptions& options);
std::unique_ptr<Kernel> prepare_paged_attention(const schedule::Kernel& kernel, const KernelOptions& options);
std::unique_ptr<Kernel> prepare_scan(const schedule::Kernel& kernel, const KernelOptions& options);
std::unique_ptr<Kernel> prepare_sort(const schedule::Kernel& kernel);
std::unique_ptr<Kernel> prepare_suppress(const schedule::Kernel& kernel);
std::unique_ptr<Kernel> prepare_pool_bins(const schedule::Kernel& kernel);
std::unique_ptr<Kernel> prepare_fft(const schedule::Kernel& kernel);
std::unique_ptr<Kernel> prepare_scatter(const schedule::Kernel& kernel);

}  // namespace isobit::cpu
