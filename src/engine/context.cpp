// Checks the caller's tensors, and moves those that kernels cannot use where they are.
#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"
#include "engine/seeds.hpp"
#include "engine/state.hpp"
#include "engine/state_tensor.hpp"
#include "ir/variants.hpp"

namespace isobit {
namespace {

/// An input or an output. Its vectors keep their capacity from run to run, so that a steady run allocates nothing.
struct Port {
  const TensorInfo* info;
  bool is_input;
  bool depends_on_data = false;
  /// An earlier output has its name, and stands for it.
  bool is_repeated = false;
  bool is_bound = false;
  Tensor bound{};
  /// Memory of the back end that stands in for a tensor which kernels cannot reach.
  engine::Block staging{};
  /// What `staging` takes at once: the most that the profiles allow, unless that is vast.
  std::int64_t expected_bytes = 0;
  /// Of an output: the input that has its name, if there is one.
  const Port* namesake = nullptr;
  /// Of an output: what the latest run gave.
  Tensor result{};
  /// Of both ports of a state: where the context keeps it, unless the input is bound.
  engine::StateTensor* state = nullptr;

  [[nodiscard]] bool is_written() const { return !is_input || state != nullptr; }

  /// Whether an output that is an input was given that input's own memory.
  [[nodiscard]] bool is_in_place() const { return namesake != nullptr && namesake->bound.data == bound.data; }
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

std::int64_t expected_bytes(const schedule::PortPlan& port) {
  constexpr std::int64_t kMostBytes = 256 << 20;
  std::int64_t bytes = static_cast<std::int64_t>(size_of(port.dtype));
  for (const Expr& size : port.shape) {
    const std::int64_t most = std::max<std::int64_t>(size.bounds().high, 0);
    if (most > kMostBytes || bytes * most > kMostBytes) return 0;
    bytes *= most;
  }
  return bytes;
}

/// Marks a context as running. A signal handler or a plugin could otherwise use it from within its own run.
class Running {
 public:
  explicit Running(bool& is_running) : is_running_(is_running) {
    if (is_running) {
      fail(
          "the engine was called from within its own run, by a signal handler or a plugin. Call it after the run, or "
          "from another thread.");
    }
    is_running = true;
  }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { is_running_ = false; }

 private:
  bool& is_running_;
};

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
        workspace(std::make_shared<engine::Workspace>(backend, engine->module.workspace, engine->reserved_bytes())),
        tensors(engine->inputs.size() + 1),
        inputs(std::span(tensors).first(engine->inputs.size())),
        outputs(engine->outputs.size()) {
    const schedule::Plan& interface = engine->interface;
    runners.reserve(engine->plans.size());
    for (const engine::ProfilePlan& plan : engine->plans) runners.emplace_back(plan.compiled, backend, workspace);
    ports.reserve(inputs.size() + outputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      ports.push_back(
          {.info = &engine->inputs[i], .is_input = true, .expected_bytes = expected_bytes(interface.inputs[i])});
      input_positions.emplace(engine->inputs[i].name, i);
    }
    std::vector<Ints> measured = engine::axes_from_data(interface);
    for (const engine::ProfilePlan& plan : engine->plans) {
      sizes.resize(std::max(sizes.size(), plan.compiled.plan->symbols.size()));
      const std::vector<Ints> own = engine::axes_from_data(*plan.compiled.plan);
      for (std::size_t i = 0; i < own.size(); ++i) measured[i].insert(measured[i].end(), own[i].begin(), own[i].end());
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const auto namesake = input_positions.find(engine->outputs[i].name);
      ports.push_back({.info = &engine->outputs[i],
                       .is_input = false,
                       .depends_on_data = !measured[i].empty(),
                       .expected_bytes = expected_bytes(interface.outputs[i]),
                       .namesake = namesake == input_positions.end() ? nullptr : &ports[namesake->second]});
      ports.back().is_repeated = !output_positions.emplace(engine->outputs[i].name, i).second;
    }
    states.reserve(engine->state_pairs.size());
    for (const auto [input, output] : engine->state_pairs)
      ports[input].state = output_port(output).state = &states.emplace_back(backend);
  }

  engine::Runner& runner() { return runners[chosen]; }
  /// The inputs, and the seeds if the chosen plan takes them.
  std::span<Tensor> arguments() { return std::span(tensors).first(engine->plans[chosen].compiled.plan->inputs.size()); }
  bool takes_seeds() { return arguments().size() > inputs.size(); }
  Port& output_port(std::size_t position) { return ports[inputs.size() + position]; }

  [[nodiscard]] std::size_t output_named(std::string_view name) const {
    const auto found = output_positions.find(name);
    if (found == output_positions.end())
      fail("'{}' is not an output. The engine's outputs are {}; build with outputs=[...] for more.", name,
           names_of(engine->free_outputs));
    if (ports[inputs.size() + found->second].state != nullptr)
      fail("'{}' is the new value of a state. Read or bind the state, by the name of its input.", name);
    return found->second;
  }

  [[nodiscard]] std::size_t state_named(std::string_view name) const {
    const auto found = input_positions.find(name);
    if (found == input_positions.end() || ports[found->second].state == nullptr)
      fail("'{}' is not a state. The engine's states are [{}]; build with state={{input: output}} for more.", name,
           names_of(engine->states));
    return found->second;
  }

  [[nodiscard]] bool can_address(const Port& port) const {
    try {
      return backend.can_address(port.bound);
    } catch (const Error& error) {
      fail("'{}' cannot be used: {}.", port.info->name, error.what());
    }
  }

  void check_tensor(const Port& port, const schedule::PortPlan& declared, const Tensor& tensor) const {
    const std::string_view role = port.is_input ? "input" : "output";
    if (tensor.dtype != declared.dtype) {
      fail("{} '{}' has the type {}, and the engine takes {}. Convert it to {}.", role, declared.name,
           name_of(tensor.dtype), name_of(declared.dtype), name_of(declared.dtype));
    }
    // The run checks an output's rank, if that depends on the variant.
    if (tensor.shape.size() != declared.shape.size() && (port.is_input || engine->module.variants.empty())) {
      fail("{} '{}' has the shape {}, and the engine takes {}. Pass a tensor with {} axes.", role, declared.name,
           to_string(tensor.shape), to_string(declared.shape, engine->interface.symbols), declared.shape.size());
    }
    if (tensor.bytes() != 0 && tensor.data == nullptr)
      fail("{} '{}' has no data. Bind memory of {} bytes.", role, declared.name, tensor.bytes());
  }

  void bind(Port& port, const schedule::PortPlan& declared, const Tensor& tensor) {
    const Running running(is_running);
    check_tensor(port, declared, tensor);
    port.bound = tensor;
    port.is_bound = true;
  }

  /// Null for a state of the context's own that is still blank, and for a missing input.
  [[nodiscard]] const Tensor* value_of(std::size_t input) const {
    const Port& port = ports[input];
    if (port.is_bound) return &port.bound;
    return port.state == nullptr || port.state->is_blank() ? nullptr : &port.state->value();
  }

  /// A blank state, without data. An open size is that of an input which shares it, or else the least.
  [[nodiscard]] Tensor blank_state(std::size_t input) const {
    const std::vector<schedule::PortPlan>& declared = engine->interface.inputs;
    Tensor blank{.dtype = declared[input].dtype, .memory = backend.memory()};
    for (const Expr& size : declared[input].shape) {
      blank.shape.push_back(size.bounds().low);
      for (std::size_t other = 0; !size.constant() && other < declared.size(); ++other) {
        const Shape& shape = declared[other].shape;
        const auto axis = std::ranges::find(shape, size) - shape.begin();
        if (const Tensor* given = value_of(other); given != nullptr && axis < std::ssize(shape))
          blank.shape.back() = given->shape[axis];
      }
    }
    return blank;
  }

  void check_inputs() {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (const Tensor* given = value_of(i)) {
        inputs[i] = *given;
      } else if (ports[i].state != nullptr) {
        inputs[i] = blank_state(i);
      } else {
        fail("input '{}' is missing. Pass all of: {}.", ports[i].info->name, names_of(engine->free_inputs));
      }
    }
    chosen = choose_plan();
    seeds.describe(tensors.back());
    runner().set_shapes(arguments());
  }

  /// If no variant is meant for the inputs, one of them, which then refuses them.
  std::size_t choose_plan() {
    const std::size_t profile = engine::choose_profile(engine->interface, engine->module.profiles, inputs);
    if (engine->module.variants.empty() && engine->plans.size() >= engine->module.profiles.size()) return profile;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      for (std::size_t axis = 0; axis < inputs[i].shape.size(); ++axis) {
        if (const Atom* symbol = engine->interface.inputs[i].shape[axis].variable())
          sizes[symbol->id] = inputs[i].shape[axis];
      }
    }
    for (std::size_t i = 0; i < engine->plans.size(); ++i) {
      const engine::ProfilePlan& plan = engine->plans[i];
      if (plan.profile == profile && ir::guards_hold(plan.compiled.plan->requirements, sizes)) return i;
    }
    const auto any = std::ranges::find(engine->plans, profile, &engine::ProfilePlan::profile);
    if (any == engine->plans.end()) fail("the model cannot take the shapes of profile {}. Pass others.", profile);
    return any - engine->plans.begin();
  }

  void check_seeds() {
    const std::int64_t count = tensors.back().shape[0];
    const auto counts_samples = [&](const Ints& shape) { return !shape.empty() && shape[0] == count; };
    if (count == 1 || std::ranges::any_of(inputs, counts_samples, &Tensor::shape)) return;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (counts_samples(runner().output_shape(i))) return;
    }
    fail("there are {} seeds, and no input or output has that many samples. Pass one seed, or one for each sample.",
         count);
  }

  void check_outputs() {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Port& port = output_port(i);
      if (!port.is_bound || port.depends_on_data || runner().has_shape(i, port.bound.shape)) continue;
      fail("output '{}' has the shape {}, and the tensor given for it has {}. Pass one of that shape.", port.info->name,
           to_string(runner().output_shape(i)), to_string(port.bound.shape));
    }
    for (const auto [input, output] : engine->state_pairs) {
      const Port& port = ports[input];
      if (!port.is_bound || (!output_port(output).depends_on_data && runner().has_shape(output, port.bound.shape)))
        continue;
      fail("the state '{}' changes its shape, so it cannot stay in the tensor bound to it. Leave it to the context.",
           port.info->name);
    }
    extents.clear();
    for (const Port& port : ports) {
      const auto start = reinterpret_cast<std::uintptr_t>(port.bound.data);
      if (const std::size_t bytes = port.is_bound && !port.is_in_place() ? port.bound.bytes() : 0)
        extents.push_back({start, start + bytes, &port});
    }
    std::ranges::sort(extents, {}, &Extent::start);
    // Of those before, the one that reaches furthest. Outputs that came before overlap nothing, so none hides behind
    // it.
    const Extent* furthest = nullptr;
    for (const Extent& extent : extents) {
      if (furthest != nullptr && extent.start < furthest->end &&
          (extent.port->is_written() || furthest->port->is_written())) {
        fail("the tensor given for output '{}' overlaps another input or output. Give it memory of its own.",
             (extent.port->is_written() ? &extent : furthest)->port->info->name);
      }
      if (furthest == nullptr || extent.end > furthest->end) furthest = &extent;
    }
  }

  /// Points `tensor`, which has the port's type and shape, at the port's staging memory.
  void stage(Port& port, Tensor& tensor, Stream stream) const {
    port.staging.reserve(static_cast<std::int64_t>(tensor.bytes()), backend, stream, port.expected_bytes);
    tensor.data = port.staging.data();
    tensor.memory = backend.memory();
    tensor.owner = port.staging.owner();
  }

  /// Inner tensors belong to one stream at a time.
  void move_to(Stream stream) {
    if (last_stream && *last_stream != stream && backend.drain(stream)) {
      workspace->release();
      std::ranges::for_each(outputs, release);
      for (Port& port : ports) port.staging.release();
      seeds.release();
    }
    last_stream = stream;
  }

  /// Fills `inputs` and `outputs` for the runner. Returns whether an input is in host memory.
  bool prepare(Stream stream, Memory fresh) {
    has_outputs = false;
    check_inputs();
    check_outputs();
    move_to(stream);
    if (takes_seeds()) {
      check_seeds();
      seeds.place(tensors.back(), backend, stream);
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      Port& port = output_port(i);
      release(port.result);
      release(outputs[i]);
      if (port.state != nullptr) continue;
      if (!port.is_bound) {
        if (port.depends_on_data || fresh == Memory::cuda || backend.memory() == Memory::host) continue;
        outputs[i] = {.dtype = port.info->dtype, .shape = runner().output_shape(i)};
        stage(port, outputs[i], stream);
        continue;
      }
      const bool is_reachable = can_address(port);
      if (port.depends_on_data) continue;
      outputs[i] = port.bound;
      if (!is_reachable || port.is_in_place()) stage(port, outputs[i], stream);
    }
    const bool on_host = std::ranges::count(inputs, Memory::host, &Tensor::memory) != 0;
    if (on_host) backend.await_copy(stream);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!ports[i].is_bound || can_address(ports[i])) continue;
      stage(ports[i], inputs[i], stream);
      backend.copy(inputs[i].data, ports[i].bound.data, inputs[i].bytes(), stream);
    }
    for (const schedule::StatePair pair : engine->state_pairs) prepare_state(pair, stream);
    return on_host;
  }

  void prepare_state(schedule::StatePair pair, Stream stream) {
    engine::StateTensor& state = *ports[pair.input].state;
    Tensor &before = inputs[pair.input], &after = outputs[pair.output];
    if (value_of(pair.input) == nullptr) before = state.fill_with_zeros(before, stream);
    const schedule::Plan& plan = *engine->plans[chosen].compiled.plan;
    if (engine::updates_in_place(plan, pair)) {
      after = before;
    } else if (!output_port(pair.output).depends_on_data) {
      after.dtype = before.dtype;
      runner().output_shape(pair.output, after.shape);
      state.place_next(after);
    }
  }

  void keep_state(schedule::StatePair pair, Stream stream) {
    const Port& port = ports[pair.input];
    const Tensor& after = outputs[pair.output];
    if (!port.is_bound) return port.state->assign(after, stream);
    if (after.data != port.bound.data) backend.copy(port.bound.data, after.data, after.bytes(), stream);
  }

  /// After prepare(), any number of times.
  void run_again(Stream stream, std::vector<double>* kernel_times = nullptr) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (output_port(i).depends_on_data) release(outputs[i]);
    }
    runner().set_shapes(arguments());
    runner().run(arguments(), outputs, stream, kernel_times);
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
    if (port.result.memory == Memory::host) backend.await_copy(stream);
    backend.copy(port.result.data, computed.data, computed.bytes(), stream);
  }

  std::shared_ptr<const Engine::State> engine;
  const schedule::Backend& backend;
  std::shared_ptr<engine::Workspace> workspace;
  /// By plan, and the one that the inputs chose.
  std::vector<engine::Runner> runners;
  std::size_t chosen = 0;
  /// The inputs, then the outputs.
  std::vector<Port> ports;
  std::unordered_map<std::string_view, std::size_t> input_positions, output_positions;
  /// As the runner sees them. `tensors` holds the inputs and then the seeds.
  std::vector<Tensor> tensors;
  std::span<Tensor> inputs;
  std::vector<Tensor> outputs;
  engine::Seeds seeds;
  std::vector<engine::StateTensor> states;
  /// By symbol, for the variants' guards.
  Ints sizes;
  std::vector<Extent> extents;
  std::optional<Stream> last_stream;
  bool has_outputs = false, is_running = false;
};

Context Engine::create_context() const {
  if (!state_->backend->can_run()) {
    fail(
        R"(the engine was built for {}, and this machine has no such GPU. Save it and load it on one, or load it with target="cpu".{})",
        state_->target, state_->obstacle_note);
  }
  return Context(std::make_unique<Context::State>(state_));
}

Context::Context(std::unique_ptr<State> state) : state_(std::move(state)) {}
Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

void Context::bind(std::string_view name, const Tensor& tensor) {
  const Engine::State& engine = *state_->engine;
  if (const auto input = state_->input_positions.find(name); input != state_->input_positions.end())
    return state_->bind(state_->ports[input->second], engine.interface.inputs[input->second], tensor);
  if (!state_->output_positions.contains(name)) {
    fail(
        "'{}' is neither an input nor an output. The inputs are {}, and the outputs are {}. An initializer is an "
        "input only if the build names it in overridable.",
        name, names_of(engine.free_inputs), names_of(engine.free_outputs));
  }
  bind_output(name, tensor);
}

void Context::bind_output(std::string_view name, const Tensor& tensor) {
  const std::size_t position = state_->output_named(name);
  state_->bind(state_->output_port(position), state_->engine->interface.outputs[position], tensor);
}

void Context::unbind() {
  const Running running(state_->is_running);
  for (Port& port : state_->ports) {
    port.is_bound = false;
    release(port.bound);
  }
  std::ranges::for_each(state_->inputs, release);
}

void Context::set_seeds(std::span<const std::uint64_t> seeds) {
  const Running running(state_->is_running);
  state_->seeds.assign(seeds);
}

std::vector<std::int64_t> Context::output_shape(std::string_view name) {
  const Running running(state_->is_running);
  state_->check_inputs();
  return state_->runner().output_shape(state_->output_named(name));
}

void Context::enqueue(Stream stream, Memory fresh) {
  State& state = *state_;
  const Running running(state.is_running);
  bool on_host = state.prepare(stream, fresh);
  state.runner().run(state.arguments(), state.outputs, stream);
  for (std::size_t i = 0; i < state.outputs.size(); ++i) {
    if (state.output_port(i).is_repeated || state.output_port(i).state != nullptr) continue;
    state.deliver(i, stream, fresh);
    on_host = on_host || state.output_port(i).result.memory == Memory::host;
  }
  for (const schedule::StatePair pair : state.engine->state_pairs) state.keep_state(pair, stream);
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

void Context::reset() {
  const Running running(state_->is_running);
  for (engine::StateTensor& state : state_->states) state.reset();
}

Tensor Context::read_state(std::string_view name) {
  const Running running(state_->is_running);
  const std::size_t input = state_->state_named(name);
  const Tensor* kept = state_->value_of(input);
  const Tensor value = kept != nullptr ? *kept : state_->blank_state(input);
  Tensor copy = Tensor::allocate(value.dtype, value.shape);
  if (kept == nullptr) std::fill_n(copy.as<char>(), copy.bytes(), 0);
  synchronize();
  if (kept != nullptr) state_->backend.copy(copy.data, value.data, copy.bytes(), nullptr);
  state_->backend.synchronize(nullptr);
  return copy;
}

void Context::write_state(std::string_view name, const Tensor& tensor) {
  const Running running(state_->is_running);
  const std::size_t input = state_->state_named(name);
  const Port& port = state_->ports[input];
  if (port.is_bound) fail("the state '{}' is bound to a tensor. Write to that, or call unbind first.", name);
  state_->check_tensor(port, state_->engine->interface.inputs[input], tensor);
  (void)state_->can_address({.info = port.info, .is_input = true, .bound = tensor});
  synchronize();
  port.state->assign(tensor, nullptr);
  state_->backend.synchronize(nullptr);
}

void Context::copy_state(const Context& source) {
  if (source.state_->engine != state_->engine)
    fail("the contexts belong to different engines. Use read_state and write_state.");
  source.synchronize();
  for (const auto [input, output] : state_->engine->state_pairs) {
    const Port& port = state_->ports[input];
    const Tensor* value = source.state_->value_of(input);
    value != nullptr ? write_state(port.info->name, *value) : port.state->reset();
  }
}

std::vector<double> Context::time(int samples, int runs) {
  constexpr int kWarmUp = 2;
  if (samples < 1 || runs < 1) fail("cannot time {} samples of {} runs. Pass at least 1 for both.", samples, runs);
  State& state = *state_;
  const Running running(state.is_running);
  state.prepare(nullptr, Memory::host);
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
  const Running running(state_->is_running);
  std::vector<double> measured;
  state_->prepare(nullptr, Memory::host);
  state_->run_again(nullptr, &measured);
  std::vector<double> times;
  for (const engine::ProfilePlan& plan : state_->engine->plans) {
    const std::size_t end = times.size() + plan.compiled.plan->kernels.size();
    if (&plan == &state_->engine->plans[state_->chosen]) times.insert(times.end(), measured.begin(), measured.end());
    times.resize(end);
  }
  return times;
}

}  // namespace isobit
