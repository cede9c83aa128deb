// What the C API's files share: the handles of errors and options, and the barrier that stops exceptions.
#pragma once

#include <string>
#include <string_view>

#include "base/text.hpp"
#include "isobit/isobit.h"
#include "isobit/isobit.hpp"

struct isobit_options {
  isobit::BuildOptions build;
  bool strict = false;
  /// The name of an option that was set and that loading has no use for; empty if there is none.
  std::string for_building;
};

namespace isobit::c_api {

/// The exception that is being handled.
isobit_error* current_error() noexcept;

template <class Action>
isobit_error* guarded(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (...) {
    return current_error();
  }
}

template <class T>
T* required(T* pointer, std::string_view argument) {
  if (pointer == nullptr) fail("the argument '{}' is NULL. Pass a valid pointer.", argument);
  return pointer;
}

/// Makes `view` a view of `tensor`. It allocates nothing if `view` has had that rank.
void assign(Tensor& view, const isobit_tensor* tensor);

/// Null gives the defaults.
BuildOptions for_building(const isobit_options* options);
LoadOptions for_loading(const isobit_options* options);

}  // namespace isobit::c_api
