#include "llm/pages.hpp"

#include <algorithm>
#include <utility>

namespace isobit::llm {

Pages::Pages(std::int64_t count) : entries_(count) {
  for (Page page = 0; page < count; ++page) entries_[page].place = unheld_.insert(unheld_.end(), page);
}

Pages::Key Pages::key_of(Prefix prefix, Tokens tokens) {
  Key key{prefix, {}};
  std::ranges::copy(tokens, key.second.begin());
  return key;
}

void Pages::hold(Page page) {
  if (entries_[page].holders++ == 0) held_.splice(held_.end(), unheld_, entries_[page].place);
}

Page Pages::take() {
  const Page page = unheld_.front();
  if (std::exchange(entries_[page].prefix, 0) != 0) index_.erase(entries_[page].key);
  hold(page);
  return page;
}

void Pages::release(Page page) {
  Entry& entry = entries_[page];
  if (--entry.holders == 0) unheld_.splice(entry.prefix == 0 ? unheld_.begin() : unheld_.end(), held_, entry.place);
}

std::optional<Page> Pages::share(Prefix& prefix, Tokens tokens) {
  const auto found = index_.find(key_of(prefix, tokens));
  if (found == index_.end()) return std::nullopt;
  hold(found->second);
  prefix = entries_[found->second].prefix;
  return found->second;
}

void Pages::publish(Page page, Prefix& prefix, Tokens tokens) {
  // An earlier page with these tokens has the same bits, and stands for this one.
  const auto [key, is_new] = index_.try_emplace(key_of(prefix, tokens), page);
  if (is_new) {
    entries_[page].prefix = ++latest_;
    entries_[page].key = key;
  }
  prefix = entries_[key->second].prefix;
}

}  // namespace isobit::llm
