#include "engine/runner.hpp"

#include <algorithm>
#include <utility>

#include "base/interrupt.hpp"
#include "base/text.hpp"

namespace isobit::engine {

using schedule::Kernel;

void Runner::evaluate_into(Ints& sizes, std::span<const Expr> shape, const Ints& symbols) {
  sizes.resize(shape.size());
  std::ranges::transform(shape, sizes.begin(), [&](const Expr& size) { return size.evaluate(symbols); });
}

Runner::Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::size_t workspace)
    : Runner(compiled, backend, std::make_shared<Workspace>(backend, workspace)) {}

Runner::Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::shared_ptr<Workspace> workspace,
               bool is_body)
    : plan_(*compiled.plan),
      compiled_(compiled),
      backend_(backend),
      workspace_(std::move(workspace)),
      launcher_(compiled.executable->create_launcher()),
      requirements_(compiled.segments.size()),
      known_from_(plan_.symbols.size()),
      symbols_(plan_.symbols.size()) {
  for (const std::shared_ptr<void>& constant : compiled.constants) buffers_.push_back(constant.get());
  for (int step = 0; step < std::ssize(plan_.kernels); ++step) {
    if (plan_.kernels[step].is_host_step()) add_step(step);
  }
  for (const Segment& segment : compiled.segments) {
    Block& block = segment.first == 0 && !is_body ? workspace_->main_block() : workspace_->add_block();
    arenas_.emplace_back(plan_, segment, *workspace_, block);
    if (segment.end == std::ssize(plan_.kernels)) break;
    for (const std::int64_t symbol : symbols_defined_by(plan_.kernels[segment.end]))
      known_from_[symbol] = arenas_.size();
  }
  for (const ir::Requirement& requirement : plan_.requirements) {
    std::size_t segment = 0;
    requirement.nonnegative.for_each_variable(
        [&](const Atom& symbol) { segment = std::max(segment, known_from_[symbol.id]); });
    requirements_[segment].push_back(&requirement);
  }
}

void Runner::add_step(int position) {
  const Kernel& kernel = plan_.kernels[position];
  Step& step = steps_[position];
  for (const int buffer : std::span(kernel.buffers).first(argument_shapes(kernel).size()))
    step.arguments.push_back({.dtype = plan_.buffers[buffer].dtype, .memory = backend_.memory()});
  if (kernel.is<schedule::PluginStep>()) {
    step.plugin = &compiled_.plugin_kernels.at(position);
    for (const DType dtype : kernel.as<schedule::PluginStep>().call->types)
      step.results.push_back({.dtype = dtype, .memory = backend_.memory()});
  }
  if (!kernel.is<schedule::Control>()) return;
  for (const CompiledPlan& body : compiled_.bodies.at(position))
    step.bodies.emplace_back(body, backend_, workspace_, true);
  const auto& control = kernel.as<schedule::Control>();
  for (const schedule::PortPlan& port : control.bodies[0]->outputs)
    step.results.push_back({.dtype = port.dtype, .memory = backend_.memory()});
  if (control.count) return;
  while (step.piles.size() < control.stacked) step.piles.emplace_back(*workspace_, backend_);
  for (std::vector<Block*>& blocks : step.blocks) {
    while (blocks.size() < step.results.size()) blocks.push_back(&workspace_->add_block());
  }
}

void Runner::set_shapes(std::span<const Tensor> inputs) {
  std::ranges::fill(symbols_, -1);
  if (plan_.turn >= 0) symbols_[plan_.turn] = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const schedule::PortPlan& port = plan_.inputs[i];
    for (std::size_t axis = 0; axis < port.shape.size(); ++axis) {
      const std::int64_t size = inputs[i].shape[axis];
      const Atom* symbol = port.shape[axis].variable();
      const Bounds allowed = port.shape[axis].bounds();
      if (size < allowed.low || size > allowed.high) {
        fail(
            "input '{}' has the shape {}, and the engine takes {}. Pass that shape, or build for this one from a file "
            "with dynamic axes.",
            port.name, to_string(inputs[i].shape), to_string(port.shape, plan_.symbols));
      }
      if (symbol == nullptr) continue;
      if (symbols_[symbol->id] >= 0 && symbols_[symbol->id] != size) {
        fail(
            "input '{}' has the shape {}, but its dimension '{}' is {} in another place. Give a shared dimension one "
            "size, or build with shapes that give each its own.",
            port.name, to_string(inputs[i].shape), plan_.symbols[symbol->id], symbols_[symbol->id]);
      }
      symbols_[symbol->id] = size;
    }
  }
  check(0);
}

void Runner::check(std::size_t segment) const {
  for (const ir::Requirement* requirement : requirements_[segment]) {
    if (requirement->nonnegative.evaluate(symbols_) >= 0) continue;
    std::map<int, std::string> sizes;
    requirement->nonnegative.for_each_variable([&](const Atom& symbol) {
      sizes[symbol.id] = format("{} = {}", plan_.symbols[symbol.id], symbols_[symbol.id]);
    });
    fail("the model cannot run with {}: {}. Pass inputs that it can take.",
         join(sizes, ", ", [](const auto& size) { return size.second; }), requirement->message);
  }
}

bool Runner::depends_on_data(std::size_t output) const {
  bool depends = false;
  for (const Expr& size : plan_.outputs[output].shape)
    size.for_each_variable([&](const Atom& symbol) { depends = depends || known_from_[symbol.id] != 0; });
  return depends;
}

Ints Runner::output_shape(std::size_t output) const {
  if (!depends_on_data(output)) return evaluate(plan_.outputs[output].shape, symbols_);
  Ints sizes;
  for (const Expr& size : plan_.outputs[output].shape) {
    sizes.push_back(size.substitute([&](const Atom& symbol) -> std::optional<Expr> {
                          if (known_from_[symbol.id] == 0) return symbols_[symbol.id];
                          return std::nullopt;
                        })
                        .bounds()
                        .high);
  }
  return sizes;
}

bool Runner::has_shape(std::size_t output, std::span<const std::int64_t> shape) const {
  return std::ranges::equal(plan_.outputs[output].shape, shape, {},
                            [&](const Expr& size) { return size.evaluate(symbols_); });
}

void Runner::place_outputs(const Segment& segment, const Run& run) {
  for (std::size_t i = 0; i < run.outputs.size(); ++i) {
    const schedule::PortPlan& port = plan_.outputs[i];
    const int writer = plan_.buffers[port.buffer].first;
    if (writer < segment.first || writer >= segment.end) continue;
    Tensor& output = run.outputs[i];
    if (!run.blocks.empty()) {
      evaluate_into(output.shape, port.shape, symbols_);
      place_in(*run.blocks[i], output, run.stream);
    } else if (output.data == nullptr) {
      output = backend_.allocate(port.dtype, evaluate(port.shape, symbols_), run.stream);
    }
    buffers_[port.buffer] = output.data;
  }
}

void Runner::place_in(Block& block, Tensor& tensor, Stream stream) const {
  workspace_->reserve(block, static_cast<std::int64_t>(tensor.bytes()), stream);
  tensor.data = block.data();
  tensor.owner = block.owner();
}

void Runner::run(std::span<const Tensor> inputs, std::span<Tensor> outputs, Stream stream,
                 std::vector<double>* kernel_times) {
  // What earlier shapes left behind must not decide whether these fit.
  for (bool may_repeat = workspace_->may_hold_spare();; may_repeat = false) {
    try {
      return execute({inputs, outputs, {}, stream, kernel_times});
    } catch (const Workspace::Exceeded& exceeded) {
      if (!may_repeat) {
        fail(
            "these inputs need at least {} bytes for inner tensors, and workspace is {}. Build with a larger "
            "workspace, or use a smaller batch.",
            exceeded.needed, workspace_->limit());
      }
      workspace_->release();
      if (kernel_times != nullptr) kernel_times->clear();
    }
  }
}

std::vector<Tensor> Runner::call(std::span<const Tensor> inputs, Stream stream) {
  std::vector<Tensor> outputs(plan_.outputs.size());
  set_shapes(inputs);
  run(inputs, outputs, stream);
  return outputs;
}

void Runner::place_tensors(std::size_t segment, const Run& run) {
  for (std::size_t i = 0; i < run.inputs.size(); ++i) buffers_[plan_.inputs[i].buffer] = run.inputs[i].data;
  arenas_[segment].place(symbols_, buffers_, run.stream);
  place_outputs(compiled_.segments[segment], run);
  arenas_[segment].place_borrowers(buffers_);
}

void Runner::execute(const Run& run) {
  poll_interrupt();
  for (std::size_t position = 0; position < arenas_.size(); ++position) {
    const Segment& segment = compiled_.segments[position];
    if (position != 0) check(position);
    place_tensors(position, run);
    if (position == 0 && !run.continues) launch(0, plan_.invariant_kernels, run);
    int first = std::max(segment.first, plan_.invariant_kernels);
    for (auto next = steps_.lower_bound(first); next != steps_.end() && next->first <= segment.end; ++next) {
      launch(first, next->first, run);
      const auto take = [&] { take_step(plan_.kernels[next->first], next->second, run); };
      run.kernel_times != nullptr ? run.kernel_times->push_back(backend_.time(run.stream, take)) : take();
      first = next->first + 1;
    }
    launch(first, segment.end, run);
  }
}

void Runner::launch(int first, int end, const Run& run) {
  if (first >= end) return;
  const schedule::Stretch stretch{first, end, buffers_, symbols_, run.stream};
  if (run.kernel_times == nullptr) return launcher_->launch(stretch);
  for (const double time : launcher_->profile(stretch)) run.kernel_times->push_back(time);
}

}  // namespace isobit::engine
