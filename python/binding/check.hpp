// src/check, for isobit._check. Its structs arrive there as dicts with the same keys.
#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

void bind_check(nanobind::module_& module);

}  // namespace isobit::python
