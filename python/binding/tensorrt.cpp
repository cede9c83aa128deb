#include "tensorrt.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "base/text.hpp"
#include "cuda/device.hpp"
#include "engine/build.hpp"
#include "gil.hpp"
#include "isobit/isobit.hpp"
#include "observer.hpp"

namespace isobit::python {
namespace {

using Path = std::filesystem::path;

DType dtype_named(const std::string& name) {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32, DType::f64, DType::i8, DType::i16, DType::i32,
                            DType::i64, DType::u8, DType::u16, DType::u32, DType::u64, DType::boolean}) {
    if (name_of(dtype) == name) return dtype;
  }
  fail("an input or an output cannot be {}. Put a Q/DQ node in the model.", name);
}

std::string_view view_of(nb::handle bytes) {
  const auto model = nb::borrow<nb::bytes>(bytes);
  return {model.c_str(), model.size()};
}

/// `model` is a path, or bytes whose external weights lie in `folder`.
engine::Reader reader_of(nb::handle model, const Path& folder, const onnx::PortEdits& edits) {
  return nb::isinstance<nb::bytes>(model) ? engine::reader_of_bytes(view_of(model), folder, edits)
                                          : engine::reader_of_file(nb::cast<Path>(model), edits);
}

auto read_ports(nb::handle model, const Path& folder, const onnx::PortEdits& edits, bool all_outputs) {
  const engine::Reader read = reader_of(model, folder, edits);
  const ReleasedGil released;
  const ir::Graph graph = read({.all_outputs = all_outputs}).graph;
  return std::pair(engine::infos_of(graph, graph.inputs), engine::infos_of(graph, graph.outputs));
}

onnx::Outline read_outline(nb::handle model) {
  if (nb::isinstance<nb::bytes>(model)) return onnx::read_outline(view_of(model));
  return onnx::read_outline(MappedFile(nb::cast<Path>(model)).bytes());
}

Engine build_network(nb::handle model, const Path& folder, const onnx::PortEdits& edits, const BuildOptions& options,
                     nb::handle message, nb::handle progress) {
  const engine::Reader read = reader_of(model, folder, edits);
  const BuildOptions watched = observed(options, message, progress);
  const ReleasedGil released;
  return engine::build(read, watched);
}

/// Where there is a GPU, a script's addresses are on it, so the CPU cannot stand in for one that is unusable.
int current_gpu() {
  try {
    const int ordinal = cuda::current_ordinal().value_or(0);
    cuda::architecture_of(ordinal);
    return ordinal;
  } catch (const cuda::NoGpu&) {
    return 0;
  } catch (const Error& error) {
    fail(R"(isobit.tensorrt cannot use the GPU, because {} isobit.build(model, target="cpu") works without it.)",
         error.what());
  }
}

/// A copy on the host of what a script holds at `address`, once the GPU has finished writing it.
Tensor read_address(std::uintptr_t address, const std::string& dtype, Ints shape) {
  Tensor tensor = Tensor::allocate(dtype_named(dtype), std::move(shape));
  const ReleasedGil released;
  const int ordinal = current_gpu();
  if (!gpu_architecture(ordinal)) {
    std::copy_n(reinterpret_cast<const char*>(address), tensor.bytes(), tensor.as<char>());
    return tensor;
  }
  const auto device = std::make_shared<const cuda::Device>(ordinal);
  const cuda::Device::Scope scope(*device);
  cuda::check(cuda::driver().cuCtxSynchronize(), "finish its work");
  cuda::check(cuda::driver().cuMemcpyAsync(tensor.data, reinterpret_cast<void*>(address), tensor.bytes(), nullptr),
              "read a calibration batch");
  cuda::check(cuda::driver().cuCtxSynchronize(), "read a calibration batch");
  return tensor;
}

}  // namespace

void bind_tensorrt(nb::module_& module) {
  nb::class_<onnx::Layer>(module, "Layer")
      .def_ro("name", &onnx::Layer::name)
      .def_ro("type", &onnx::Layer::type)
      .def_ro("inputs", &onnx::Layer::inputs)
      .def_ro("outputs", &onnx::Layer::outputs);
  nb::class_<onnx::Outline>(module, "Outline")
      .def_ro("layers", &onnx::Outline::layers)
      .def_ro("weights", &onnx::Outline::weights)
      .def_prop_ro("is_quantised", &onnx::Outline::is_quantised);
  nb::class_<onnx::PortEdits>(module, "PortEdits")
      .def(nb::init<>())
      .def_rw("input_shapes", &onnx::PortEdits::input_shapes)
      .def_rw("outputs", &onnx::PortEdits::outputs)
      .def_rw("names", &onnx::PortEdits::names)
      .def("set_type", [](onnx::PortEdits& self, const std::string& port, const std::string& dtype) {
        self.types[port] = dtype_named(dtype);
      });
  module.def("current_gpu", &current_gpu);
  module.def("read_ports", &read_ports);
  module.def("read_outline", &read_outline);
  module.def("build_network", &build_network);
  module.def("read_address", &read_address);
  module.def("tensor_at", [](std::uintptr_t address, const TensorInfo& port, Ints shape, bool on_gpu) {
    return Tensor{reinterpret_cast<void*>(address), port.dtype, std::move(shape), on_gpu ? Memory::cuda : Memory::host};
  });
}

}  // namespace isobit::python
