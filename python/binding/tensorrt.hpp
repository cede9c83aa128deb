#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

/// What isobit.tensorrt needs beyond the public API: raw addresses, the current GPU, and a model's ports.
void bind_tensorrt(nanobind::module_& module);

}  // namespace isobit::python
