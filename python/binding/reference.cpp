#include "reference.hpp"

#include "dlpack.hpp"
#include "gil.hpp"
#include "ir/variants.hpp"
#include "onnx/reader.hpp"
#include "reference/interpreter.hpp"

namespace isobit::python {

namespace nb = nanobind;

nb::dict run_reference(const nb::bytes& model, const nb::dict& inputs) {
  const ir::Model read = onnx::read({model.c_str(), model.size()}, {});
  std::vector<Tensor> tensors;
  std::map<std::string, Tensor> by_name;
  for (const ir::Port& port : read.graph.inputs) {
    const nb::object given = inputs[port.name.c_str()];
    tensors.push_back(nb::isinstance<Tensor>(given) ? nb::cast<Tensor>(given) : import_tensor(given, false));
    if (tensors.back().memory != Memory::host) throw Error("input '" + port.name + "' is on a GPU; pass a host array");
    by_name[port.name] = tensors.back();
  }
  const ir::Graph& graph = ir::variant_for(read, by_name);
  std::vector<Tensor> results;
  {
    const ReleasedGil released;
    results = reference::run(graph, tensors);
  }
  nb::dict outputs;
  for (std::size_t i = 0; i < results.size(); ++i) {
    outputs[graph.outputs[i].name.c_str()] = to_numpy(nb::cast(std::move(results[i])));
  }
  return outputs;
}

}  // namespace isobit::python
