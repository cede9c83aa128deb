#include "engine/runner.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace isobit::engine {

using schedule::Kernel;

namespace {

std::shared_ptr<Workspace> workspace_for(const schedule::Plan& plan, std::size_t limit) {
  return std::make_shared<Workspace>(std::min<std::size_t>(limit, std::numeric_limits<std::int64_t>::max()),
                                     std::ranges::none_of(plan.kernels, finds_sizes));
}

}  // namespace

void Runner::evaluate_into(Ints& sizes, std::span<const Expr> shape, const Ints& symbols) {
  sizes.resize(shape.size());
  std::ranges::transform(shape, sizes.begin(), [&](const Expr& size) { return size.evaluate(symbols); });
}

Runner::Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::size_t workspace)
    : Runner(compiled, backend, workspace_for(*compiled.plan, workspace)) {}

Runner::Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::shared_ptr<Workspace> workspace)
    : plan_(*compiled.plan),
      compiled_(compiled),
      backend_(backend),
      workspace_(std::move(workspace)),
      launcher_(compiled.executable->create_launcher()),
      known_from_(plan_.symbols.size()),
      symbols_(plan_.symbols.size()),
      buffers_(compiled.constants) {
  const auto count = static_cast<int>(plan_.kernels.size());
  for (int first = 0, step = 0; step <= count; ++step) {
    if (step < count && plan_.kernels[step].is_host_step()) add_step(step);
    if (step < count && !finds_sizes(plan_.kernels[step])) continue;
    segments_.push_back({first, step, MemoryPlans(plan_, first, step)});
    first = step + 1;
    if (step == count) break;
    for (const std::int64_t symbol : symbols_defined_by(plan_.kernels[step])) known_from_[symbol] = segments_.size();
  }
  for (const ir::Requirement& requirement : plan_.requirements) {
    std::size_t segment = 0;
    requirement.nonnegative.for_each_variable(
        [&](const Atom& symbol) { segment = std::max(segment, known_from_[symbol.id]); });
    segments_[segment].requirements.push_back(&requirement);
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
  for (const CompiledPlan& body : compiled_.bodies.at(position)) step.bodies.emplace_back(body, backend_, workspace_);
  for (const schedule::PortPlan& port : kernel.as<schedule::Control>().bodies[0]->outputs)
    step.results.push_back({.dtype = port.dtype, .memory = backend_.memory()});
  for (std::vector<Block>& blocks : step.blocks) blocks.resize(step.results.size());
}

void Runner::set_shapes(std::span<const Tensor> inputs) {
  std::ranges::fill(symbols_, -1);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const schedule::PortPlan& port = plan_.inputs[i];
    for (std::size_t axis = 0; axis < port.shape.size(); ++axis) {
      const std::int64_t size = inputs[i].shape[axis];
      const Atom* symbol = port.shape[axis].variable();
      const Bounds allowed = port.shape[axis].bounds();
      if (size < allowed.low || size > allowed.high) {
        fail(
            "input '{}' has the shape {}, and the engine takes {}. Pass that shape, or build for this one from a model "
            "with dynamic axes.",
            port.name, to_string(inputs[i].shape), to_string(port.shape, plan_.symbols));
      }
      if (symbol == nullptr) continue;
      if (symbols_[symbol->id] >= 0 && symbols_[symbol->id] != size) {
        fail(
            "input '{}' has the shape {}, but its dimension '{}' is {} in another place. Give a shared dimension one "
            "size.",
            port.name, to_string(inputs[i].shape), plan_.symbols[symbol->id], symbols_[symbol->id]);
      }
      symbols_[symbol->id] = size;
    }
  }
  check(segments_[0]);
}

void Runner::check(const Segment& segment) const {
  for (const ir::Requirement* requirement : segment.requirements) {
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

bool Runner::has_shape(std::size_t output, const Ints& shape) const {
  return std::ranges::equal(plan_.outputs[output].shape, shape, {},
                            [&](const Expr& size) { return size.evaluate(symbols_); });
}

void Runner::lay_out(Segment& segment, Stream stream) {
  if (segment.is_laid_out && segment.symbols == symbols_) return;
  segment.is_laid_out = false;
  const schedule::MemoryPlan& memory = segment.plans.at(symbols_);
  workspace_->reserve(segment.arena, memory.bytes, backend_, stream, segment.first == 0 ? compiled_.expected_arena : 0);
  for (const schedule::MemoryPlan::Entry& entry : memory.entries) {
    if (entry.offset >= 0) buffers_[entry.buffer] = segment.arena.data() + entry.offset;
  }
  segment.symbols = symbols_;
  segment.is_laid_out = true;
}

void Runner::release_memory() {
  for (Segment& segment : segments_) {
    workspace_->release(segment.arena);
    segment.is_laid_out = false;
  }
  for (auto& [position, step] : steps_) {
    for (std::vector<Block>& blocks : step.blocks) {
      for (Block& block : blocks) workspace_->release(block);
    }
    for (Tensor& tensor : step.arguments) tensor.owner.reset();
    for (Tensor& tensor : step.results) tensor.owner.reset();
    std::ranges::for_each(step.bodies, &Runner::release_memory);
  }
}

void Runner::place_outputs(const Segment& segment, const Run& run) {
  for (std::size_t i = 0; i < run.outputs.size(); ++i) {
    const schedule::PortPlan& port = plan_.outputs[i];
    const int writer = plan_.buffers[port.buffer].first;
    if (writer < segment.first || writer >= segment.end) continue;
    Tensor& output = run.outputs[i];
    if (!run.blocks.empty()) {
      evaluate_into(output.shape, port.shape, symbols_);
      place_in(run.blocks[i], output, run.stream);
    } else if (output.data == nullptr) {
      output = backend_.allocate(port.dtype, evaluate(port.shape, symbols_), run.stream);
    }
    buffers_[port.buffer] = output.data;
  }
}

void Runner::place_borrowers(const schedule::MemoryPlan& memory) {
  if (memory.lender < 0) return;
  char* output = static_cast<char*>(buffers_[memory.lender]);
  char* aligned = output + -reinterpret_cast<std::uintptr_t>(output) % schedule::kBufferAlignment;
  for (const schedule::MemoryPlan::Entry& entry : memory.entries) {
    if (entry.offset < 0) buffers_[entry.buffer] = aligned + (memory.lent + entry.offset);
  }
}

void Runner::place_in(Block& block, Tensor& tensor, Stream stream) const {
  workspace_->reserve(block, static_cast<std::int64_t>(tensor.bytes()), backend_, stream);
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
      release_memory();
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

void Runner::execute(const Run& run) {
  for (std::size_t i = 0; i < run.inputs.size(); ++i) buffers_[plan_.inputs[i].buffer] = run.inputs[i].data;
  for (Segment& segment : segments_) {
    if (segment.first != 0) check(segment);
    lay_out(segment, run.stream);
    place_outputs(segment, run);
    place_borrowers(segment.plans.at(symbols_));
    int first = segment.first;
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
