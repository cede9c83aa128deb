// Python's lock, taken and released so that a daemon thread may be inside isobit when the process exits.
//
// Before 3.14, Python ends such a thread with pthread_exit as soon as it asks for the lock. That unwinds the stack,
// which aborts the process at the first destructor or noexcept function. Here the thread sleeps instead.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <optional>

#include "base/interrupt.hpp"

namespace isobit::python {

template <class Action>
auto sleeping_at_exit(const Action& action) {
  try {
    return action();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

/// From any thread.
template <class Action>
auto with_gil(const Action& action) {
  struct Held {
    PyGILState_STATE state;
    ~Held() { PyGILState_Release(state); }
  };
  const Held held{sleeping_at_exit([] { return PyGILState_Ensure(); })};
  return sleeping_at_exit(action);
}

inline void handle_signals() {
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

/// Meanwhile long work on the main thread runs Python's signal handlers, and ends if one raises, as Ctrl-C's does.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {
    static thread_local const bool is_main_thread = syscall(SYS_gettid) == getpid();
    if (is_main_thread) signals_.emplace([] { with_gil(handle_signals); });
  }
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    sleeping_at_exit([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
  std::optional<Interruptible> signals_;
};

using WithoutGil = nanobind::call_guard<ReleasedGil>;

}  // namespace isobit::python
