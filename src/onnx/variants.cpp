#include "onnx/variants.hpp"

#include <algorithm>
#include <deque>
#include <exception>
#include <map>
#include <set>

#include "ir/variants.hpp"
#include "isobit/error.hpp"

namespace isobit::onnx {
namespace {

constexpr std::size_t kMostVariants = 8;
constexpr int kMostReadings = 32;

using Answers = std::vector<bool>;

bool holds_at_large_sizes(const Expr& condition) {
  // Each size is another, and far from the others, so that none is equal to another by chance.
  const auto large = [](const Atom& symbol) -> std::optional<Expr> {
    return std::clamp<std::int64_t>(1024 * (1 + symbol.id % 16), symbol.bounds.low, symbol.bounds.high);
  };
  return condition.substitute(large) != 0;
}

/// Readings with fewer unusual answers come first, since the limits may cut the search short.
class Search {
 public:
  Search(const std::vector<std::vector<Bounds>>& profiles, const std::function<ir::Graph(Questions&)>& read) {
    for (int readings = 0; !pending_.empty() && readings < kMostReadings && found_.size() < kMostVariants; ++readings) {
      const Answers given = std::move(pending_.front());
      pending_.pop_front();
      Questions questions(profiles, given);
      std::optional<ir::Graph> graph;
      try {
        graph = read(questions);
      } catch (const Error&) {
        if (!first_error_) first_error_ = std::current_exception();
      }
      add_alternatives(questions.asked(), given.size(), !graph);
      if (graph) found_.push_back({std::move(*graph), questions.asked()});
    }
  }

  std::vector<ir::Graph> variants() && {
    if (found_.empty()) std::rethrow_exception(first_error_);
    // Where one answer leads only to errors, the other is a plain requirement, which says more than a guard.
    std::set<Answers> possible(pending_.begin(), pending_.end());
    for (const Reading& reading : found_) possible.insert(answers_of(reading.asked));
    std::vector<ir::Graph> graphs;
    for (Reading& reading : found_) {
      std::vector<Expr> guards;
      Answers path;
      for (const auto& [condition, answer, is_open] : reading.asked) {
        path.push_back(!answer);
        const auto other = possible.lower_bound(path);
        if (condition && other != possible.end() && std::ranges::mismatch(path, *other).in1 == path.end())
          guards.push_back(answer ? *condition - 1 : -*condition);
        path.back() = answer;
      }
      add_guards(graphs.emplace_back(std::move(reading.graph)), guards);
    }
    return graphs;
  }

 private:
  struct Reading {
    ir::Graph graph;
    std::vector<Questions::Asked> asked;
  };

  static Answers answers_of(std::span<const Questions::Asked> asked) {
    Answers answers;
    for (const Questions::Asked& question : asked) answers.push_back(question.answer);
    return answers;
  }

  /// After an error the latest question is the likeliest cause, so its other answer is tried next.
  void add_alternatives(std::span<const Questions::Asked> asked, std::size_t first, bool has_failed) {
    for (std::size_t i = first; i < asked.size() && i < first + kMostReadings; ++i) {
      if (!asked[i].is_open || (!asked[i].condition && !has_failed)) continue;
      Answers other = answers_of(asked.first(i + 1));
      other.back().flip();
      has_failed ? pending_.push_front(other) : pending_.push_back(other);
    }
  }

  std::deque<Answers> pending_{Answers()};
  std::vector<Reading> found_;
  std::exception_ptr first_error_;
};

}  // namespace

bool Questions::may_be(const Expr& condition, bool answer) const {
  return std::ranges::any_of(profiles_, [&](const std::vector<Bounds>& bounds) {
    const auto narrowed = [&](const Atom& symbol) { return std::optional(Expr::symbol(symbol.id, bounds[symbol.id])); };
    const Bounds values = condition.substitute(narrowed).bounds();
    return answer ? values.high > 0 : values.low < 1;
  });
}

bool Questions::ask(const Expr& condition, std::optional<Expr> outermost) {
  bool is_of_inputs = outermost.has_value();
  outermost.value_or(0).for_each_variable(
      [&](const Atom& symbol) { is_of_inputs = is_of_inputs && symbol.id < std::ssize(profiles_[0]); });
  if (!is_of_inputs) outermost.reset();
  for (const Asked& earlier : asked_) {
    if (outermost && earlier.condition == outermost) return earlier.answer;
  }
  bool answer = holds_at_large_sizes(outermost.value_or(condition));
  const bool is_open = !outermost || (may_be(*outermost, true) && may_be(*outermost, false));
  if (!is_open) answer = may_be(*outermost, true);
  if (asked_.size() < given_.size()) answer = given_[asked_.size()];
  asked_.push_back({std::move(outermost), answer, is_open});
  return answer;
}

std::vector<ir::Graph> find_variants(const std::vector<std::vector<Bounds>>& profiles,
                                     const std::function<ir::Graph(Questions&)>& read) {
  return Search(profiles, read).variants();
}

void add_guards(ir::Graph& graph, const std::vector<Expr>& nonnegative) {
  for (const Expr& guard : nonnegative)
    graph.requirements.insert(graph.requirements.begin(), {guard, std::string(ir::kGuard)});
}

}  // namespace isobit::onnx
