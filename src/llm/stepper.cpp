#include "llm/stepper.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/text.hpp"
#include "engine/state.hpp"

namespace isobit::llm {
namespace {

constexpr std::int64_t kAlignment = 16;

bool is_filtered(const Request& request) { return request.temperature > 0 && (request.top_k > 0 || request.top_p < 1); }

Ints cache_shape(const TensorInfo& state, std::int64_t pages) {
  Ints shape = state.shape;
  shape[0] = pages;
  return shape;
}

std::int64_t default_pages(const Engine& engine, Memory memory, std::int64_t length) {
  const std::int64_t budget = std::int64_t{memory == Memory::cuda ? 8 : 1} << 30;
  std::size_t page_bytes = 0;
  for (const TensorInfo& state : engine.states())
    page_bytes += Tensor{nullptr, state.dtype, cache_shape(state, 1)}.bytes();
  const std::int64_t one = ceil_div(length, kPageSize);
  return std::min(std::clamp(budget / static_cast<std::int64_t>(page_bytes), one, one * kMostRows), kMostPages);
}

}  // namespace

Stepper::Stepper(const Engine& engine, std::optional<std::int64_t> tokens, std::int64_t length)
    : engine_(engine), backend_(*engine.state().backend), context_(engine.create_context()) {
  for (pages_ = tokens ? ceil_div(*tokens, kPageSize) : default_pages(engine, backend_.memory(), length);;
       pages_ /= 2) {
    try {
      allocate_caches();
      break;
    } catch (const Error& error) {
      context_.unbind();
      if (tokens || pages_ == 1)
        fail("a cache of {} tokens does not fit: {} Lower cache_tokens.", pages_ * kPageSize, error.what());
    }
  }
  constexpr std::int64_t kBytesEach =
      64;  // more than the ports take of a token, a row or a sequence, but for the table
  const std::int64_t table = (kMostRows + 1) * round_up(ceil_div(length, kPageSize), kTableStep) * 4;
  host_ = Tensor::allocate(DType::u8, {(kMostTokens + 2 * kMostRows) * kBytesEach + table});
  block_ = backend_.memory() == Memory::host ? host_ : backend_.allocate_lasting(host_.shape[0]);
}

/// They are not cleared, since attention reads only what a step has written.
void Stepper::allocate_caches() {
  for (const TensorInfo& state : engine_.states()) {
    Tensor cache{nullptr, state.dtype, cache_shape(state, pages_), backend_.memory()};
    const Tensor memory = backend_.allocate_lasting(static_cast<std::int64_t>(cache.bytes()));
    cache.data = memory.data;
    cache.owner = memory.owner;
    context_.bind(state.name, cache);
  }
}

/// New sizes must be written into each kernel of a GPU's graph, so there they are rounded up to a few that repeat.
Stepper::Sizes Stepper::sizes_of(const Step& step) const {
  const bool rounds = backend_.memory() == Memory::cuda;
  const auto rounded = [&](std::int64_t count) {
    if (!rounds || count == 0) return count;
    const auto power = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(count)));
    return round_up(count, std::clamp<std::int64_t>(power, 1, std::max<std::int64_t>(power / 8, 8)));
  };
  std::int64_t filtered = 0;
  for (const Step::Part& part : step.parts) filtered += is_filtered(part.sequence->request) ? part.rows : 0;
  return {.tokens = rounded(std::ssize(step.tokens)),
          .sequences = rounded(std::ssize(step.parts)) + 1,
          .width = round_up(std::ranges::max(step.parts, {}, &Step::Part::pages).pages, kTableStep),
          .rows = rounded(std::max<std::int64_t>(std::ssize(step.successors), 1)),
          .filtered = rounded(filtered)};
}

template <class Number>
Number* Stepper::place(std::string_view port, DType dtype, std::initializer_list<std::int64_t> shape, Number fill) {
  view_.data = block_.as<char>() + used_;
  view_.dtype = dtype;
  view_.shape = shape;
  view_.memory = block_.memory;
  auto* numbers = reinterpret_cast<Number*>(host_.as<char>() + used_);
  used_ += round_up(static_cast<std::int64_t>(view_.bytes()), kAlignment);
  invariant(used_ <= host_.bytes(), "a step outgrew its block");
  context_.bind(port, view_);
  std::fill_n(numbers, view_.elements(), fill);
  return numbers;
}

/// The tokens that fill a step up are a sequence of their own, whose keys are not stored.
void Stepper::write_tokens(const Step& step, const Sizes& sizes) {
  std::ranges::copy(step.tokens, place<std::int64_t>(port::kTokens, DType::i64, {sizes.tokens}, 0));
  auto* positions = place<std::int64_t>(port::kPositions, DType::i64, {sizes.tokens}, 0);
  auto* slots = place<std::int64_t>(port::kSlots, DType::i64, {sizes.tokens}, pages_ * kPageSize);
  auto* table = place<Page>(port::kTable, DType::i32, {sizes.sequences, sizes.width}, 0);
  auto* starts = place(port::kStarts, DType::i32, {sizes.sequences}, static_cast<std::int32_t>(sizes.tokens));
  auto* pasts = place<std::int32_t>(port::kPasts, DType::i32, {sizes.sequences}, 0);
  const Page* pages = step.pages.data();
  *starts = 0;
  for (const Step::Part& part : step.parts) {
    for (std::int64_t position = part.past; position < part.past + part.tokens; ++position) {
      *positions++ = position;
      *slots++ = pages[position / kPageSize] * kPageSize + position % kPageSize;
    }
    std::copy_n(pages, part.pages, table);
    pages += part.pages;
    table += sizes.width;
    *pasts++ = static_cast<std::int32_t>(part.past);
    starts[1] = starts[0] + static_cast<std::int32_t>(part.tokens);
    ++starts;
  }
}

void Stepper::write_rows(const Step& step, const Sizes& sizes) {
  constexpr std::int64_t kAll = std::numeric_limits<std::int64_t>::max();
  std::ranges::copy(step.successors, place<std::int64_t>(port::kGiven, DType::i64, {sizes.rows}, 0));
  auto* rows = place<std::int64_t>(port::kRows, DType::i64, {sizes.rows}, 0);
  auto* temperatures = place<float>(port::kTemperatures, DType::f32, {sizes.rows}, 0);
  auto* seeds = place<std::uint64_t>(port::kSeeds, DType::u64, {sizes.rows}, 0);
  auto* filters = place(port::kFilters, DType::i64, {sizes.rows}, sizes.filtered);
  auto* filtered = place<std::int64_t>(port::kFiltered, DType::i64, {sizes.filtered}, 0);
  auto* top_k = place(port::kTopK, DType::i64, {sizes.filtered}, kAll);
  auto* top_p = place<float>(port::kTopP, DType::f32, {sizes.filtered}, 1);
  std::int64_t end = 0, row = 0, filter = 0;
  for (const Step::Part& part : step.parts) {
    const Request& request = part.sequence->request;
    end += part.tokens;
    for (std::int64_t token = end - part.rows; token < end; ++token, ++row) {
      rows[row] = token;
      temperatures[row] = request.temperature;
      seeds[row] = request.seed;
      if (!is_filtered(request)) continue;
      filtered[filter] = row;
      top_k[filter] = request.top_k > 0 ? request.top_k : kAll;
      top_p[filter] = request.top_p;
      filters[row] = filter++;
    }
  }
}

void Stepper::run(Step& step) {
  const Sizes sizes = sizes_of(step);
  used_ = 0;
  write_tokens(step, sizes);
  write_rows(step, sizes);
  const std::size_t inputs = used_;
  const auto* chosen = place<std::int64_t>(port::kChosen, DType::i64, {sizes.rows}, 0);
  const auto* logprobs = place<float>(port::kLogprobs, DType::f32, {sizes.rows}, 0);

  const bool copies = block_.data != host_.data;
  if (copies) backend_.copy(block_.data, host_.data, inputs, nullptr);
  context_.enqueue();
  if (copies) backend_.copy(host_.as<char>() + inputs, block_.as<char>() + inputs, used_ - inputs, nullptr);
  backend_.synchronize(nullptr);
  std::transform(chosen, chosen + step.successors.size(), step.successors.begin(),
                 [](std::int64_t token) { return static_cast<Token>(token); });
  step.logprobs.assign(logprobs, logprobs + step.successors.size());
}

}  // namespace isobit::llm
