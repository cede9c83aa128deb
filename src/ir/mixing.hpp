// Whether a graph's result for one sample can depend on the other samples of its batch.
#pragma once

#include <cstdint>

#include "ir/graph.hpp"

namespace isobit::ir {

struct Mixing {
  enum class Verdict : std::uint8_t {
    /// Proved: entry i of each output's first axis depends on entry i of the inputs alone, and not on their number.
    apart,
    /// No node combines samples, but one cannot be followed, such as a loop or a lookup along the batch.
    undecided,
    /// A node combines samples, or a sample's random numbers depend on its place.
    mixed,
  };
  Verdict verdict = Verdict::apart;
  /// The first node that gave this verdict, as a position in Graph::origins, or -1.
  int origin = -1;
};

/// Of a canonical graph. The samples lie along the first axis of every input and output.
Mixing find_mixing(const Graph& graph);

}  // namespace isobit::ir
