// A functional graph of PyTorch's ATen operators, as the Python front end describes it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.hpp"

namespace isobit::aten {

/// An argument, or a size.
struct Term {
  enum class Kind : std::uint8_t {
    none,
    flag,          // integer
    integer,       // integer
    real,          // real
    text,          // text; an element type goes by its name
    list,          // items
    tensor,        // integer: a key of Program::tensors
    number,        // integer: the key of a float64 scalar, which stands for a Python float that varies
    variable,      // integer: a position in Program::variables
    formula,       // text: one of + * // % min max; items: its two operands
    real_formula,  // text: one of + - * / **, in float64; items: its two operands
  };

  Kind kind = Kind::none;
  std::int64_t integer = 0;
  double real = 0;
  std::string text{};
  std::vector<Term> items{};
};

/// A size that varies between runs. The first input or result that has it as a dimension defines it.
struct Variable {
  std::string name;
  std::int64_t least, typical, most;
};

/// What PyTorch says that a tensor is.
struct Type {
  DType dtype;
  std::vector<Term> shape;
};

struct Argument {
  std::string name;
  Term value;
  /// It has a default, and differs from it.
  bool is_set = false;
};

constexpr int kUnused = -1;

struct Step {
  std::string name;
  /// With its overload, as in "add.Tensor"; or the name of a plugin.
  std::string op;
  /// All of them, in the order of the operator's schema. A plugin has just its tensors.
  std::vector<Argument> arguments;
  /// Keys of Program::tensors, or kUnused.
  std::vector<int> results;
  /// Only a plugin has this: its other arguments, which it gets as the attribute "call".
  std::optional<std::string> plugin_call{};
  bool keep_fp32 = false;
};

struct Program {
  std::vector<Variable> variables;
  std::map<int, Type> tensors;
  /// Keys of `tensors`. The graph calls them input0, input1, … and output0, output1, …
  std::vector<int> inputs, outputs;
  /// In host memory.
  std::map<int, Tensor> weights;
  std::vector<Step> steps;
};

}  // namespace isobit::aten
