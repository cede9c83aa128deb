// How views move positions, and where positions lie in memory.
#pragma once

#include <vector>

#include "ir/builder.hpp"

namespace isobit::schedule {

/// A position in a tensor: one expression per axis.
using Index = std::vector<Expr>;

/// Index variables first, first + 1, … over `shape`.
Index index_variables(const Shape& shape, int first = 0);
Expr flatten(const Index& index, const Shape& shape);
Index unflatten(const Expr& flat, const Shape& shape);

Index reshape_index(const Index& index, const Shape& from, const Shape& to);

/// The position in a view's input, of shape `source`, that the view shows at `index`.
Index source_index(const ir::Node& view, const Shape& source, const Index& index);

struct Layout {
  Shape strides;
  Expr start{};
  Expr elements{};

  [[nodiscard]] Expr offset_of(const Index& index) const;
};

/// `order` lists the axes from the outermost in memory. The innermost is padded to a multiple of `alignment`.
Layout dense_layout(const Shape& shape, const Ints& order, std::int64_t alignment = 1);
Ints row_major(int rank);

/// Whether `value` is certainly a multiple of `factor`.
bool is_multiple(const Expr& value, std::int64_t factor);

/// Gives each tensor the order in which its producer writes fastest, judging only by what is upstream. So a graph
/// that is still being built gets the same answers as the finished one.
template <class Nodes>
class Layouts {
 public:
  explicit Layouts(const Nodes& nodes) : nodes_(nodes) {}

  /// Where the elements of `id` lie if it is stored.
  Layout of(ir::Id id);
  /// The offset of an element of `id` within the stored tensor that `id` is, or is a view of.
  Expr offset_in_base(ir::Id id, Index index);

  /// If a tensor's rows are not dense but interleaved: the number of axes before its last that lie within that. Or 0.
  /// The result of a scan lies as its operand does.
  int interleaved_axes(ir::Id id);

 private:
  struct Preference {
    Ints order;
    /// How strongly: the number of products on the longest path to the tensor, or less than 0 for no reason at all.
    int strength;
  };
  Preference prefer(const ir::Node& node) const;

  const Nodes& nodes_;
  std::vector<Preference> preferences_;
};

}  // namespace isobit::schedule
