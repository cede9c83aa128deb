// Decides which tokens each step computes, and where their keys lie. No choice made here changes a bit.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "llm/pages.hpp"

namespace isobit::llm {

/// By token, the bytes that it adds to a text.
using Spellings = std::vector<std::string>;

struct Request {
  std::vector<Token> prompt{};
  /// Then nothing is generated, and each token of the prompt after the first gets a log-probability.
  bool scores = false;
  std::int64_t max_tokens = 0;
  /// 0 takes the likeliest token.
  float temperature = 0;
  float top_p = 1;
  /// 0 for all.
  std::int64_t top_k = 0;
  std::uint64_t seed = 0;
  /// One of these is the last token.
  std::vector<Token> stop{};
  /// So is the token that completes one of these. Only they need `spellings`.
  std::vector<std::string> stop_strings{};
  std::shared_ptr<const Spellings> spellings{};
};

enum class Finish : std::uint8_t { none, stop, length, cancelled };

struct Sequence;
using Queue = std::list<std::shared_ptr<Sequence>>;

/// A request, and how far it has come.
struct Sequence {
  Request request;
  /// The prompt, and what has been generated.
  std::vector<Token> tokens = request.prompt;
  std::vector<float> logprobs{};
  Finish finish = Finish::none;
  /// What has been generated, if there are stop strings.
  std::string text{};
  /// In the queue of those that run if it has pages, and else of those that wait.
  Queue::iterator place{};

  /// The first `cached` tokens have their keys in `pages`. `prefix` names those in full pages.
  std::vector<Page> pages{};
  std::int64_t cached = 0;
  Prefix prefix = 0;

  /// The tokens from the first of these positions to the second have successors to be chosen or scored.
  [[nodiscard]] std::int64_t first_row() const { return request.scores ? std::ssize(logprobs) : end() - 1; }
  [[nodiscard]] std::int64_t end() const { return std::ssize(tokens) - (request.scores ? 1 : 0); }
};

/// A step's work, with copies of all that may change meanwhile.
struct Step {
  struct Part {
    std::shared_ptr<Sequence> sequence;
    /// Its first position, and its numbers of tokens, pages and rows. The rows are its last tokens.
    std::int64_t past, tokens, pages, rows;
  };

  std::vector<Part> parts;
  /// Those of all parts, in their order.
  std::vector<Token> tokens;
  std::vector<Page> pages;
  /// By row: its successor, or -1 until the step has chosen it; and the step's log-probability of that.
  std::vector<Token> successors;
  std::vector<float> logprobs;
};

struct Limits {
  /// Of a sequence. The pages must hold that many tokens.
  std::int64_t length;
  std::int64_t pages;
  /// Of a step.
  std::int64_t tokens = kMostTokens, sequences = kMostRows;
  bool reuses_prefixes = true;
};

struct Statistics {
  std::int64_t steps = 0, computed_tokens = 0, reused_tokens = 0, evictions = 0, held_pages = 0;
};

/// Serves sequences in the order of their arrival. When pages run out, the youngest gives up its own, and later
/// computes them again.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits) : limits_(limits), pages_(limits.pages) {}

  void add(std::shared_ptr<Sequence> sequence);
  /// Ends one that is unfinished, also while a step holds it.
  void finish(Sequence& sequence, Finish reason);
  /// There must be an unfinished sequence. A step that is never committed does no harm.
  void plan(Step& step);
  void commit(const Step& step);
  [[nodiscard]] Statistics statistics() const;

 private:
  [[nodiscard]] static std::int64_t missing_pages(const Sequence& sequence);
  /// Whether one that runs is about to compute the sequence's next page.
  [[nodiscard]] bool is_being_computed(const Sequence& sequence) const;
  bool admit_next();
  /// False if the sequence itself had to go.
  bool make_room(const Sequence& sequence);
  void release(Sequence& sequence);
  void add_part(Step& step, const std::shared_ptr<Sequence>& sequence) const;
  void record(Sequence& sequence, Token successor, float logprob);

  Limits limits_;
  Pages pages_;
  /// Each from the oldest, and all that run are older than all that wait.
  Queue running_, waiting_;
  /// The first that waits has found no room, and none has ended since.
  bool is_full_ = false;
  Statistics statistics_;
};

}  // namespace isobit::llm
