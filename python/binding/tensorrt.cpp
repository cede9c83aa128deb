#include "tensorrt.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cuda/device.hpp"
#include "engine/front_ends.hpp"
#include "gil.hpp"
#include "isobit/isobit.hpp"

namespace isobit::python {
namespace {

namespace nb = nanobind;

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

}  // namespace

void bind_tensorrt(nb::module_& module) {
  module.def("current_gpu", [] { return gpu_architecture() ? cuda::current_ordinal().value_or(0) : 0; });
  module.def("read_ports",
             [](const nb::bytes& model) { return read_ports(engine::reader_of_bytes({model.c_str(), model.size()})); });
  module.def("read_ports",
             [](const std::filesystem::path& model) { return read_ports(engine::reader_of_file(model)); });
  module.def("tensor_at", [](std::uintptr_t address, const TensorInfo& port, Ints shape, bool on_gpu) {
    return Tensor{reinterpret_cast<void*>(address), port.dtype, std::move(shape), on_gpu ? Memory::cuda : Memory::host};
  });
}

}  // namespace isobit::python
