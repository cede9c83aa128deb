// The CPU's inner loops. isa.cpp is compiled once per instruction set, and all of them give the same bits.
//
// Code under kernels/cpu uses no inline function from elsewhere that is not forced inline: the linker could
// otherwise pick an AVX-512 copy of it for a CPU that has none.
#pragma once

#include <cstdint>

#include "ir/function.hpp"
#include "isobit/tensor.hpp"

namespace isobit::cpu {

/// Rows of adjacent values. A stride of 0 repeats one row.
struct Rows {
  const void* data;
  std::int64_t stride;  // in elements
};

/// Writes rows × columns results, densely. They may replace an operand of the same size and layout.
using MapLoop = void (*)(void* result, const Rows* operands, std::int64_t rows, std::int64_t columns);
/// Converts between stored elements, `stride` apart, and adjacent values of the compute type.
using LoadLoop = void (*)(void* values, const void* memory, std::int64_t stride, std::int64_t count);
using StoreLoop = void (*)(void* memory, std::int64_t stride, const void* values, std::int64_t count);
/// Combines `count` >= 1 adjacent values as a balanced tree. `scratch` has room for count + 1 values.
using TreeLoop = void (*)(void* result, const void* values, std::int64_t count, void* scratch);

/// A block of a product: result[row][column] = Σ over taps, then channels.
struct ProductBlock {
  const void* const* a;  // [tap][row]: the adjacent channels
  const void* b;         // [tap][channel][column]
  float* result;
  std::int64_t rows, columns, taps, channels, b_stride, result_stride;
};

struct Isa {
  const char* name;
  /// The columns that `multiply` takes at most. It may read and write all of them.
  std::int64_t panel_width;
  /// `operand` is the operands' compute type. The result is not rounded, except by a cast, to `result`.
  MapLoop (*map)(ir::Fn fn, DType operand, DType result);
  /// Repeats one value per row across the columns.
  MapLoop (*spread)(DType dtype);
  LoadLoop (*load)(DType dtype);
  StoreLoop (*store)(DType dtype);
  TreeLoop (*tree)(ir::Fn fn, DType dtype);
  /// float32 operands, summed in chains of FMAs.
  void (*multiply)(const ProductBlock&);
  /// 16-bit operands, added to what `result` holds as Hopper's tensor cores do.
  void (*accumulate_like_hopper)(const ProductBlock&, DType dtype);
};

extern const Isa kPortable, kAvx2, kAvx512;

}  // namespace isobit::cpu
