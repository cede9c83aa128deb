// Which pages of the cache are in use, and which prefixes the full ones hold.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "llm/ports.hpp"

namespace isobit::llm {

using Token = std::int32_t;
using Page = std::int32_t;
/// Names the tokens from the start of a sequence to the end of a page, and is never used for others. 0 is no tokens.
using Prefix = std::uint64_t;

/// A page that nobody holds keeps its prefix until it is taken again, the least recently used first.
class Pages {
 public:
  using Tokens = std::span<const Token, kPageSize>;

  explicit Pages(std::int64_t count);

  [[nodiscard]] std::int64_t available() const { return std::ssize(unheld_); }
  /// One must be available.
  Page take();
  void release(Page page);

  /// Holds the page that continues `prefix` with `tokens`, if there is one, and moves `prefix` to its end.
  std::optional<Page> share(Prefix& prefix, Tokens tokens);
  /// Offers a full page for that, and moves `prefix` likewise.
  void publish(Page page, Prefix& prefix, Tokens tokens);

 private:
  /// Compared whole, so that no collision of hashes can give a request another's keys.
  using Key = std::pair<Prefix, std::array<Token, kPageSize>>;
  using Index = std::map<Key, Page>;

  struct Entry {
    int holders = 0;
    Prefix prefix = 0;
    /// Valid if there is a prefix.
    Index::iterator key{};
    /// In one of the two lists.
    std::list<Page>::iterator place{};
  };

  static Key key_of(Prefix prefix, Tokens tokens);
  void hold(Page page);

  std::vector<Entry> entries_;
  std::list<Page> unheld_, held_;
  Index index_;
  Prefix latest_ = 0;
};

}  // namespace isobit::llm
