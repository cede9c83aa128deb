// Reads a program of ATen operators into a graph of primitives.
#pragma once

#include <string>
#include <vector>

#include "aten/call.hpp"
#include "aten/program.hpp"
#include "ir/graph.hpp"
#include "isobit/isobit.hpp"

namespace isobit::aten {

struct Model {
  ir::Graph graph;
  /// What the variables' ranges make of the inputs that have any.
  Profile profile;
};

/// Copies the weights. Throws Error on a step that `refusals` has a reason against.
Model read(const Program& program, bool check_indices = false);

/// Translates a step whose operator is the caller's own; nothing for any other.
using OwnOperators = std::function<std::optional<Value>(const Call&)>;
/// The middle of read(), for a caller that defines the inputs and the outputs itself. If it `borrows`, large weights
/// are not copied, and their constants have no owner. Only an engine for a GPU may be built from those.
void read_steps(Scope& scope, const Program& program, const OwnOperators& own = {}, bool borrows = false);

/// For each step, why it cannot be read, or nothing. Steps are tried one by one, so the program needs no inputs,
/// outputs or weights. A step whose result would differ from PyTorch's in type or shape is refused.
std::vector<std::string> refusals(const Program& program);

/// The overloads that can be read with at least some arguments.
std::vector<std::string> operator_names();

}  // namespace isobit::aten
