#include "llm/scheduler.hpp"

#include <algorithm>
#include <ranges>

#include "base/expr.hpp"

namespace isobit::llm {
namespace {

Pages::Tokens tokens_of(const Sequence& sequence, std::int64_t page) {
  return std::span(sequence.tokens).subspan(page * kPageSize).first<kPageSize>();
}

bool may_share_next_page(const Sequence& sequence) { return sequence.cached + kPageSize <= sequence.first_row(); }

bool completes_stop_string(Sequence& sequence, Token token) {
  const Request& request = sequence.request;
  if (request.stop_strings.empty()) return false;
  const std::size_t known = sequence.text.size();
  sequence.text += request.spellings->at(token);
  return std::ranges::any_of(request.stop_strings, [&](const std::string& stop) {
    return sequence.text.find(stop, known - std::min(known, stop.size())) != std::string::npos;
  });
}

}  // namespace

void Scheduler::add(std::shared_ptr<Sequence> sequence) {
  if (sequence->request.scores ? sequence->end() == 0 : sequence->request.max_tokens == 0) {
    sequence->finish = Finish::length;
  } else {
    const auto place = waiting_.insert(waiting_.end(), std::move(sequence));
    (*place)->place = place;
  }
}

void Scheduler::finish(Sequence& sequence, Finish reason) {
  if (sequence.finish != Finish::none) return;
  sequence.finish = reason;
  auto& queue = sequence.pages.empty() ? waiting_ : running_;
  release(sequence);
  is_full_ = false;
  queue.erase(sequence.place);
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

bool Scheduler::is_being_computed(const Sequence& sequence) const {
  if (!limits_.reuses_prefixes || !may_share_next_page(sequence)) return false;
  const std::int64_t page = sequence.cached / kPageSize;
  return std::ranges::any_of(running_, [&](const std::shared_ptr<Sequence>& other) {
    return other->prefix == sequence.prefix && other->end() >= (page + 1) * kPageSize &&
           std::ranges::equal(tokens_of(*other, page), tokens_of(sequence, page));
  });
}

bool Scheduler::admit_next() {
  if (waiting_.empty() || is_full_) return false;
  Sequence& sequence = *waiting_.front();
  while (limits_.reuses_prefixes && may_share_next_page(sequence)) {
    const std::optional<Page> page = pages_.share(sequence.prefix, tokens_of(sequence, std::ssize(sequence.pages)));
    if (!page) break;
    sequence.pages.push_back(*page);
    sequence.cached += kPageSize;
  }
  // Samples of one prompt arrive together, and a step's wait saves all but the first its computation.
  const bool gains_by_waiting = is_being_computed(sequence);
  // Without a page to spare for each that runs, it would soon be evicted again.
  is_full_ = !gains_by_waiting && missing_pages(sequence) + std::ssize(running_) > pages_.available();
  if (gains_by_waiting || is_full_) {
    release(sequence);
    return false;
  }
  statistics_.reused_tokens += sequence.cached;
  running_.splice(running_.end(), waiting_, sequence.place);
  return true;
}

bool Scheduler::make_room(const Sequence& sequence) {
  while (missing_pages(sequence) > pages_.available()) {
    Sequence& youngest = *running_.back();
    waiting_.splice(waiting_.begin(), running_, youngest.place);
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
    const std::shared_ptr<Sequence> sequence =
        step.parts.empty() ? running_.front() : *std::next(step.parts.back().sequence->place);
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
  if (std::ranges::count(request.stop, successor) != 0 || completes_stop_string(sequence, successor)) {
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
