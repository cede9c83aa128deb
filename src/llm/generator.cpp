#include "llm/generator.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "llm/build.hpp"

namespace isobit::llm {
namespace {

GeneratorOptions checked(const GeneratorOptions& options, const Engine& engine) {
  const auto expect = [](std::string_view name, std::int64_t value, std::int64_t most) {
    if (value < 1 || value > most) fail("{} is {}. Pass a number from 1 to {}.", name, value, most);
  };
  expect("max_length", options.length, longest_sequence(engine));
  expect("cache_tokens", options.cache_tokens.value_or(1), kMostPages * kPageSize);
  expect("chunk_size", options.chunk, kMostTokens);
  expect("max_batch", options.sequences, kMostRows);
  return options;
}

}  // namespace

Generator::Generator(const Engine& engine, const GeneratorOptions& options)
    : options_(checked(options, engine)),
      stepper_(engine, options.cache_tokens, options.length),
      limits_{std::min(options.length, stepper_.pages() * kPageSize), stepper_.pages(), options.chunk,
              options.sequences, options.reuses_prefixes},
      scheduler_(limits_) {}

void Generator::check(const Request& request) const {
  if (request.prompt.empty()) fail("the prompt is empty. Pass at least one token.");
  if (const std::int64_t most = limits_.length - (request.scores ? 0 : 1); std::ssize(request.prompt) > most) {
    fail("the prompt has {} tokens, and at most {} fit. Shorten it, or load with a larger {}.", request.prompt.size(),
         most, limits_.length < options_.length ? "cache_tokens" : "max_length");
  }
  for (const Token token : request.prompt) {
    if (token < 0 || token >= options_.vocabulary)
      fail("the prompt has the token {}. Pass tokens from 0 to {}.", token, options_.vocabulary - 1);
  }
  if (request.max_tokens < 0) fail("max_tokens is {}. Pass 0 or more.", request.max_tokens);
  if (request.top_k < 0) fail("top_k is {}. Pass 0 for all tokens, or their number.", request.top_k);
  if (!(request.temperature >= 0 && std::isfinite(request.temperature)))
    fail("temperature is {}. Pass a finite number, or 0 for the likeliest token.", request.temperature);
  if (!(request.top_p >= 0 && request.top_p <= 1)) fail("top_p is {}. Pass a number from 0 to 1.", request.top_p);
  invariant(
      request.stop_strings.empty() || (request.spellings && std::ssize(*request.spellings) == options_.vocabulary),
      "stop strings need the spelling of every token");
}

std::shared_ptr<Sequence> Generator::submit(Request request) {
  check(request);
  auto sequence = std::make_shared<Sequence>(Sequence{std::move(request)});
  const std::scoped_lock lock(mutex_);
  scheduler_.add(sequence);
  return sequence;
}

void Generator::cancel(Sequence& sequence) {
  const std::scoped_lock lock(mutex_);
  if (sequence.finish != Finish::none) return;
  scheduler_.finish(sequence, Finish::cancelled);
  changed_.notify_all();
}

void Generator::take_step(std::unique_lock<std::mutex>& lock) {
  scheduler_.plan(step_);
  stepping_process_ = getpid();
  lock.unlock();
  std::exception_ptr failure;
  try {
    stepper_.run(step_);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  lock.lock();
  stepping_process_ = 0;
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
  scheduler_.commit(step_);
}

News Generator::read(const Sequence& sequence, std::int64_t known, std::int64_t wanted) {
  constexpr std::chrono::milliseconds kBetweenPolls{50};
  std::unique_lock lock(mutex_);
  while (sequence.finish == Finish::none && std::ssize(sequence.logprobs) < wanted) {
    if (stepping_process_ == 0) {
      take_step(lock);
      continue;
    }
    if (stepping_process_ != getpid())
      fail(
          "this process was forked while another thread was generating. Load the model again, or start it with spawn.");
    changed_.wait_for(lock, kBetweenPolls);
    lock.unlock();
    poll_interrupt();
    lock.lock();
  }
  const std::int64_t fresh = std::max<std::int64_t>(std::ssize(sequence.logprobs) - known, 0);
  const auto end =
      sequence.request.scores ? sequence.tokens.begin() + 1 + std::ssize(sequence.logprobs) : sequence.tokens.end();
  return {{end - fresh, end}, {sequence.logprobs.end() - fresh, sequence.logprobs.end()}, sequence.finish};
}

Statistics Generator::statistics() const {
  const std::scoped_lock lock(mutex_);
  return scheduler_.statistics();
}

}  // namespace isobit::llm
