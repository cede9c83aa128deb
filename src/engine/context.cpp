// Checks the caller's tensors, and moves those that kernels cannot use where they are.
#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"
#include "engine/state.hpp"

namespace isobit {
namespace {

/// An input or an output. Its vectors keep their capacity from run to run, so that a steady run allocates nothing.
struct Port {
  const TensorInfo* info;
  bool is_input;
  bool depends_on_data = false;
  bool is_bound = false;
  Tensor bound{};
  /// Memory of the back end that stands in for a tensor which kernels cannot reach.
  Tensor staging{};
  /// Of an output: what the latest run gave.
  Tensor result{};
};

/// The bytes that a bound tensor covers.
struct Extent {
  std::uintptr_t start, end;
  const Port* port;
};

void release(Tensor& tensor) {
  tensor.data = nullptr;
  tensor.owner = nullptr;
}

std::string names_of(const std::vector<TensorInfo>& ports) {
  constexpr std::size_t kMostShown = 20;
  const std::span shown = std::span(ports).first(std::min(ports.size(), kMostShown));
  return join(shown, ", ", [](const TensorInfo& port) { return format("'{}'", port.name); }) +
         (shown.size() < ports.size() ? ", ..." : "");
}

}  // namespace

struct Context::State {
  explicit State(std::shared_ptr<const Engine::State> shared)
      : engine(std::move(shared)),
        backend(*engine->backend),
        runner(*engine->compiled, backend, engine->module.workspace),
        inputs(engine->inputs.size()),
        outputs(engine->outputs.size()) {
    for (const TensorInfo& input : engine->inputs) ports.push_back({&input, true});
    for (std::size_t i = 0; i < outputs.size(); ++i)
      ports.push_back({&engine->outputs[i], false, runner.depends_on_data(i)});
    // An output that has an input's name cannot be bound.
    for (std::size_t i = 0; i < ports.size(); ++i) positions.emplace(ports[i].info->name, i);
    for (std::size_t i = 0; i < outputs.size(); ++i) output_positions.emplace(engine->outputs[i].name, i);
  }

  Port& output_port(std::size_t position) { return ports[inputs.size() + position]; }

  [[nodiscard]] std::size_t output_named(std::string_view name) const {
    const auto found = output_positions.find(name);
    if (found == output_positions.end())
      fail("'{}' is not an output. The engine's outputs are {}; build with outputs=[...] for more.", name,
           names_of(engine->outputs));
    return found->second;
  }

  [[nodiscard]] bool can_address(const Port& port) const {
    try {
      return backend.can_address(port.bound);
    } catch (const Error& error) {
      fail("'{}' cannot be used: {}.", port.info->name, error.what());
    }
  }

  void check_inputs() {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!ports[i].is_bound)
        fail("input '{}' is missing. Pass all of: {}.", ports[i].info->name, names_of(engine->inputs));
      inputs[i] = ports[i].bound;
    }
    engine::check_profiles(engine->plan(), engine->module.profiles, inputs);
    runner.set_shapes(inputs);
  }

  void check_outputs() {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Port& port = output_port(i);
      if (!port.is_bound || port.depends_on_data || runner.has_shape(i, port.bound.shape)) continue;
      fail("output '{}' has the shape {}, and the tensor given for it has {}. Pass one of that shape.", port.info->name,
           to_string(runner.output_shape(i)), to_string(port.bound.shape));
    }
    extents.clear();
    for (const Port& port : ports) {
      const auto start = reinterpret_cast<std::uintptr_t>(port.bound.data);
      if (const std::size_t bytes = port.is_bound ? port.bound.bytes() : 0)
        extents.push_back({start, start + bytes, &port});
    }
    std::ranges::sort(extents, {}, &Extent::start);
    // Of those before, the one that reaches furthest. Outputs that came before overlap nothing, so none hides behind
    // it.
    const Extent* furthest = nullptr;
    for (const Extent& extent : extents) {
      if (furthest != nullptr && extent.start < furthest->end && !(extent.port->is_input && furthest->port->is_input)) {
        fail("the tensor given for output '{}' overlaps another input or output. Give it memory of its own.",
             (extent.port->is_input ? furthest : &extent)->port->info->name);
      }
      if (furthest == nullptr || extent.end > furthest->end) furthest = &extent;
    }
  }

  /// Points `tensor`, which is like the port's bound one, at the port's staging memory.
  void stage(Port& port, Tensor& tensor, Stream stream) const {
    const auto bytes = static_cast<std::int64_t>(tensor.bytes());
    if (port.staging.data == nullptr || port.staging.shape[0] < bytes) {
      release(port.staging);
      port.staging = backend.allocate(DType::u8, {bytes}, stream);
    }
    tensor.data = port.staging.data;
    tensor.memory = port.staging.memory;
  }

  /// Inner tensors belong to one stream at a time.
  void move_to(Stream stream) {
    if (last_stream && *last_stream != stream && backend.drain(stream)) {
      runner.release_memory();
      for (Port& port : ports) release(port.staging);
    }
    last_stream = stream;
  }

  /// Fills `inputs` and `outputs` for the runner. Returns whether an input is in host memory.
  bool prepare(Stream stream) {
    has_outputs = false;
    check_inputs();
    check_outputs();
    move_to(stream);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      Port& port = output_port(i);
      release(port.result);
      release(outputs[i]);
      if (!port.is_bound) continue;
      const bool is_reachable = can_address(port);
      if (port.depends_on_data) continue;
      outputs[i] = port.bound;
      if (!is_reachable) stage(port, outputs[i], stream);
    }
    bool on_host = false;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      on_host = on_host || inputs[i].memory == Memory::host;
      if (can_address(ports[i])) continue;
      stage(ports[i], inputs[i], stream);
      backend.copy(inputs[i].data, ports[i].bound.data, inputs[i].bytes(), stream);
    }
    return on_host;
  }

  /// After prepare(), any number of times.
  void run_again(Stream stream, std::vector<double>* kernel_times = nullptr) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (output_port(i).depends_on_data) release(outputs[i]);
    }
    runner.set_shapes(inputs);
    runner.run(inputs, outputs, stream, kernel_times);
  }

  /// Brings an output to where the caller wants it.
  void deliver(std::size_t position, Stream stream, Memory fresh) {
    Port& port = output_port(position);
    Tensor& computed = outputs[position];
    if (!port.is_bound && (fresh == Memory::cuda || computed.memory == Memory::host)) {
      std::swap(port.result, computed);
      return;
    }
    if (port.is_bound) {
      port.result = port.bound;
    } else {
      port.result = Tensor::allocate(computed.dtype, computed.shape);
    }
    if (port.result.data == computed.data) return;
    if (port.result.bytes() < computed.bytes()) {
      fail(
          "output '{}' has the shape {} for these inputs, and the tensor given for it has {}. Pass a larger one, or "
          "none.",
          port.info->name, to_string(computed.shape), to_string(port.result.shape));
    }
    port.result.shape = computed.shape;
    backend.copy(port.result.data, computed.data, computed.bytes(), stream);
  }

  std::shared_ptr<const Engine::State> engine;
  const schedule::Backend& backend;
  engine::Runner runner;
  /// The inputs, then the outputs.
  std::vector<Port> ports;
  std::unordered_map<std::string_view, std::size_t> positions, output_positions;
  /// As the runner sees them.
  std::vector<Tensor> inputs, outputs;
  std::vector<Extent> extents;
  std::optional<Stream> last_stream;
  bool has_outputs = false;
};

Context Engine::create_context() const {
  if (!state_->backend->can_run()) {
    fail(
        R"(the engine was built for {}, and this machine has no such GPU. Save it and load it on one, or load it with target="cpu".)",
        state_->target);
  }
  return Context(std::make_unique<Context::State>(state_));
}

Context::Context(std::unique_ptr<State> state) : state_(std::move(state)) {}
Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

void Context::bind(std::string_view name, const Tensor& tensor) {
  const Engine::State& engine = *state_->engine;
  const auto found = state_->positions.find(name);
  if (found == state_->positions.end()) {
    fail("'{}' is neither an input nor an output. The inputs are {}, and the outputs are {}.", name,
         names_of(engine.inputs), names_of(engine.outputs));
  }
  const std::size_t position = found->second;
  const bool is_input = position < engine.inputs.size();
  const schedule::PortPlan& port =
      is_input ? engine.plan().inputs[position] : engine.plan().outputs[position - engine.inputs.size()];
  const std::string_view role = is_input ? "input" : "output";
  if (tensor.dtype != port.dtype) {
    fail("{} '{}' has the type {}, and the engine takes {}. Convert it to {}.", role, name, name_of(tensor.dtype),
         name_of(port.dtype), name_of(port.dtype));
  }
  if (tensor.shape.size() != port.shape.size()) {
    fail("{} '{}' has the shape {}, and the engine takes {}. Pass a tensor with {} axes.", role, name,
         to_string(tensor.shape), to_string(port.shape, engine.plan().symbols), port.shape.size());
  }
  if (tensor.bytes() != 0 && tensor.data == nullptr)
    fail("{} '{}' has no data. Bind memory of {} bytes.", role, name, tensor.bytes());
  state_->ports[position].bound = tensor;
  state_->ports[position].is_bound = true;
}

void Context::unbind() {
  for (Port& port : state_->ports) {
    port.is_bound = false;
    release(port.bound);
  }
  std::ranges::for_each(state_->inputs, release);
}

std::vector<std::int64_t> Context::output_shape(std::string_view name) {
  state_->check_inputs();
  return state_->runner.output_shape(state_->output_named(name));
}

void Context::enqueue(Stream stream, Memory fresh) {
  State& state = *state_;
  bool on_host = state.prepare(stream);
  state.runner.run(state.inputs, state.outputs, stream);
  for (std::size_t i = 0; i < state.outputs.size(); ++i) {
    state.deliver(i, stream, fresh);
    on_host = on_host || state.output_port(i).result.memory == Memory::host;
  }
  if (on_host) state.backend.synchronize(stream);
  state.has_outputs = true;
}

void Context::synchronize() const {
  if (state_->last_stream) state_->backend.synchronize(*state_->last_stream);
}

Tensor Context::output(std::string_view name) const {
  const std::size_t position = state_->output_named(name);
  if (!state_->has_outputs) fail("output '{}' does not exist yet. Call enqueue first.", name);
  return state_->output_port(position).result;
}

std::vector<double> Context::time(int samples, int runs) {
  constexpr int kWarmUp = 2;
  if (samples < 1 || runs < 1) fail("cannot time {} samples of {} runs. Pass at least 1 for both.", samples, runs);
  State& state = *state_;
  state.prepare(nullptr);
  for (int run = 0; run < kWarmUp; ++run) state.run_again(nullptr);
  std::vector<double> times(samples);
  for (double& time : times) {
    time = state.backend.time(nullptr, [&] {
      for (int run = 0; run < runs; ++run) state.run_again(nullptr);
    }) / runs;
  }
  return times;
}

std::vector<double> Context::time_kernels() {
  std::vector<double> times;
  state_->prepare(nullptr);
  state_->run_again(nullptr, &times);
  return times;
}

}  // namespace isobit
