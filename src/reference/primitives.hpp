// The primitives on arrays, as ir/builder.hpp defines them. Operands have been checked, and floats are not rounded.
#pragma once

#include <optional>
#include <span>

#include "ir/graph.hpp"
#include "reference/array.hpp"

namespace isobit::reference {

/// Operands of the first one's rank broadcast to its shape.
Array map(ir::Fn fn, const Arrays& operands, DType dtype);
Array pad(Array x, const Ints& before, const Ints& shape, Cell fill);
Array concat(const Arrays& parts, std::size_t axis, const Ints& shape);
Array gather(const Array& data, std::span<const Array> indices, const Ints& shape);
/// With `round_each`, a float is rounded to its type after every update.
Array scatter(const Array& data, const Array& updates, std::span<const Array> indices, ir::Fn fn, bool round_each);
Array reduce(ir::Fn fn, const Array& x, const Ints& axes, DType dtype);
Array scan(ir::Fn fn, const Array& x);
Array sort(const Array& x, bool descending);
/// With `round_each`, overlaps are found in float32.
Array suppress(const Arrays& operands, const Ints& shape, bool round_each);
Array pool_bins(ir::Fn fn, const Arrays& operands, const Ints& shape);
Array fft(const Array& x, bool inverse);

Array matmul(const Array& a, const Array& b);
Array conv(const Array& x, const Array& filter, const ir::ConvGeometry& geometry, const Ints& padding,
           const Ints& shape);

Array softmax(const Array& x);
Array attention(const Arrays& operands, const ir::attr::Attention& attributes);
Array paged_attention(const Arrays& operands, const ir::attr::Attention& attributes, std::int64_t window);
Array layer_norm(const Arrays& operands, const Ints& axes, double epsilon);
Array batch_norm(const Arrays& operands, double epsilon);

}  // namespace isobit::reference
