// Serves requests from any number of threads. It has no thread of its own: one that waits runs the steps for all.
#pragma once

#include <condition_variable>
#include <mutex>

#include "llm/stepper.hpp"

namespace isobit::llm {

/// None of them changes a bit of a result, though `length` and a cache that is smaller end sequences.
struct GeneratorOptions {
  std::int64_t vocabulary = 0;
  /// The most tokens of a sequence.
  std::int64_t length = 0;
  std::optional<std::int64_t> cache_tokens{};
  /// The most of a step.
  std::int64_t chunk = kMostTokens, sequences = kMostRows;
  bool reuses_prefixes = true;
};

/// What a sequence has beyond what its reader had.
struct News {
  /// Those that the log-probabilities belong to.
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  Finish finish;
};

class Generator {
 public:
  Generator(const Engine& engine, const GeneratorOptions& options);

  /// The most tokens of a sequence.
  [[nodiscard]] std::int64_t length() const { return limits_.length; }
  /// Throws if the request cannot be served. Only this object may look into the result.
  std::shared_ptr<Sequence> submit(Request request);
  void cancel(Sequence& sequence);
  /// Waits until there are `wanted` log-probabilities or the sequence has ended, and returns all after the first
  /// `known`. If a step fails, the thread that ran it gets the error, and every request stays as it was.
  News read(const Sequence& sequence, std::int64_t known, std::int64_t wanted);
  [[nodiscard]] Statistics statistics() const;

 private:
  void check(const Request& request) const;
  void take_step(std::unique_lock<std::mutex>& lock);

  GeneratorOptions options_;
  /// These two belong to the thread that is stepping.
  Stepper stepper_;
  Step step_;
  Limits limits_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Scheduler scheduler_;
  /// 0 unless one of its threads runs a step.
  int stepping_process_ = 0;
};

}  // namespace isobit::llm
