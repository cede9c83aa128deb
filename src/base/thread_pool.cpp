#include "base/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <system_error>
#include <utility>

#include "base/cgroup.hpp"
#include "base/interrupt.hpp"
#include "base/text.hpp"

namespace isobit {
namespace {

constexpr std::chrono::microseconds kSpinTime{200};
constexpr int kMostThreads = 1024;
/// The shortest tasks take no longer than a poll.
constexpr int kTasksPerPoll = 8;

/// How many forks lie between the first caller and this process.
int fork_count() {
  static std::atomic<int> count{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count;
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

/// Spins until `done` or for kSpinTime, and says which.
template <class Condition>
bool spin_until(Condition done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int turn = 1; !done(); ++turn) {
    relax();
    if (turn % 64 == 0 && std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

}  // namespace

int available_threads() {
  cpu_set_t allowed;
  const int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return static_cast<int>(
      std::clamp<std::int64_t>(std::min<std::int64_t>(count, cpu_quota().value_or(count)), 1, kMostThreads));
}

ThreadPool::ThreadPool(int threads)
    : size_(threads == 0 ? available_threads() : threads), forks_at_start_(fork_count()) {
  if (size_ < 1 || size_ > kMostThreads) fail("threads={} is out of range. Pass 1 to {}.", threads, kMostThreads);
  ranges_ = std::vector<Range>(size_);
}

ThreadPool::~ThreadPool() {
  if (fork_count() != forks_at_start_) {
    // The workers do not exist in a forked child, so their handles can be neither joined nor destroyed.
    [[maybe_unused]] auto* abandoned = std::make_unique<std::vector<std::thread>>(std::move(workers_)).release();
    return;  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)
  }
  stopping_ = true;
  generation_ += 2;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(const Job& job) {
  const IeeeMode mode;
  std::unique_lock lock(busy_, std::defer_lock);
  if (job.count <= 1 || size_ == 1 || fork_count() != forks_at_start_ || !lock.try_lock()) {
    for (std::int64_t index = 0; index < job.count; ++index) {
      if (index % kTasksPerPoll == 0) poll_interrupt();
      job.call(job.task, index, 0);
    }
    return;
  }
  for (int worker = static_cast<int>(workers_.size()) + 1; worker < size_; ++worker) {
    try {
      workers_.emplace_back([this, worker] { serve(worker); });
    } catch (const std::system_error&) {
      break;  // The process may have no more threads for now. Those that it has take over the others' ranges.
    }
  }
  job_ = job;
  for (int worker = 0; worker < size_; ++worker) {
    ranges_[worker].next.store(job.count * worker / size_, std::memory_order_relaxed);
    ranges_[worker].end = job.count * (worker + 1) / size_;
  }
  ++generation_;
  generation_.notify_all();
  work(0);
  // Closing the job first means that a worker which wakes late is not waited for.
  ++generation_;
  while (!spin_until([this] { return working_ == 0; })) {
    std::this_thread::yield();
    try {
      if (!is_abandoned_) poll_interrupt();
    } catch (...) {
      abandon();
    }
  }
  if (!failure_) return;
  is_abandoned_ = false;
  std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::abandon() {
  const std::scoped_lock lock(failure_lock_);
  if (!failure_) failure_ = std::current_exception();
  is_abandoned_ = true;
  for (Range& range : ranges_) range.next = range.end;
}

void ThreadPool::work(int worker) {
  try {
    std::int64_t taken = 0;
    for (int turn = 0; turn < size_; ++turn) {
      Range& range = ranges_[(worker + turn) % size_];
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        if (worker == 0 && taken++ % kTasksPerPoll == 0) poll_interrupt();
        const std::int64_t index = range.next.fetch_add(1, std::memory_order_relaxed);
        if (index < range.end) job_.call(job_.task, index, worker);
      }
    }
  } catch (...) {
    abandon();
  }
}

void ThreadPool::serve(int worker) {
  const IeeeMode mode;
  const Interruptible interruptible([this] {
    if (is_abandoned_) fail("another task has failed");
  });
  for (std::uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return generation_ != seen; })) generation_.wait(seen);
    seen = generation_;
    if (seen % 2 == 0) continue;
    ++working_;
    if (generation_ == seen) work(worker);
    --working_;
  }
}

#ifdef __x86_64__
IeeeMode::IeeeMode() : saved_(__builtin_ia32_stmxcsr()) {
  constexpr unsigned kAllExceptionsMasked = 0x1f80;
  __builtin_ia32_ldmxcsr(kAllExceptionsMasked);
}
IeeeMode::~IeeeMode() { __builtin_ia32_ldmxcsr(static_cast<unsigned>(saved_)); }
#else
IeeeMode::IeeeMode() { asm volatile("mrs %0, fpcr\n msr fpcr, xzr" : "=r"(saved_)::"memory"); }
IeeeMode::~IeeeMode() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }
#endif

}  // namespace isobit
