// The steps of a run that the host takes between stretches of kernels.
#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "engine/runner.hpp"

namespace isobit::engine {
namespace {

using schedule::Buffer;
using schedule::Kernel;

/// Lets go of the memory of some tensors when a step ends, however it ends.
class Borrowed {
 public:
  explicit Borrowed(std::span<Tensor> tensors) : tensors_(tensors) {}
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() {
    for (Tensor& tensor : tensors_) tensor.owner.reset();
  }

 private:
  std::span<Tensor> tensors_;
};

}  // namespace

void Runner::take_step(const Kernel& kernel, Step& step, const Run& run) {
  if (finds_sizes(kernel)) backend_.await_copy(run.stream);
  if (kernel.is<schedule::Measure>()) return measure(kernel, run.stream);
  const Borrowed arguments(step.arguments);
  const Borrowed results(step.results);
  for (std::size_t i = 0; i < step.arguments.size(); ++i)
    view(step.arguments[i], kernel.buffers[i], argument_shapes(kernel)[i], run);
  if (kernel.is<schedule::PluginStep>()) return call_plugin(kernel, step, run);
  finds_sizes(kernel) ? control(kernel, step, run.stream) : repeat(kernel, step, run);
}

void Runner::view(Tensor& tensor, int buffer, std::span<const Expr> shape, const Run& run) const {
  evaluate_into(tensor.shape, shape, symbols_);
  tensor.data = buffers_[buffer];
  tensor.owner = owner_of(buffer, run);
}

/// A traceback can keep the arguments of a plugin in Python for longer than the engine lives.
const std::shared_ptr<void>& Runner::owner_of(int id, const Run& run) const {
  const Buffer& buffer = plan_.buffers[id];
  switch (buffer.kind) {
    case Buffer::Kind::input: return run.inputs[buffer.port].owner;
    case Buffer::Kind::output: return run.outputs[buffer.port].owner;
    case Buffer::Kind::constant: return compiled_.constants[id];
    case Buffer::Kind::result: {
      const Step& step = steps_.at(buffer.first);
      if (buffer.port < std::ssize(step.piles)) return step.piles[buffer.port].owner();
      return step.blocks.at(step.side)[buffer.port]->owner();
    }
    default: {
      const auto segment = std::ranges::upper_bound(compiled_.segments, buffer.first, {}, &Segment::end);
      return arenas_[segment - compiled_.segments.begin()].owner();
    }
  }
}

std::int64_t Runner::read_scalar(const void* memory, DType dtype, Stream stream) const {
  std::int64_t storage = 0;
  backend_.copy(&storage, memory, size_of(dtype), stream);
  backend_.synchronize(stream);
  return integer_at({.data = &storage, .dtype = dtype}, 0);
}

void Runner::measure(const Kernel& kernel, Stream stream) {
  const std::int64_t value = read_scalar(buffers_[kernel.buffers[0]], DType::i64, stream);
  const auto& measure = kernel.as<schedule::Measure>();
  const std::int64_t symbol = measure.symbol;
  const std::int64_t least = measure.least.evaluate(symbols_);
  const std::int64_t greatest = measure.greatest.evaluate(symbols_);
  if (value < least || value > greatest) {
    fail("{} computed {} for '{}', which must lie from {} to {}. Check the inputs' values.", place_of(plan_, kernel),
         value, plan_.symbols[symbol], least, greatest);
  }
  symbols_[symbol] = value;
}

void Runner::call_plugin(const Kernel& kernel, Step& step, const Run& run) {
  const auto& plugin = kernel.as<schedule::PluginStep>();
  for (std::size_t i = 0; i < step.results.size(); ++i)
    view(step.results[i], kernel.buffers[step.arguments.size() + i], plugin.result_shapes[i], run);
  backend_.keep_for_capture(buffers_, run.stream);
  const auto call = [&] { (*step.plugin)(step.arguments, step.results, run.stream); };
  try {
    backend_.with_processor(std::ref(call));
  } catch (const Error& error) {
    fail("{} ({}): {}", place_of(plan_, kernel), plugin.call->name, error.what());
  }
}

void Runner::control(const Kernel& kernel, Step& step, Stream stream) {
  step.side = 0;
  const auto& control = kernel.as<schedule::Control>();
  if (control.is_loop) {
    loop_while(kernel, step, stream);
  } else {
    Runner& body = step.bodies[read_scalar(step.arguments[0].data, DType::boolean, stream) != 0 ? 0 : 1];
    const std::span inputs = std::span(step.arguments).subspan(1);
    body.set_shapes(inputs);
    body.execute({inputs, step.results, step.blocks[0], stream});
  }
  for (std::size_t i = 0; i < step.results.size(); ++i) {
    for (std::size_t axis = 0; axis < control.result_shapes[i].size(); ++axis) {
      if (const Atom* symbol = control.result_shapes[i][axis].variable())
        symbols_[symbol->id] = step.results[i].shape[axis];
    }
  }
  for (const int buffer : std::span(kernel.buffers).subspan(step.arguments.size()))
    buffers_[buffer] = step.results[plan_.buffers[buffer].port].data;
}

}  // namespace isobit::engine
