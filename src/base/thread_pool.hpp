#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace isobit {

/// The cores that this process may use, given its affinity and its container's quota.
int available_threads();

/// Runs independent tasks on a fixed set of threads, the caller's among them. Workers spin briefly between jobs, as
/// kernels follow each other within microseconds. A caller that finds the pool busy, or that runs in a forked
/// child, does its tasks alone.
class ThreadPool {
 public:
  /// 0 stands for available_threads().
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int size() const { return size_; }

  /// Calls `task(index, worker)` for each index below `count`. The caller is worker 0. Rethrows the first exception.
  /// The caller polls for an interrupt between tasks. A long task should poll too, which ends it once another has
  /// thrown.
  template <class Task>
  void run(std::int64_t count, const Task& task) {
    dispatch({count, &task, [](const void* erased, std::int64_t index, int worker) {
                (*static_cast<const Task*>(erased))(index, worker);
              }});
  }

 private:
  struct Job {
    std::int64_t count;
    const void* task;
    void (*call)(const void*, std::int64_t, int);
  };
  /// Each worker starts on a range of its own, which keeps its data in its cache from one kernel to the next.
  struct alignas(64) Range {
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  void dispatch(const Job& job);
  void work(int worker);
  void serve(int worker);
  /// Keeps the exception that is being handled, and ends the job.
  void abandon();

  int size_;
  int forks_at_start_;
  std::mutex busy_, failure_lock_;
  Job job_{};
  std::exception_ptr failure_;
  std::vector<Range> ranges_;
  std::atomic<std::uint32_t> generation_{0};  // odd while a job is open
  std::atomic<int> working_{0};
  std::atomic<bool> stopping_{false}, is_abandoned_{false};
  std::vector<std::thread> workers_;
};

/// Sets round-to-nearest with subnormals for its lifetime, whatever the host process has chosen.
class IeeeMode {
 public:
  IeeeMode();
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;
  ~IeeeMode();

 private:
  std::uint64_t saved_ = 0;
};

}  // namespace isobit
