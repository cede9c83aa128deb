#include "tensorrt.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.hpp"
#include "cuda/device.hpp"
#include "engine/build.hpp"
#include "gil.hpp"
#include "isobit/isobit.hpp"
#include "observer.hpp"

namespace isobit::python {
namespace {

using Path = std::filesystem::path;

std::vector<TensorInfo> infos_of(const ir::Graph& graph, const std::vector<ir::Port>& ports) {
  std::vector<TensorInfo> infos;
  for (const ir::Port& port : ports) {
    TensorInfo& info = infos.emplace_back(TensorInfo{port.name, graph[port.id].dtype, {}});
    for (const Expr& size : graph[port.id].shape) info.shape.push_back(size.constant().value_or(-1));
  }
  return infos;
}

/// The inputs, the outputs and the number of nodes.
auto read_ports(const engine::Reader& read) {
  const ReleasedGil released;
  const ir::Graph graph = read({}).graph;
  return std::tuple(infos_of(graph, graph.inputs), infos_of(graph, graph.outputs), graph.origins.size());
}

engine::Reader reader_of(const nb::bytes& model, const Path& folder = {}) {
  return engine::reader_of_bytes({model.c_str(), model.size()}, folder);
}

Engine build_with_external_data(const nb::bytes& model, const Path& folder, const BuildOptions& options,
                                nb::handle message) {
  const engine::Reader read = reader_of(model, folder);
  const BuildOptions watched = observed(options, message, nb::handle(Py_None));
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

}  // namespace

void bind_tensorrt(nb::module_& module) {
  module.def("current_gpu", &current_gpu);
  module.def("read_ports", [](const nb::bytes& model) { return read_ports(reader_of(model)); });
  module.def("read_ports", [](const Path& model) { return read_ports(engine::reader_of_file(model)); });
  module.def("read_ports",
             [](const nb::bytes& model, const Path& folder) { return read_ports(reader_of(model, folder)); });
  module.def("build_with_external_data", &build_with_external_data);
  module.def("tensor_at", [](std::uintptr_t address, const TensorInfo& port, Ints shape, bool on_gpu) {
    return Tensor{reinterpret_cast<void*>(address), port.dtype, std::move(shape), on_gpu ? Memory::cuda : Memory::host};
  });
}

}  // namespace isobit::python
