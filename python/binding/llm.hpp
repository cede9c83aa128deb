#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

void bind_llm(nanobind::module_& module);

}  // namespace isobit::python
