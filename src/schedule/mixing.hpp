// Whether a graph's result for one sample can depend on the other samples of its batch.
#pragma once

#include <cstdint>

#include "ir/graph.hpp"

namespace isobit::schedule {

struct Mixing {
  enum class Verdict : std::uint8_t {
    /// Proved: entry i of each output's first axis depends on entry i of the inputs alone, and not on their number.
    apart,
    /// No node combines samples, but one cannot be followed, such as a loop or a lookup in other samples.
    undecided,
    /// A node combines samples, or a sample's random numbers depend on its place.
    mixed,
  };
  Verdict verdict = Verdict::apart;
  /// The first node that gave this verdict, as a position in Graph::origins, or -1.
  int origin = -1;
};

/// Of a canonical graph. The samples lie along the first axis of every input and output.
Mixing find_mixing(const ir::Graph& graph);

}  // namespace isobit::schedule
