#include "engine/runner.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "schedule/memory.hpp"

namespace isobit::engine {

using schedule::Buffer;
using schedule::Kernel;

CompiledPlan::CompiledPlan(std::shared_ptr<const schedule::Plan> source, schedule::Backend& backend,
                           std::span<const std::int64_t> typical)
    : plan(std::move(source)), executable(backend.compile(*plan, typical)), constants(plan->buffers.size()) {
  for (int step = 0; step < std::ssize(plan->kernels); ++step) {
    for (const auto& body : plan->kernels[step].bodies)
      bodies[step].emplace_back(body, backend, std::span<const std::int64_t>());
  }
  if (!backend.can_run()) return;
  const auto room = [](const Buffer& buffer) {
    return round_up(static_cast<std::int64_t>(buffer.data.bytes()), schedule::kBufferAlignment);
  };
  const bool uploads = backend.memory() != Memory::host;
  std::int64_t bytes = 0;
  for (const Buffer& buffer : plan->buffers)
    bytes += uploads && buffer.kind == Buffer::Kind::constant ? room(buffer) : 0;
  constant_memory = backend.allocate_lasting(bytes);
  char* next = constant_memory.as<char>();
  for (std::size_t id = 0; id < constants.size(); ++id) {
    const Buffer& buffer = plan->buffers[id];
    if (buffer.kind != Buffer::Kind::constant) continue;
    constants[id] = uploads ? next : buffer.data.data;
    if (!uploads) continue;
    backend.copy(next, buffer.data.data, buffer.data.bytes(), nullptr);
    next += room(buffer);
  }
  backend.synchronize(nullptr);
}

Runner::Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::size_t workspace)
    : plan_(*compiled.plan),
      compiled_(compiled),
      backend_(backend),
      workspace_(workspace),
      launcher_(compiled.executable->create_launcher()),
      known_from_(plan_.symbols.size()),
      symbols_(plan_.symbols.size()),
      buffers_(compiled.constants) {
  const auto count = static_cast<int>(plan_.kernels.size());
  for (int first = 0, step = 0; step <= count; ++step) {
    if (step < count && !plan_.kernels[step].is_host_step()) continue;
    segments_.push_back({first, step});
    first = step + 1;
    if (step == count) break;
    for (const std::int64_t symbol : ir::symbols_defined_by(plan_.kernels[step].node))
      known_from_[symbol] = segments_.size();
  }
  for (const ir::Requirement& requirement : plan_.requirements) {
    std::size_t segment = 0;
    requirement.nonnegative.for_each_variable(
        [&](const Atom& symbol) { segment = std::max(segment, known_from_[symbol.id]); });
    segments_[segment].requirements.push_back(&requirement);
  }
  for (const auto& [step, bodies] : compiled.bodies) {
    for (const CompiledPlan& body : bodies) bodies_[step].emplace_back(body, backend, workspace);
  }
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
  if (segment.symbols == symbols_) return;
  segment.symbols.reset();
  const schedule::MemoryPlan memory = schedule::plan_memory(plan_, segment.first, segment.end, symbols_);
  if (segment.arena.data == nullptr || memory.bytes > segment.arena.shape[0]) {
    segment.arena = {};
    auto total = static_cast<std::size_t>(memory.bytes);
    for (const Segment& other : segments_) total += other.arena.data == nullptr ? 0 : other.arena.bytes();
    if (workspace_ != 0 && total > workspace_) {
      fail(
          "these shapes need {} bytes for inner tensors, and workspace is {}. Build with a larger workspace, or use a "
          "smaller batch.",
          total, workspace_);
    }
    segment.arena = backend_.allocate(DType::u8, {memory.bytes}, stream);
  }
  for (const schedule::MemoryPlan::Entry& entry : memory.entries)
    buffers_[entry.buffer] = segment.arena.as<char>() + entry.offset;
  segment.symbols = symbols_;
}

void Runner::release_memory() {
  for (Segment& segment : segments_) {
    segment.arena = {};
    segment.symbols.reset();
  }
  results_.clear();
  for (auto& [step, runners] : bodies_) std::ranges::for_each(runners, &Runner::release_memory);
}

void Runner::run(std::span<const Tensor> inputs, std::span<Tensor> outputs, Stream stream,
                 std::vector<double>* kernel_times) {
  for (std::size_t i = 0; i < inputs.size(); ++i) buffers_[plan_.inputs[i].buffer] = inputs[i].data;
  for (Segment& segment : segments_) {
    if (segment.first != 0) check(segment);
    lay_out(segment, stream);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const schedule::PortPlan& port = plan_.outputs[i];
      const int writer = plan_.buffers[port.buffer].first;
      if (writer < segment.first || writer >= segment.end) continue;
      if (outputs[i].data == nullptr)
        outputs[i] = backend_.allocate(port.dtype, evaluate(port.shape, symbols_), stream);
      buffers_[port.buffer] = outputs[i].data;
    }
    const schedule::Stretch stretch{segment.first, segment.end, buffers_, symbols_, stream};
    if (kernel_times != nullptr) {
      for (const double time : launcher_->profile(stretch)) kernel_times->push_back(time);
    } else if (segment.first < segment.end) {
      launcher_->launch(stretch);
    }
    if (segment.end == std::ssize(plan_.kernels)) break;
    const Kernel& kernel = plan_.kernels[segment.end];
    const auto take_step = [&] {
      kernel.kind == Kernel::Kind::measure ? measure(kernel, stream) : control(segment.end, stream);
    };
    if (kernel_times != nullptr) {
      kernel_times->push_back(backend_.time(stream, take_step));
    } else {
      take_step();
    }
  }
}

std::vector<Tensor> Runner::call(std::span<const Tensor> inputs, Stream stream) {
  std::vector<Tensor> outputs(plan_.outputs.size());
  set_shapes(inputs);
  run(inputs, outputs, stream);
  return outputs;
}

std::int64_t Runner::read_scalar(const void* memory, DType dtype, Stream stream) const {
  std::int64_t storage = 0;
  backend_.copy(&storage, memory, size_of(dtype), stream);
  backend_.synchronize(stream);
  return integer_at({.data = &storage, .dtype = dtype}, 0);
}

void Runner::measure(const Kernel& kernel, Stream stream) {
  const std::int64_t value = read_scalar(buffers_[kernel.buffers[0]], DType::i64, stream);
  const std::int64_t symbol = kernel.node.ints[0];
  const Ints allowed = evaluate(kernel.node.exprs, symbols_);
  if (value < allowed[0] || value > allowed[1]) {
    const std::string place =
        kernel.origins.empty() ? "the model" : format("node '{}'", plan_.origins[kernel.origins[0]].name);
    fail("{} computed {} for '{}', which must lie from {} to {}. Check the inputs' values.", place, value,
         plan_.symbols[symbol], allowed[0], allowed[1]);
  }
  symbols_[symbol] = value;
}

void Runner::control(int step, Stream stream) {
  const Kernel& kernel = plan_.kernels[step];
  std::vector<Tensor> arguments;
  for (std::size_t i = 0; i < kernel.argument_shapes.size(); ++i) {
    const int buffer = kernel.buffers[i];
    arguments.push_back({buffers_[buffer], plan_.buffers[buffer].dtype, evaluate(kernel.argument_shapes[i], symbols_),
                         backend_.memory()});
  }
  const auto condition_holds = [&] { return read_scalar(arguments[0].data, DType::boolean, stream) != 0; };
  std::vector<Runner>& bodies = bodies_.at(step);
  std::vector<Tensor>& results = results_[step];
  if (kernel.node.ints[0] == static_cast<std::int64_t>(ir::Control::branch)) {
    results = bodies[condition_holds() ? 0 : 1].call(std::span(arguments).subspan(1), stream);
  } else {
    while (condition_holds()) std::ranges::move(bodies[0].call(arguments, stream), arguments.begin());
    results.assign(arguments.begin(), arguments.begin() + std::ssize(kernel.bodies[0]->outputs));
    // A loop that never ran leaves views of its arguments, whose memory later kernels may reuse.
    for (Tensor& result : results) {
      if (result.owner) continue;
      const Tensor view = std::exchange(result, backend_.allocate(result.dtype, result.shape, stream));
      backend_.copy(result.data, view.data, view.bytes(), stream);
    }
  }
  auto size = kernel.node.exprs.begin();
  for (const Tensor& result : results) {
    for (const std::int64_t found : result.shape) {
      if (const Atom* symbol = (size++)->variable()) symbols_[symbol->id] = found;
    }
  }
  for (const int buffer : std::span(kernel.buffers).subspan(arguments.size()))
    buffers_[buffer] = results[plan_.buffers[buffer].port].data;
}

}  // namespace isobit::engine
