// Shape arithmetic: finds the elements of small integer tensors as formulas over the graph's sizes.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ops/value.hpp"

namespace isobit::ops {

/// Computes a tensor, if it depends on no input.
using ConstantEvaluator = std::function<std::optional<Tensor>(Value)>;

/// The elements of an integer or bool tensor in row-major order, if they follow from constants and sizes alone.
/// `evaluate`, if given, is asked about the parts that are no shape arithmetic.
///
/// A symbolic size is taken to fit int32, and to be exact in float32, where a model casts it to these types.
std::optional<Shape> known_integers(Value x, const ConstantEvaluator& evaluate = {});

/// x as one node if it is shape arithmetic, and otherwise x.
Value fold_sizes(Value x);

/// An integer tensor of one element as a size. One that depends on data is measured, which splits the run.
Expr to_size(Value x, const std::string& name, Bounds bounds = {0, kLargestSize});

/// 1 where `value` is above zero, and otherwise 0.
Expr is_positive(const Expr& value);

}  // namespace isobit::ops
