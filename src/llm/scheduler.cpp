#include "llm/scheduler.hpp"

#include <algorithm>
#include <ranges>

#include "base/expr.hpp"

namespace isobit::llm {
namespace {

Pages::Tokens tokens_of(const Sequence& sequence, std::int64_t page) {
  return std::span(sequence.tokens).subspan(page * kPageSize).first<kPageSize>();
}

}  // namespace

void Scheduler::add(std::shared_ptr<Sequence> sequence) {
  if (sequence->request.scores ? sequence->end() == 0 : sequence->request.max_tokens == 0) {
    sequence->finish = Finish::length;
  } else {
    waiting_.push_back(std::move(sequence));
  }
}

void Scheduler::finish(Sequence& sequence, Finish reason) {
  if (sequence.finish != Finish::none) return;
  sequence.finish = reason;
  auto& queue = sequence.pages.empty() ? waiting_ : running_;
  release(sequence);
  queue.erase(std::ranges::find(queue, &sequence, &std::shared_ptr<Sequence>::get));
}

void Scheduler::release(Sequence& sequence) {
  // From the end, so that a prefix outlasts what continues it.
  for (const Page page : std::views::reverse(sequence.pages)) pages_.release(page);
  sequence.pages.clear();
  sequence.cached = 0;
  sequence.prefix = 0;
}

std::int64_t Scheduler::missing_pages(const Sequence& sequence) {
  return ceil_div(sequence.end(), kPageSize) - std::ssize(sequence.pages);
}

bool Scheduler::admit_next() {
  if (waiting_.empty()) return false;
  Sequence& sequence = *waiting_.front();
  while (limits_.reuses_prefixes && sequence.cached + kPageSize <= sequence.first_row()) {
    const std::optional<Page> page = pages_.share(sequence.prefix, tokens_of(sequence, std::ssize(sequence.pages)));
    if (!page) break;
    sequence.pages.push_back(*page);
    sequence.cached += kPageSize;
  }
  // Without a page to spare for each that runs, it would soon be evicted again.
  if (missing_pages(sequence) + std::ssize(running_) > pages_.available()) {
    release(sequence);
    return false;
  }
  statistics_.reused_tokens += sequence.cached;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

bool Scheduler::make_room(const Sequence& sequence) {
  while (missing_pages(sequence) > pages_.available()) {
    Sequence& youngest = *waiting_.emplace_front(std::move(running_.back()));
    running_.pop_back();
    release(youngest);
    ++statistics_.evictions;
    if (&youngest == &sequence) return false;
  }
  return true;
}

void Scheduler::add_part(Step& step, const std::shared_ptr<Sequence>& sequence) const {
  const std::int64_t past = sequence->cached, first_row = sequence->first_row();
  const std::int64_t end = std::min({sequence->end(), past + limits_.tokens - std::ssize(step.tokens),
                                     first_row + kMostRows - std::ssize(step.successors)});
  const std::int64_t pages = ceil_div(end, kPageSize);
  step.parts.push_back({sequence, past, end - past, pages, std::max<std::int64_t>(end - first_row, 0)});
  step.tokens.insert(step.tokens.end(), sequence->tokens.begin() + past, sequence->tokens.begin() + end);
  step.pages.insert(step.pages.end(), sequence->pages.begin(), sequence->pages.begin() + pages);
  for (std::int64_t row = first_row; row < end; ++row)
    step.successors.push_back(sequence->request.scores ? sequence->tokens[row + 1] : -1);
}

void Scheduler::plan(Step& step) {
  step.parts.clear();
  step.tokens.clear();
  step.pages.clear();
  step.successors.clear();
  while (std::ssize(step.parts) < limits_.sequences && std::ssize(step.tokens) < limits_.tokens &&
         std::ssize(step.successors) < kMostRows) {
    if (step.parts.size() == running_.size() && !admit_next()) break;
    const std::shared_ptr<Sequence> sequence = running_[step.parts.size()];
    if (!make_room(*sequence)) break;
    while (missing_pages(*sequence) > 0) sequence->pages.push_back(pages_.take());
    add_part(step, sequence);
  }
}

void Scheduler::record(Sequence& sequence, Token successor, float logprob) {
  const Request& request = sequence.request;
  sequence.logprobs.push_back(logprob);
  if (request.scores) {
    if (sequence.first_row() == sequence.end()) finish(sequence, Finish::length);
    return;
  }
  sequence.tokens.push_back(successor);
  if (std::ranges::count(request.stop, successor) != 0) {
    finish(sequence, Finish::stop);
  } else if (std::ssize(sequence.logprobs) == request.max_tokens || sequence.end() == limits_.length) {
    finish(sequence, Finish::length);
  }
}

void Scheduler::commit(const Step& step) {
  ++statistics_.steps;
  statistics_.computed_tokens += std::ssize(step.tokens);
  std::int64_t end_row = 0;
  for (const Step::Part& part : step.parts) {
    Sequence& sequence = *part.sequence;
    end_row += part.rows;
    if (sequence.finish != Finish::none) continue;
    sequence.cached += part.tokens;
    for (std::int64_t page = part.past / kPageSize; limits_.reuses_prefixes && page < sequence.cached / kPageSize;
         ++page)
      pages_.publish(sequence.pages[page], sequence.prefix, tokens_of(sequence, page));
    for (std::int64_t row = end_row - part.rows; row < end_row; ++row)
      record(sequence, step.successors[row], step.logprobs[row]);
  }
}

Statistics Scheduler::statistics() const {
  Statistics now = statistics_;
  now.held_pages = limits_.pages - pages_.available();
  return now;
}

}  // namespace isobit::llm
