#include "exercise.hpp"

#include <algorithm>
#include <cmath>

#include "engine/runner.hpp"
#include "engine/state.hpp"

namespace isobit::fuzz {
namespace {

constexpr std::int64_t kOpenSize = 3;
constexpr ir::Id kMostNodes = 100;
constexpr double kMostElements = 1 << 14;
constexpr std::size_t kWorkspace = 64 << 20;

}  // namespace

bool is_small(const ir::Graph& graph) {
  const Ints symbols(graph.symbols.size(), kOpenSize);
  return graph.size() <= kMostNodes && std::ranges::all_of(graph.nodes, [&](const ir::Node& node) {
           double elements = 1;
           for (const std::int64_t size : evaluate(node.shape, symbols))
             elements *= std::max(std::abs(static_cast<double>(size)), 1.0);
           return node.op != ir::Op::control && node.op != ir::Op::measure && elements <= kMostElements;
         });
}

void run_once(const Engine& engine) {
  Context context = engine.create_context();
  std::vector<Tensor> inputs;
  for (const TensorInfo& input : engine.inputs()) {
    Ints shape = input.shape;
    std::ranges::replace(shape, -1, kOpenSize);
    const Tensor tensor = Tensor::allocate(input.dtype, shape);
    for (std::int64_t i = 0; i < tensor.elements(); ++i) set_integer(tensor, i, i % 7 - 2);
    context.bind(input.name, tensor);
    inputs.push_back(tensor);
  }
  // A small graph can need much memory, as a convolution with vast padding does. A sanitizer would take that for a
  // fault.
  const engine::CompiledPlan& compiled = engine.state().plans[0].compiled;
  if (compiled.plan->inputs.size() > inputs.size())
    set_integer(inputs.emplace_back(Tensor::allocate(DType::u64, {1})), 0, 0);
  engine::Runner(compiled, *engine.state().backend, kWorkspace).call(inputs, nullptr);
  context.enqueue();
}

}  // namespace isobit::fuzz
