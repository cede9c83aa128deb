// Python's lock, taken and released so that a daemon thread may be inside isobit when the process exits.
//
// Before 3.14, Python ends such a thread with pthread_exit as soon as it asks for the lock. That unwinds the stack,
// which aborts the process at the first destructor or noexcept function. Here the thread sleeps instead.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace isobit::python {

template <class Action>
auto sleeping_at_exit(const Action& action) {
  try {
    return action();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    sleeping_at_exit([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

using WithoutGil = nanobind::call_guard<ReleasedGil>;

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

}  // namespace isobit::python
