// Several float32 instructions of a scalar program, run on a few vectors at a time while those stay in registers.
//
// It is a machine with one accumulator, which holds a block of vectors. Choosing an operation costs less than applying
// it to a block, and nothing but the operands and the results goes through memory.
#pragma once

#include "cpu/isa.hpp"

namespace isobit::cpu {

/// The floats in a slot, which holds one block.
constexpr int kSlotSize = 8 * kWidestVector;

/// Where an operand lies in one tile.
struct TileMemory {
  void* data;
  /// Between rows, in elements, unless there are `starts`.
  std::int64_t stride;
  /// Column `i` of a row is element starts[row] + i * step. It is absent if that start is Places::kNowhere, or if `i`
  /// is not in [begin, end).
  const std::int64_t* starts;
  std::int64_t step, begin, end;
};

struct VectorOperand {
  enum class Kind : std::uint8_t {
    accumulator,
    slot,
    literal,  // `value`
    scalar,   // one for each row
    dense,    // rows of adjacent columns
    clipped,  // the same with `starts`; what is absent is `value`
    evens,    // the same with a step of 2
  };

  Kind kind = Kind::accumulator;
  /// Of the slot or the TileMemory.
  int index = 0;
  float value = 0;
};

/// A flag is 0 or 1.
struct VectorInstruction {
  enum class Op : std::uint8_t {
    // The accumulator a becomes:
    read,  // x
    add,
    sub,
    sub_from,  // x - a
    mul,
    div,
    div_into,  // x / a
    min,
    max,
    rectify,  // max(a, +0)
    round,
    round_to_f16,
    round_to_bf16,
    round_to_qint8,
    round_to_quint8,
    equal,
    unequal,
    less,
    greater,
    less_equal,
    greater_equal,
    // The operand y is neither clipped nor evens.
    fma,          // a * x + y
    add_product,  // x * y + a
    choose,       // a ? x : y
    keep_if,      // x ? a : y
    keep_unless,  // x ? y : a
    // These have no operand to read.
    call,    // `loop` of a
    fetch,   // what lies `step` elements after x, which is dense, into the cache
    write,   // a goes to x, which is a slot or dense
    encode,  // a goes to x, which is dense, through `store`
    decode,  // slot y gets x, which has `starts` and any step, through `load`
  };

  Op op;
  VectorOperand x{}, y{};
  MapLoop loop = nullptr;
  LoadLoop load = nullptr;
  StoreLoop store = nullptr;
  /// Of the elements that `load` or `store` takes.
  DType dtype = DType::f32;
  int element_bytes = 0;
};

struct VectorProgram {
  const VectorInstruction *begin, *end;
  const TileMemory* memory;
  float* slots;
  std::int64_t rows, columns;
};

}  // namespace isobit::cpu
