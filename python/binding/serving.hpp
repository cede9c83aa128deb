// What the server asks about an engine.
#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

void bind_serving(nanobind::module_& module);

}  // namespace isobit::python
