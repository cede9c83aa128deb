// The limits on a model, which docs/production.md lists. They stop a small file from taking all time or memory.
#pragma once

#include <cstdint>

#include "base/text.hpp"

namespace isobit {

struct Limit {
  std::int64_t most;
  std::string_view what, remedy;

  /// Throws if `count` is past the limit. A double holds any product of sizes.
  void check(double count) const {
    if (count > static_cast<double>(most)) fail("the model is past the limit of {} {}. {}", most, what, remedy);
  }
};

constexpr std::string_view kSplitTheModel = "Split it into several models, or check that the file is not damaged.";

constexpr Limit kNodeLimit{1 << 18, "nodes", kSplitTheModel};
constexpr Limit kExpandedNodeLimit{kNodeLimit.most, "nodes after its functions and loops are expanded", kSplitTheModel};
constexpr Limit kTensorLimit{1 << 18, "stored tensors", kSplitTheModel};
constexpr Limit kEntryLimit{1 << 21, "names, attributes and other entries", kSplitTheModel};
constexpr Limit kPrimitiveLimit{1 << 18, "primitives", kSplitTheModel};
constexpr Limit kNestingLimit{64, "levels of nesting", "Flatten it, and check it for a function that calls itself."};
constexpr Limit kElementLimit{std::int64_t{1} << 48, "elements in a tensor", "Check the sizes in it and its inputs."};
constexpr Limit kComputedConstantLimit{std::int64_t{1} << 32, "bytes of constants that it computes rather than stores",
                                       "Store them as weights, or pass them as inputs."};

}  // namespace isobit
