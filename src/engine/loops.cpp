// How a runner takes the turns of a loop.
#include <algorithm>

#include "base/text.hpp"
#include "engine/runner.hpp"

namespace isobit::engine {

using schedule::Kernel;

void Runner::loop_while(const Kernel& kernel, Step& step, Stream stream) {
  const auto& loop = kernel.as<schedule::Control>();
  Runner& body = step.bodies[0];
  const std::span carried = std::span(step.results).subspan(loop.stacked);
  std::ranges::for_each(step.piles, &Pile::clear);
  bool has_run = false;
  for (bool continues = false; read_scalar(step.arguments[0].data, DType::boolean, stream) != 0; has_run = true) {
    step.side ^= 1U;
    body.set_shapes(step.arguments);
    body.execute({step.arguments, step.results, step.blocks.at(step.side), stream, nullptr, continues});
    for (std::size_t i = 0; i < loop.stacked; ++i) {
      if (step.piles[i].append(step.results[i], stream)) continue;
      fail(
          "{}: the tensors that a loop collects differ in shape, which is not supported. Pad them, or join them with "
          "Concat in a carried tensor.",
          place_of(plan_, kernel));
    }
    continues = std::ranges::equal(carried, std::span(step.arguments).first(carried.size()), {}, &Tensor::shape,
                                   &Tensor::shape);
    std::ranges::copy(carried, step.arguments.begin());
  }
  for (std::size_t i = 0; i < loop.stacked; ++i) step.piles[i].show_in(step.results[i], loop.result_shapes[i], stream);
  // Later kernels may reuse the memory of the arguments.
  for (std::size_t i = 0; !has_run && i < carried.size(); ++i) {
    carried[i].shape = step.arguments[i].shape;
    place_in(*step.blocks[0][loop.stacked + i], carried[i], stream);
    backend_.copy(carried[i].data, step.arguments[i].data, carried[i].bytes(), stream);
  }
}

void Runner::repeat(const Kernel& kernel, Step& step, const Run& run) {
  const auto& loop = kernel.as<schedule::Control>();
  const std::int64_t count = loop.count.value_or(0).evaluate(symbols_);
  const std::span results = std::span(kernel.buffers).subspan(step.arguments.size(), step.results.size());
  const std::span carried = std::span(step.results).subspan(loop.stacked);
  const std::span spares = std::span(kernel.buffers).last(carried.size());
  for (std::size_t i = 0; i < results.size(); ++i) view(step.results[i], results[i], loop.result_shapes[i], run);
  if (count == 0) {
    for (std::size_t i = 0; i < carried.size(); ++i)
      backend_.copy(carried[i].data, step.arguments[i].data, carried[i].bytes(), run.stream);
    return;
  }

  Runner& body = step.bodies[0];
  body.set_shapes(step.arguments);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const std::span shape = std::span(step.results[i].shape).subspan(i < loop.stacked ? 1 : 0);
    invariant(!body.depends_on_data(i) && body.has_shape(i, shape),
              "a body's result has another shape than its node's");
  }
  for (std::int64_t turn = 0; turn < count; ++turn) {
    for (std::size_t i = 0; i < carried.size(); ++i) {
      if (turn != 0) {
        step.arguments[i].data = carried[i].data;
        step.arguments[i].owner.swap(carried[i].owner);
      }
      // The last turn writes the result.
      const int buffer = (count - turn) % 2 == 1 ? results[loop.stacked + i] : spares[i];
      carried[i].data = buffers_[buffer];
      if (turn < 2) carried[i].owner = owner_of(buffer, run);
    }
    body.take_turn(turn, count - 1, {step.arguments, step.results, {}, run.stream, nullptr, turn != 0});
  }
}

void Runner::take_turn(std::int64_t turn, std::int64_t last, const Run& run) {
  // Enough to hide the cost of a launch, and few enough that loops of different lengths have most parts in common.
  constexpr int kKernelsInPart = 256;
  symbols_[plan_.turn] = turn;
  if (!steps_.empty()) return execute(run);

  place_tensors(0, run);
  if (!run.continues) launch(0, plan_.invariant_kernels, run);
  const auto end = static_cast<int>(plan_.kernels.size());
  const std::int64_t most = std::max(kKernelsInPart / std::max(end - plan_.invariant_kernels, 1), 1);
  if (turn % most == 0) {
    turn_buffers_.clear();
    turn_symbols_.clear();
  }
  turn_buffers_.insert(turn_buffers_.end(), buffers_.begin(), buffers_.end());
  turn_symbols_.insert(turn_symbols_.end(), symbols_.begin(), symbols_.end());
  const std::int64_t held = turn % most + 1;
  if (held < most && turn < last) return;
  poll_interrupt();
  launcher_->launch({plan_.invariant_kernels, end, turn_buffers_, turn_symbols_, run.stream, held, turn / most});
}

}  // namespace isobit::engine
