#include "cpu/vector_program.hpp"

#include "base/tensor.hpp"
#include "cpu/halves.hpp"
#include "cpu/parts.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {

using Kind = VectorOperand::Kind;
using Op = VectorInstruction::Op;

/// The accumulator and an operand must fit the registers.
constexpr int kBlockVectors = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;

ISOBIT_FN Vector flag(IntVector holds) { return holds ? splat(1) : Vector{}; }

/// As math::round.
ISOBIT_FN Vector rounded(Vector x) {
#ifdef __AVX512F__
  return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return Vector{math::round(x[0]), math::round(x[1]), math::round(x[2]), math::round(x[3])};
#endif
}

/// Fills `rows` rows of a slot, each `width` long, with the tile's elements from (row, column) on.
[[gnu::noinline]] void decode(const VectorInstruction& instruction, const VectorProgram& program, i64 row, i64 rows,
                              i64 column, i64 width) {
  const TileMemory& from = program.memory[instruction.x.index];
  const i64 begin = from.begin > column ? from.begin : column;
  const i64 end = from.end < column + width ? from.end : column + width;
  float* to = program.slots + i64{instruction.y.index} * kSlotSize;
  for (const i64 stop = row + rows; row < stop; ++row, to += width) {
    const bool is_there = begin < end && from.starts[row] != Places::kNowhere;
    if (!is_there || end - begin < width) {
      for (i64 i = 0; i < width; i += kLanes) store(to + i, splat(instruction.x.value));
    }
    if (!is_there) continue;
    const i64 first = from.starts[row] + begin * from.step;
    instruction.load(to + begin - column, static_cast<const char*>(from.data) + first * instruction.element_bytes,
                     from.step, end - begin);
  }
}

[[gnu::noinline]] void encode(const VectorInstruction& instruction, const VectorProgram& program, const float* values,
                              i64 row, i64 rows, i64 column, i64 width) {
  const TileMemory& to = program.memory[instruction.x.index];
  const i64 count = program.columns - column < width ? program.columns - column : width;
  for (const i64 stop = row + rows; row < stop; ++row, values += width)
    instruction.store(static_cast<char*>(to.data) + (row * to.stride + column) * instruction.element_bytes, 1, values,
                      count);
}

template <int kRows, int kVectors>
class Block {
 public:
  static constexpr i64 kWidth = i64{kVectors} * kLanes;

  [[gnu::always_inline]] Block(const VectorProgram& program, i64 row, i64 column)
      : program_(program), row_(row), column_(column), last_(part_between(column + kWidth - kLanes, program.columns)) {}

  [[gnu::always_inline]] void run(const VectorInstruction& instruction) {
    if (instruction.op >= Op::call) return move(instruction);
    Vectors x;
    if (instruction.x.kind >= Kind::clipped) {
      read_clipped(instruction.x, x);
    } else {
      read(instruction.x, x);
    }
    if (instruction.op < Op::fma) return combine(instruction.op, x);
    Vectors y;
    read(instruction.y, y);
    combine(instruction.op, x, y);
  }

 private:
  using Vectors = Vector[kRows * kVectors];

#define ISOBIT_EACH ISOBIT_UNROLL for (int i = 0; i < kRows * kVectors; ++i)
#define ISOBIT_CASE(name, value) \
  case Op::name: ISOBIT_EACH a_[i] = value; return;

  [[gnu::always_inline]] void combine(Op op, const Vectors& x) {
    switch (op) {
      ISOBIT_CASE(read, x[i])
      ISOBIT_CASE(add, a_[i] + x[i])
      ISOBIT_CASE(sub, a_[i] - x[i])
      ISOBIT_CASE(sub_from, x[i] - a_[i])
      ISOBIT_CASE(mul, a_[i] * x[i])
      ISOBIT_CASE(div, a_[i] / x[i])
      ISOBIT_CASE(div_into, x[i] / a_[i])
      ISOBIT_CASE(min, minimum(a_[i], x[i]))
      ISOBIT_CASE(max, maximum(a_[i], x[i]))
      ISOBIT_CASE(rectify, rectified(a_[i]))
      ISOBIT_CASE(round, rounded(a_[i]))
      ISOBIT_CASE(round_to_f16, from_f16(nearest_f16(a_[i])))
      ISOBIT_CASE(round_to_bf16, rounded_to_bf16(a_[i]))
      ISOBIT_CASE(round_to_qint8, rounded_to_codes<math::QInt8>(a_[i]))
      ISOBIT_CASE(round_to_quint8, rounded_to_codes<math::QUInt8>(a_[i]))
      ISOBIT_CASE(equal, flag(a_[i] == x[i]))
      ISOBIT_CASE(unequal, flag(a_[i] != x[i]))
      ISOBIT_CASE(less, flag(a_[i] < x[i]))
      ISOBIT_CASE(greater, flag(a_[i] > x[i]))
      ISOBIT_CASE(less_equal, flag(a_[i] <= x[i]))
      ISOBIT_CASE(greater_equal, flag(a_[i] >= x[i]))
      default: __builtin_unreachable();
    }
  }

  [[gnu::always_inline]] void combine(Op op, const Vectors& x, const Vectors& y) {
    switch (op) {
      ISOBIT_CASE(fma, multiply_add(a_[i], x[i], y[i]))
      ISOBIT_CASE(add_product, multiply_add(x[i], y[i], a_[i]))
      ISOBIT_CASE(choose, a_[i] != 0 ? x[i] : y[i])
      ISOBIT_CASE(keep_if, x[i] != 0 ? a_[i] : y[i])
      ISOBIT_CASE(keep_unless, x[i] != 0 ? y[i] : a_[i])
      default: __builtin_unreachable();
    }
  }

  /// No vector stays in a register across a call.
  [[gnu::always_inline]] void move(const VectorInstruction& instruction) {
    if (instruction.op == Op::write) return write(instruction.x);
    if (instruction.op == Op::fetch) return fetch(program_.memory[instruction.x.index]);
    if (instruction.op == Op::decode && decode_whole(instruction)) return;
    if (instruction.op == Op::encode && encode_whole(instruction)) return;
    alignas(64) float values[kRows * kWidth];
    ISOBIT_EACH store(values + i * kLanes, a_[i]);
    if (instruction.op == Op::call) {
      const Rows operand{values, 0};
      instruction.loop(values, &operand, 1, kRows * kWidth);
    } else if (instruction.op == Op::encode) {
      encode(instruction, program_, values, row_, kRows, column_, kWidth);
    } else {
      decode(instruction, program_, row_, kRows, column_, kWidth);
    }
    ISOBIT_EACH a_[i] = load(values + i * kLanes);
  }

  [[gnu::always_inline]] void fetch(const TileMemory& from) const {
    ISOBIT_EACH {
      const i64 place = (row_ + i / kVectors) * from.stride + column_ + i % kVectors * kLanes + from.step;
      if (i % kVectors * kLanes % 16 == 0) __builtin_prefetch(static_cast<const float*>(from.data) + place, 0, 2);
    }
  }

  /// The usual conversions need no call. Returns whether it is one of them.
  [[gnu::always_inline]] bool decode_whole(const VectorInstruction& instruction) const {
    const TileMemory& from = program_.memory[instruction.x.index];
    bool is_whole = from.step == 1 && from.begin <= column_ && from.end >= column_ + kWidth;
    ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) is_whole = is_whole && from.starts[row_ + r] != Places::kNowhere;
    if (!is_whole) return false;
    float* const to = slot(instruction.y);
    const auto convert = [&]<class Element>(Element) __attribute__((always_inline)) {
      ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
        const auto* row = static_cast<const typename Element::Stored*>(from.data) + (from.starts[row_ + r] + column_);
        ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v)
            store(to + r * kWidth + v * kLanes, load_as<Element>(row + v * kLanes));
      }
      return true;
    };
    if (instruction.dtype == DType::f16) return convert(math::F16{});
    if (instruction.dtype == DType::bf16) return convert(math::BF16{});
    if (instruction.dtype == kQInt8) return convert(math::QInt8{});
    if (instruction.dtype == kQUInt8) return convert(math::QUInt8{});
    return instruction.dtype == DType::boolean && convert(math::Bool{});
  }

  [[gnu::always_inline]] bool encode_whole(const VectorInstruction& instruction) const {
    if (column_ + kWidth > program_.columns) return false;
    const TileMemory to = program_.memory[instruction.x.index];
    const auto convert = [&]<class Element>(Element) __attribute__((always_inline)) {
      ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) store_codes<Element, kVectors>(
          static_cast<char*>(to.data) + (row_ + r) * to.stride + column_, a_ + r * kVectors);
      return true;
    };
    if (instruction.dtype == kQInt8) return convert(math::QInt8{});
    return instruction.dtype == kQUInt8 && convert(math::QUInt8{});
  }

  [[nodiscard, gnu::always_inline]] float* slot(const VectorOperand& operand) const {
    return program_.slots + i64{operand.index} * kSlotSize;
  }

  [[gnu::always_inline]] void read_row(const float* memory, Vector* x) const {
    ISOBIT_UNROLL for (int v = 0; v + 1 < kVectors; ++v) x[v] = load(memory + v * kLanes);
    x[kVectors - 1] = last_.load(memory + kWidth - kLanes);
  }

  [[gnu::always_inline]] void read(const VectorOperand& operand, Vectors& x) const {
    if (operand.kind >= Kind::scalar) {
      const i64 stride = program_.memory[operand.index].stride;
      const float* first = static_cast<const float*>(program_.memory[operand.index].data) + row_ * stride;
      if (operand.kind == Kind::scalar) {
        ISOBIT_EACH x[i] = splat(first[i / kVectors * stride]);
      } else {
        ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) read_row(first + r * stride + column_, x + r * kVectors);
      }
    } else if (operand.kind == Kind::literal) {
      ISOBIT_EACH x[i] = splat(operand.value);
    } else if (operand.kind == Kind::slot) {
      ISOBIT_EACH x[i] = load(slot(operand) + i * kLanes);
    } else {
      ISOBIT_EACH x[i] = a_[i];
    }
  }

  [[gnu::always_inline]] void read_clipped(const VectorOperand& operand, Vectors& x) const {
    const TileMemory& from = program_.memory[operand.index];
    const Vector absent = splat(operand.value);
    const auto begin = static_cast<int>(from.begin - column_), end = static_cast<int>(from.end - column_);
    const auto for_each_row = [&](i64 step, auto read_one) __attribute__((always_inline)) {
      ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
        const i64 start = from.starts[row_ + r];
        if (start == Places::kNowhere) {
          ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) x[r * kVectors + v] = absent;
        } else {
          read_one(static_cast<const float*>(from.data) + (start + column_ * step), x + r * kVectors);
        }
      }
    };
    if (operand.kind == Kind::evens) {
      for_each_row(2, [&](const float* memory, Vector* row) __attribute__((always_inline)) {
        ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
          row[v] = evens(load_within(memory, 2 * v * kLanes, 2 * begin, 2 * end - 1, absent),
                         load_within(memory, (2 * v + 1) * kLanes, 2 * begin, 2 * end - 1, absent));
        }
      });
    } else if (begin <= 0 && (end >= kWidth || from.end == program_.columns)) {
      for_each_row(1, [&](const float* memory, Vector* row) __attribute__((always_inline)) { read_row(memory, row); });
    } else {
      for_each_row(1, [&](const float* memory, Vector* row) __attribute__((always_inline)) {
        ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load_within(memory, v * kLanes, begin, end, absent);
      });
    }
  }

  [[gnu::always_inline]] void write(const VectorOperand& operand) const {
    if (operand.kind == Kind::slot) {
      float* const to = slot(operand);
      ISOBIT_EACH store(to + i * kLanes, a_[i]);
      return;
    }
    const i64 stride = program_.memory[operand.index].stride;
    float* const first = static_cast<float*>(program_.memory[operand.index].data) + row_ * stride + column_;
    // A masked store would hold up the next load, which a small block has no time for.
    const bool is_whole = kRows == 1 && column_ + kWidth <= program_.columns;
    ISOBIT_EACH {
      float* const to = first + i / kVectors * stride + i % kVectors * kLanes;
      i % kVectors + 1 < kVectors || is_whole ? store(to, a_[i]) : last_.store(to, a_[i]);
    }
  }

#undef ISOBIT_CASE
#undef ISOBIT_EACH

  const VectorProgram& program_;
  i64 row_, column_;
  Part last_;
  Vectors a_ = {};
};

/// The blocks of a rectangle whose height and width they divide, but for part of its last vector.
template <int kRows, int kVectors>
[[gnu::noinline, gnu::flatten]] void run_blocks(const VectorProgram& given, i64 row, i64 end_row, i64 first_column,
                                                i64 end_column) {
  const VectorProgram program = given;
  for (; row < end_row; row += kRows) {
    for (i64 column = first_column; column < end_column; column += i64{kVectors} * kLanes) {
      Block<kRows, kVectors> block(program, row, column);
      for (const VectorInstruction* next = program.begin; next != program.end; ++next) block.run(*next);
    }
  }
}

/// The columns from `column` on, which take at most kVectors. A narrow block takes several rows.
template <int kVectors = kBlockVectors>
ISOBIT_FN void run_last_columns(const VectorProgram& program, i64 row, i64 end_row, i64 column) {
  if constexpr (kVectors > 1) {
    if (program.columns - column <= i64{kVectors - 1} * kLanes)
      return run_last_columns<kVectors - 1>(program, row, end_row, column);
  }
  constexpr int kRows = kBlockVectors / kVectors;
  const i64 whole = row + (end_row - row) / kRows * kRows;
  if (row < whole) run_blocks<kRows, kVectors>(program, row, whole, column, program.columns);
  if (whole < end_row) run_blocks<1, kVectors>(program, whole, end_row, column, program.columns);
}

}  // namespace

void ISOBIT_PARTS::run_vectors(const VectorProgram& program) {
  constexpr i64 kWidth = i64{kBlockVectors} * kLanes;
  // Few enough that their ends are still in the cache, and enough for the tallest block.
  constexpr i64 kRowsAtOnce = kBlockVectors;
  const i64 whole = program.columns / kWidth * kWidth;
  if (whole == 0) return run_last_columns(program, 0, program.rows, 0);
  for (i64 row = 0; row < program.rows; row += kRowsAtOnce) {
    const i64 end = row + kRowsAtOnce < program.rows ? row + kRowsAtOnce : program.rows;
    run_blocks<1, kBlockVectors>(program, row, end, 0, whole);
    if (whole < program.columns) run_last_columns(program, row, end, whole);
  }
}

}  // namespace isobit::cpu
