// Messages and progress, passed on to Python.
#pragma once

#include <nanobind/nanobind.h>

#include "gil.hpp"
#include "isobit/isobit.hpp"

namespace isobit::python {

namespace nb = nanobind;

/// Text that quotes a damaged file need not be valid UTF-8.
inline nb::str to_text(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

/// The callables are borrowed: they outlive the call that they observe, and no engine keeps them alive.
template <class Options>
Options observed(Options options, nb::handle message, nb::handle progress) {
  options.observer.message = [message](Severity severity, std::string_view text) {
    with_gil([&] { message(static_cast<int>(severity), to_text(text)); });
  };
  options.observer.progress = [progress](std::string_view stage, int done, int total) {
    with_gil([&] {
      handle_signals();
      if (!progress.is_none()) progress(to_text(stage), done, total);
    });
  };
  return options;
}

}  // namespace isobit::python
