#include "base/thread_pool.hpp"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <latch>
#include <memory>

#include "isobit/error.hpp"

namespace isobit {
namespace {

bool runs_each_task_once(ThreadPool& pool, std::int64_t count) {
  std::vector<std::atomic<int>> calls(count);
  std::vector<std::atomic<bool>> busy(pool.size());
  std::atomic<bool> shared_a_worker = false;
  pool.run(count, [&](std::int64_t index, int worker) {
    if (busy.at(worker).exchange(true)) shared_a_worker = true;
    ++calls.at(index);
    busy[worker] = false;
  });
  return !shared_a_worker && std::ranges::all_of(calls, [](const std::atomic<int>& n) { return n == 1; });
}

/// Has every thread of the pool call `task` once.
template <class Task>
void on_every_thread(ThreadPool& pool, const Task& task) {
  std::latch all_started(pool.size());
  pool.run(pool.size(), [&](std::int64_t, int worker) {
    all_started.arrive_and_wait();
    task(worker);
  });
}

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (const std::int64_t count : {0, 1, 2, 4, 5, 6, 1000})
      EXPECT_TRUE(runs_each_task_once(pool, count)) << count << " tasks on " << threads << " threads";
  }
}

TEST(ThreadPool, ServesSeveralCallersAtOnce) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int job = 0; job < 200; ++job) EXPECT_TRUE(runs_each_task_once(pool, job));
    });
  }
}

TEST(ThreadPool, PassesOnAWorkersExceptionAndCarriesOn) {
  ThreadPool pool(3);
  const auto fail_elsewhere = [](int worker) {
    if (worker != 0) throw Error("on purpose");
  };
  EXPECT_THROW(on_every_thread(pool, fail_elsewhere), Error);
  EXPECT_TRUE(runs_each_task_once(pool, 100));
}

TEST(ThreadPool, RoundsToNearestAndRestoresTheCallersMode) {
  const auto tiny_sum = [] {
    const volatile float one = 1;
    const volatile float sum = one + 0x1p-30F;
    return sum;
  };
  ThreadPool pool(3);
  std::fesetround(FE_UPWARD);
  on_every_thread(pool, [&](int) { EXPECT_EQ(tiny_sum(), 1); });
  const float outside = tiny_sum();
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(outside, 1);
}

TEST(ThreadPool, WorksAndEndsInAForkedChild) {
  auto pool = std::make_unique<ThreadPool>(3);
  on_every_thread(*pool, [](int) {});
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const bool worked = runs_each_task_once(*pool, 100);
    pool.reset();
    _exit(worked ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(ThreadPool, WorksWhenNoThreadCanBeStarted) {
  pthread_attr_t usual;
  pthread_attr_t impossible;
  ASSERT_EQ(pthread_getattr_default_np(&usual), 0);
  pthread_attr_init(&impossible);
  pthread_attr_setstacksize(&impossible, std::size_t{1} << 60U);
  ASSERT_EQ(pthread_setattr_default_np(&impossible), 0);
  EXPECT_THROW(std::jthread([] {}), std::system_error);
  ThreadPool pool(3);
  EXPECT_NO_THROW(EXPECT_TRUE(runs_each_task_once(pool, 100)));
  pthread_setattr_default_np(&usual);
}

TEST(ThreadPool, RefusesAnImpossibleSize) {
  EXPECT_THROW(ThreadPool(-1), Error);
  EXPECT_THROW(ThreadPool(1 << 20), Error);
}

}  // namespace
}  // namespace isobit
