// The attributes of each primitive. ir/builder.hpp says what they mean, and ir/attributes.cpp how they are stored.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.hpp"
#include "ir/numerics.hpp"

namespace isobit::ir {
namespace attr {

/// Among the graph's inputs, or among the results of a control node or a plugin.
struct Position {
  std::int64_t index = 0;
};

struct Permute {
  /// The axis of the input that each axis comes from.
  Ints order{};
};

struct Slice {
  Ints steps{};
};

struct Window {
  std::int64_t axis = 0, stride = 1, dilation = 1;
};

struct Concat {
  std::int64_t axis = 0;
};

struct Copy {
  /// Each row starts at a multiple of this many elements.
  std::int64_t row_alignment = 1;
};

struct Reduce {
  Ints axes{};
};

struct Scan {
  ScanOrder order{};
};

struct Sort {
  bool descending = false;
};

struct Fft {
  bool inverse = false;
};

struct Matmul {
  SumOrder order{};
};

struct Conv {
  SumOrder order{};
  TermOrder terms = TermOrder::undecided;
  std::int64_t groups = 1;
  /// By spatial axis.
  Ints strides{}, dilations{};
};

struct Attention {
  AttentionOrder order{};
  double scale = 1;
  /// If not 0, scaled scores become cap * tanh(score / cap).
  double cap = 0;
  /// A row gives zeros if its weights are NaN, or only if all its scores are -inf.
  bool nan_guard = false, empty_guard = false;
};

struct Measure {
  std::int64_t symbol = 0;
};

struct Control {
  bool is_loop = false;
  /// Those that stand for the sizes of its results.
  Ints symbols{};
  /// A loop without a condition. The number of its turns comes before the other sizes in the node.
  bool is_counted = false;
  /// This many of a loop's results, the first ones, hold the body's outputs of all turns.
  std::int64_t stacked = 0;
};

struct LayerNorm {
  Ints axes{};
  double epsilon = 0;
};

struct BatchNorm {
  double epsilon = 0;
};

}  // namespace attr

using OpAttributes =
    std::variant<std::monostate, attr::Position, attr::Permute, attr::Slice, attr::Window, attr::Concat, attr::Copy,
                 attr::Reduce, attr::Scan, attr::Sort, attr::Fft, attr::Matmul, attr::Conv, attr::Attention,
                 attr::Measure, attr::Control, attr::LayerNorm, attr::BatchNorm>;

/// Attributes as files and hashes take them.
struct FlatAttributes {
  /// Those of format 1, by position.
  Ints ints;
  std::vector<double> reals;
  /// Later ones, unless they have their default. A real is given by its bits.
  std::map<std::string, std::int64_t> named;

  /// Reals are compared by their bits.
  bool operator==(const FlatAttributes& other) const;
};

FlatAttributes flatten(const OpAttributes& attributes);
/// Fills the alternative that `attributes` holds. Throws if `flat` does not fit it.
void unflatten(const FlatAttributes& flat, OpAttributes& attributes);

/// " axis=1 stride=2"
std::string to_string(const OpAttributes& attributes);

}  // namespace isobit::ir
