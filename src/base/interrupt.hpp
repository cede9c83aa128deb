// Lets the caller end long work from outside, as Python does for Ctrl-C.
#pragma once

#include <chrono>
#include <functional>

namespace isobit {

/// While it lives, long work on this thread calls `check` about ten times a second. `check` throws to end that work.
class Interruptible {
 public:
  explicit Interruptible(std::function<void()> check);
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

 private:
  friend void poll_interrupt();

  std::function<void()> check_;
  Interruptible* outer_;
  /// Zero until the first poll, so that short work checks nothing.
  std::chrono::nanoseconds due_{};
};

/// Long work calls this where an exception is safe. It takes a few nanoseconds unless a check is due.
void poll_interrupt();

/// Whether this thread must poll while it waits, rather than block.
bool is_interruptible();

}  // namespace isobit
