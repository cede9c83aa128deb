#include "check/shrink.hpp"

#include <algorithm>
#include <numeric>
#include <set>

namespace isobit::check {
namespace {

/// A fault that needs a fusion shows only with the nodes before the suspect.
constexpr int kRingsAroundSuspect = 4;

Nodes with_producers(const Nodes& nodes, const std::vector<Nodes>& producers) {
  std::set<int> all(nodes.begin(), nodes.end());
  for (const int node : nodes) all.insert(producers[node].begin(), producers[node].end());
  return {all.begin(), all.end()};
}

}  // namespace

// Delta debugging: leave out runs of nodes, and halve their length when none can go.
Nodes shrink(const std::vector<Nodes>& producers, std::optional<int> suspect,
             const std::function<bool(const Nodes&)>& fails) {
  Nodes kept(producers.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::set<Nodes> tried{kept, {}};
  const auto take_if_it_fails = [&](const Nodes& part) {
    if (!tried.insert(part).second || !fails(part)) return false;
    kept = part;
    return true;
  };
  Nodes around = suspect ? Nodes{*suspect} : Nodes{};
  for (int ring = 0; ring < kRingsAroundSuspect && !take_if_it_fails(around); ++ring)
    around = with_producers(around, producers);

  for (std::ptrdiff_t length = (std::ssize(kept) + 1) / 2; length > 0;) {
    bool shrank = false;
    // The end goes first, since an early part needs no tensor from a run.
    for (std::ptrdiff_t end = std::ssize(kept); end > 0 && !shrank; end -= length) {
      Nodes part = kept;
      part.erase(part.begin() + std::max<std::ptrdiff_t>(end - length, 0), part.begin() + end);
      shrank = take_if_it_fails(part);
    }
    length = shrank ? std::min(length, (std::ssize(kept) + 1) / 2) : length == 1 ? 0 : (length + 1) / 2;
  }
  return kept;
}

}  // namespace isobit::check
