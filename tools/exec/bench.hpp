// Runs an engine over and over, and times each run by the clock of its processor.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <span>

#include "cuda/device.hpp"
#include "schedule/backend.hpp"

namespace isobit::exec {

/// In milliseconds. Starts count from that of the measurement.
struct Run {
  double enqueue_start, enqueue;
  /// These three follow each other from `start`.
  double start, upload, compute, download;

  [[nodiscard]] double latency() const { return upload + compute + download; }
};

struct Trace {
  std::vector<Run> runs;
  /// By the host's clock.
  double milliseconds;
};

class Bench {
 public:
  /// `inputs` are on the host, in the engine's order. It runs them once. `device` is the number of the engine's GPU.
  Bench(const Engine& engine, std::span<const Tensor> inputs, int device, std::uint64_t seed);

  /// Goes on until it has both the runs, at least one, and the time. On a GPU it queues a run while one is under way.
  Trace repeat(int least_runs, double least_ms, bool includes_transfers);
  std::vector<double> time_kernels() { return context_.time_kernels(); }
  /// On the host, in the engine's order.
  std::vector<Tensor> outputs();

 private:
  /// A point in the stream.
  struct Mark {
    cuda::Owned event;
    std::chrono::steady_clock::time_point time;
  };
  /// A run that may still be under way.
  struct Pending {
    Run run{};
    std::array<Mark, 4> marks;
  };
  /// On the CPU both are the same memory.
  struct Mirror {
    Tensor host, device;
  };

  [[nodiscard]] Mirror mirror(const Tensor& tensor) const;
  void upload() const;
  void download() const;
  void set(Mark& mark) const;
  /// Waits for `to`.
  [[nodiscard]] double between(const Mark& from, const Mark& to) const;
  void start(Pending& pending, const Mark& origin, bool includes_transfers);
  [[nodiscard]] Run finish(const Pending& pending, const Mark& origin, bool includes_transfers) const;

  Context context_;
  const schedule::Backend& backend_;
  /// Both are null on the CPU.
  std::shared_ptr<const cuda::Device> device_;
  cuda::Owned stream_;
  std::vector<Mirror> inputs_, outputs_;
};

}  // namespace isobit::exec
