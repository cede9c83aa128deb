// The float64 interpreter, for tests.
#pragma once

#include <nanobind/nanobind.h>

namespace isobit::python {

/// Runs the bytes of an ONNX model on host arrays or Tensors, by name. Every float output is a float64 NumPy array.
nanobind::dict run_reference(const nanobind::bytes& model, const nanobind::dict& inputs);

}  // namespace isobit::python
