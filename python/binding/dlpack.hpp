// Tensors to and from other frameworks.
#pragma once

#include <nanobind/nanobind.h>

#include "isobit/tensor.hpp"

namespace isobit::python {

/// Views an array or a DLPack capsule, and keeps it alive. Host memory that is strided or misaligned is copied,
/// unless it is to be written.
Tensor import_tensor(nanobind::handle source, bool writable);

/// A DLPack capsule that shares the elements of `self`, a Python object that holds a Tensor.
nanobind::object export_tensor(nanobind::handle self, int device);

/// A NumPy array that shares the elements of `self`. NumPy has no bfloat16, so that comes as uint16.
nanobind::object to_numpy(nanobind::handle self);

}  // namespace isobit::python
