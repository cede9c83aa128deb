// Plugins that are written in Python.
#pragma once

#include <nanobind/nanobind.h>

#include "isobit/isobit.hpp"

namespace isobit::python {

/// Python's handle of a plugin.
struct PluginHandle {
  std::shared_ptr<const Plugin> plugin;
};

void bind_plugins(nanobind::module_& module);

}  // namespace isobit::python
