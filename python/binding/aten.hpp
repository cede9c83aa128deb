// What isobit.torch needs: programs of ATen operators, and calls that take bare addresses.
#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

void bind_aten(nanobind::module_& module);

}  // namespace isobit::python
