#include "base/interrupt.hpp"

#include <ctime>
#include <utility>

namespace isobit {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};

thread_local Interruptible* innermost = nullptr;

/// Unlike steady_clock, it reads no hardware counter.
std::chrono::nanoseconds coarse_time() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Interruptible::Interruptible(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

void poll_interrupt() {
  Interruptible* scope = innermost;
  if (scope == nullptr || coarse_time() < scope->due_) return;
  if (scope->due_.count() != 0) scope->check_();
  scope->due_ = coarse_time() + kPeriod;
}

bool is_interruptible() { return innermost != nullptr; }

}  // namespace isobit
