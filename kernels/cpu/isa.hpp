// The CPU's inner loops. The sources here are compiled once per instruction set, and all of them give the same bits.
//
// Code under kernels/cpu uses no inline function from elsewhere that is not forced inline: the linker could
// otherwise pick an AVX-512 copy of it for a CPU that has none.
#pragma once

#include <cstdint>

#include "ir/function.hpp"
#include "isobit/tensor.hpp"

namespace isobit::cpu {

/// In float32 values.
constexpr int kWidestVector = 16;
/// The most rows of a product that are in registers at once.
constexpr int kMostTileRows = 8;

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
/// Combines each row, or each column, as a balanced tree. There is at least one of each. `scratch` has room for all
/// the terms and kWidestVector more.
using TreeLoop = void (*)(void* results, Rows terms, std::int64_t rows, std::int64_t columns, void* scratch);

/// The distances between neighbours in a plane, in elements.
struct Steps {
  std::int64_t row, column;
};

/// Element (row, column) lies at starts[row] + offsets[column], or nowhere if either is kNowhere.
struct Places {
  static constexpr std::int64_t kNowhere = INT64_MIN;

  const std::int64_t *starts, *offsets;
};

/// How a gather reads one vector of columns from each row.
struct GatherPlan {
  enum class Kind : std::uint8_t {
    nowhere,
    adjacent,  // from `least` on
    near,      // within the `span` elements from `least` on, which two vectors hold
    far,       // `span` counts the lanes that read nothing
  };

  std::int64_t least;
  std::int32_t span;
  Kind kind;
  /// Each column's distance from `least`, or -1 if it lies nowhere.
  std::int8_t picks[kWidestVector];
};

/// Turns indices along an axis into offsets. Negative ones count from the end, and the others are clamped.
struct Wrapping {
  std::int64_t size, stride;
  /// The offsets are added to `earlier`, if that has data.
  Rows indices, earlier;
};

/// Sums or maxima of adjacent elements, as balanced trees. There are 3 taps at a step of 1 or 2; or 2, 4 or 8 at a step
/// of as many, none of which is absent. With 3 taps there may also be 3 lines, whose results are combined in order.
struct Windows {
  ir::Fn fn;
  std::int64_t taps, step, lines;
  /// Tap `t` of column `i` is data[starts[line][row] + i * step + t] if `i` is in [begin[t], end[t]), as in TileMemory.
  const float* data;
  const std::int64_t* starts[3];
  std::int64_t begin[3], end[3];
  float absent;
};

/// For each row, the balanced tree over a function of `x - centre`.
struct CentredSums {
  enum class Term : std::uint8_t { square, exp, exp_unless_zero };

  Term term;
  Rows x;
  const float* centres;
  std::int64_t rows, columns;
  /// If not null, it gets the terms of `exp`.
  float* kept;
  std::int64_t kept_stride;
  /// If not null, `exp_unless_zero` adds each row's number of zeros to it.
  std::int64_t* zeros;
  /// Memory of the same shape that is fetched into the cache meanwhile.
  Rows target;
  /// `scratch` is as in TreeLoop.
  float *results, *scratch;
};

/// Up to one run of terms in each column. The earlier totals of the three levels are by column, and `runs` is updated.
struct ScanRun {
  const float* x;
  float* result;
  std::int64_t stride, rows, columns;
  float* runs;
  const float *groups, *tiles;
};

/// See vector_program.hpp.
struct VectorProgram;

/// A block of a product: result[row][column] = Σ over taps, then channels.
struct ProductBlock {
  const void* const* a;  // [tap][row]: the adjacent channels
  const void* b;         // [tap][channel][column]
  float* result;
  std::int64_t rows, columns, taps, channels, b_stride, result_stride;
};

/// Element (row, column) is rows[row * row_step][column * column_step]. Each step is 0 or 1, and a row whose
/// column_step is 0 is as wide as a panel.
struct RowTable {
  float* const* rows;
  std::int64_t row_step, column_step;
};

/// A step that finished sums take while they are in registers.
struct Finish {
  enum class Kind : std::uint8_t {
    add,       // operand 0
    multiply,  // by operand 0
    at_least,  // the first element of operand 0, which is neither zero nor NaN
    at_most,   // likewise
    keep,      // the sum as it is now
    multiply_kept,
    rectify,  // max(sum, +0)
    call,     // `loop`; an operand without rows is the sum, and the others do not vary with the row
    store,    // to operand 0
  };

  Kind kind;
  RowTable operands[3];
  MapLoop loop;
};

/// What a float32 product needs besides its block. The block's `result` only carries totals from one chain to the
/// next, and has room for whole vectors. So has `b`, unless it is float32 and narrower than one. After the table `a`
/// come kMostTileRows more entries.
struct ProductWork {
  /// As in ir::SumOrder.
  std::int64_t chain_length;
  /// Ascending, up to the block's rows. Within each group, a tap whose rows are all null is skipped.
  const std::int64_t* group_ends;
  /// As in schedule::Contraction.
  bool depthwise;
  /// Of a depthwise product: a bit for each tap, modulo 64, that reads pixels which no earlier row has read.
  std::uint64_t leading_taps;
  /// The block's first column.
  std::int64_t column;
  const Finish* finish;
  std::int64_t steps;
  /// Memory that is fetched into the cache meanwhile.
  const void* upcoming;
  std::int64_t upcoming_bytes;
  /// With 16 bits, `widened` has room for one chain of `b` in float32.
  DType b_type = DType::f32;
  float* widened = nullptr;
  /// If not 0, a depthwise product's taps come in lines of this many. Within a group and a line, the next tap of each
  /// row is then this tap of the next row.
  std::int64_t sliding_taps = 0;
  /// The block's `result` already holds totals, to which its own chains are added.
  bool has_totals = false;
};

/// The next terms of a block of a product of float64 or of integers, whose sums are balanced trees. A leaf is a subtree
/// of kLeaf terms. Each sum has one unfinished subtree for each bit that is set in the number of its leaves so far.
struct TreeBlock {
  static constexpr std::int64_t kLeaf = 8, kRows = 32, kColumns = 128, kTerms = 64;
  /// The gaps keep rows from sharing cache sets.
  static constexpr std::int64_t kTermPitch = kTerms + 8, kRowPitch = kColumns + 8, kLevelPitch = kRows * kRowPitch + 8;

  const void* a;   // [row][term]
  const void* b;   // [term][column]
  void* subtrees;  // [bit][row][column]
  std::int64_t rows, columns, earlier_leaves, leaves;
};

/// Rows of q kᵀ. Each has room for whole vectors.
struct Scores {
  float* data;
  std::int64_t rows, keys, stride;
  float scale;
  /// It may have no data.
  Rows bias;
  /// Whether a bias of -inf hides any score.
  bool hides;
  /// A row's weights are zeros if all its scores are -inf, or if they would be NaN for another reason.
  bool zero_if_empty, zero_if_nan;
  /// Room for one row.
  float* scratch;
};

constexpr std::int64_t kNoWinner = -1, kSeveralWinners = -2;

/// See narrow_products.hpp.
struct NarrowProducts;
/// See sparse_product.hpp.
struct SparseProduct;

struct Isa {
  const char* name;
  /// The float32 values in a vector, and the most columns that `multiply` takes.
  std::int64_t lanes, panel_width;
  /// `operand` is the operands' compute type, or bool. The result is not rounded, except by a cast, to `result`.
  /// In all these loops the value of a bool is a float32, 0 or 1.
  MapLoop (*map)(ir::Fn fn, DType operand, DType result);
  /// Repeats one value per row across the columns.
  MapLoop (*spread)(DType dtype);
  LoadLoop (*load)(DType dtype);
  StoreLoop (*store)(DType dtype);
  void (*run_vectors)(const VectorProgram&);
  TreeLoop (*tree)(ir::Fn fn, DType dtype, bool along_rows);
  void (*sum_centred)(const CentredSums&);
  /// The position of the one element that is `best` or NaN; or kNoWinner, or kSeveralWinners.
  std::int64_t (*find_winner)(const float* x, float best, std::int64_t count);
  void (*copy)(float* to, Steps to_steps, const float* from, Steps from_steps, std::int64_t rows, std::int64_t columns);
  void (*wrap)(std::int64_t* offsets, const Wrapping&, std::int64_t rows, std::int64_t columns);
  /// Writes a plan for each vector of columns.
  void (*plan_gather)(GatherPlan* plans, const std::int64_t* offsets, std::int64_t columns);
  /// Writes rows × columns elements densely. Those that lie nowhere are 0.
  void (*gather)(float* to, const float* from, Places places, const GatherPlan* plans, std::int64_t rows,
                 std::int64_t columns);
  void (*slide)(float* to, const Windows&, std::int64_t rows, std::int64_t columns);
  void (*sum_run)(const ScanRun&);
  /// float32 operands, summed in chains of FMAs.
  void (*multiply)(const ProductBlock&, const ProductWork&);
  void (*grow_trees)(const TreeBlock&, DType dtype);
  /// Replaces scores by attention's weights.
  void (*softmax)(const Scores&);
  const NarrowProducts* narrow;
  /// Null where it would gain nothing.
  void (*multiply_sparse)(const SparseProduct&) = nullptr;
};

extern const Isa kPortable, kAvx2, kAvx512;
extern const NarrowProducts kPortableProducts, kAvx2Products, kAvx512Products, kAvx512VnniProducts;

}  // namespace isobit::cpu
