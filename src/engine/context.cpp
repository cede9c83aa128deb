// Checks the caller's tensors, and moves those that kernels cannot use where they are.
#include <algorithm>

#include "base/text.hpp"
#include "engine/state.hpp"

namespace isobit {
namespace {

using Binding = std::optional<Tensor>;

std::size_t position_of(const std::vector<TensorInfo>& ports, std::string_view name) {
  return std::ranges::find(ports, name, &TensorInfo::name) - ports.begin();
}

std::string names_of(const std::vector<TensorInfo>& ports) {
  constexpr std::size_t kMostShown = 20;
  const std::span shown = std::span(ports).first(std::min(ports.size(), kMostShown));
  return join(shown, ", ", [](const TensorInfo& port) { return format("'{}'", port.name); }) +
         (shown.size() < ports.size() ? ", ..." : "");
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto x = reinterpret_cast<std::uintptr_t>(a.data);
  const auto y = reinterpret_cast<std::uintptr_t>(b.data);
  return a.bytes() != 0 && b.bytes() != 0 && x < y + b.bytes() && y < x + a.bytes();
}

}  // namespace

struct Context::State {
  explicit State(std::shared_ptr<const Engine::State> shared)
      : engine(std::move(shared)),
        backend(*engine->backend),
        runner(*engine->compiled, backend, engine->module.workspace),
        bound_inputs(engine->inputs.size()),
        bound_outputs(engine->outputs.size()),
        inputs(engine->inputs.size()),
        outputs(engine->outputs.size()) {}

  [[nodiscard]] std::size_t output_named(std::string_view name) const {
    const std::size_t position = position_of(engine->outputs, name);
    if (position == outputs.size())
      fail("'{}' is not an output. The engine's outputs are {}; build with outputs=[...] for more.", name,
           names_of(engine->outputs));
    return position;
  }

  [[nodiscard]] bool can_address(const Tensor& tensor, std::string_view name) const {
    try {
      return backend.can_address(tensor);
    } catch (const Error& error) {
      fail("'{}' cannot be used: {}.", name, error.what());
    }
  }

  void check_inputs() {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Binding& bound = bound_inputs[i];
      if (!bound) fail("input '{}' is missing. Pass all of: {}.", engine->inputs[i].name, names_of(engine->inputs));
      inputs[i] = *bound;
    }
    engine::check_profiles(engine->plan(), engine->module.profiles, inputs);
    runner.set_shapes(inputs);
  }

  void check_output(std::size_t position, const Tensor& bound) const {
    const std::string& name = engine->outputs[position].name;
    if (!runner.depends_on_data(position) && bound.shape != runner.output_shape(position)) {
      fail("output '{}' has the shape {}, and the tensor given for it has {}. Pass one of that shape.", name,
           to_string(runner.output_shape(position)), to_string(bound.shape));
    }
    const auto collides = [&](const Binding& other) {
      return other && &other != &bound_outputs[position] && overlap(bound, *other);
    };
    if (std::ranges::any_of(bound_inputs, collides) || std::ranges::any_of(bound_outputs, collides)) {
      fail("the tensor given for output '{}' overlaps another input or output. Give it memory of its own.", name);
    }
  }

  /// Fills `inputs` and `outputs` for the runner. Returns whether host memory is involved.
  bool prepare(Stream stream) {
    check_inputs();
    // Inner tensors belong to one stream at a time.
    if (last_stream && *last_stream != stream && backend.drain(stream)) runner.release_memory();
    last_stream = stream;
    bool on_host = false;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      outputs[i] = {};
      const Binding& bound = bound_outputs[i];
      if (!bound) continue;
      check_output(i, *bound);
      if (can_address(*bound, engine->outputs[i].name) && !runner.depends_on_data(i)) outputs[i] = *bound;
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      on_host = on_host || inputs[i].memory == Memory::host;
      if (can_address(inputs[i], engine->inputs[i].name)) continue;
      const Tensor staged = backend.allocate(inputs[i].dtype, inputs[i].shape, stream);
      backend.copy(staged.data, inputs[i].data, staged.bytes(), stream);
      inputs[i] = staged;
    }
    return on_host;
  }

  void run(Stream stream, std::vector<double>* kernel_times = nullptr) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (runner.depends_on_data(i)) outputs[i] = {};
    }
    runner.set_shapes(inputs);
    runner.run(inputs, outputs, stream, kernel_times);
  }

  /// Brings an output to where the caller wants it.
  void deliver(std::size_t position, Stream stream, Memory fresh) {
    Tensor& result = outputs[position];
    const Binding& bound = bound_outputs[position];
    if (bound ? bound->data == result.data : fresh == Memory::cuda || result.memory == Memory::host) return;
    Tensor target = bound ? *bound : Tensor::allocate(result.dtype, result.shape);
    if (target.bytes() < result.bytes()) {
      fail(
          "output '{}' has the shape {} for these inputs, and the tensor given for it has {}. Pass a larger one, or "
          "none.",
          engine->outputs[position].name, to_string(result.shape), to_string(target.shape));
    }
    target.shape = result.shape;
    backend.copy(target.data, result.data, result.bytes(), stream);
    result = std::move(target);
  }

  std::shared_ptr<const Engine::State> engine;
  const schedule::Backend& backend;
  engine::Runner runner;
  std::vector<Binding> bound_inputs, bound_outputs;
  std::vector<Tensor> inputs, outputs;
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

void Context::bind(std::string_view name, Tensor tensor) {
  const Engine::State& engine = *state_->engine;
  const std::size_t input = position_of(engine.inputs, name);
  const std::size_t output = position_of(engine.outputs, name);
  const bool is_input = input < engine.inputs.size();
  if (!is_input && output == engine.outputs.size()) {
    fail("'{}' is neither an input nor an output. The inputs are {}, and the outputs are {}.", name,
         names_of(engine.inputs), names_of(engine.outputs));
  }
  const schedule::PortPlan& port = is_input ? engine.plan().inputs[input] : engine.plan().outputs[output];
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
  (is_input ? state_->bound_inputs[input] : state_->bound_outputs[output]) = std::move(tensor);
}

void Context::unbind() {
  std::ranges::fill(state_->bound_inputs, std::nullopt);
  std::ranges::fill(state_->bound_outputs, std::nullopt);
  std::ranges::fill(state_->inputs, Tensor{});
}

std::vector<std::int64_t> Context::output_shape(std::string_view name) {
  state_->check_inputs();
  return state_->runner.output_shape(state_->output_named(name));
}

void Context::enqueue(Stream stream, Memory fresh) {
  State& state = *state_;
  state.has_outputs = false;
  bool on_host = state.prepare(stream);
  state.runner.run(state.inputs, state.outputs, stream);
  for (std::size_t i = 0; i < state.outputs.size(); ++i) {
    state.deliver(i, stream, fresh);
    on_host = on_host || state.outputs[i].memory == Memory::host;
  }
  if (on_host) state.backend.synchronize(stream);
  state.has_outputs = true;
}

Tensor Context::output(std::string_view name) const {
  const std::size_t position = state_->output_named(name);
  if (!state_->has_outputs) fail("output '{}' does not exist yet. Call enqueue first.", name);
  return state_->outputs[position];
}

std::vector<double> Context::time(int samples, int runs) {
  constexpr int kWarmUp = 2;
  if (samples < 1 || runs < 1) fail("cannot time {} samples of {} runs. Pass at least 1 for both.", samples, runs);
  State& state = *state_;
  state.has_outputs = false;
  state.prepare(nullptr);
  for (int run = 0; run < kWarmUp; ++run) state.run(nullptr);
  std::vector<double> times(samples);
  for (double& time : times) {
    time = state.backend.time(nullptr, [&] {
      for (int run = 0; run < runs; ++run) state.run(nullptr);
    }) / runs;
  }
  return times;
}

std::vector<double> Context::time_kernels() {
  std::vector<double> times;
  state_->has_outputs = false;
  state_->prepare(nullptr);
  state_->run(nullptr, &times);
  return times;
}

}  // namespace isobit
