// What scheduling produces and a back end runs: kernels over buffers. No choice recorded here can change a bit.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::schedule {

struct Buffer {
  enum class Kind : std::uint8_t { input, output, constant, temporary, result };

  Kind kind;
  DType dtype;
  Expr elements;
  /// The position among the graph's inputs or outputs, or among a control step's results.
  int port = -1;
  Tensor data{};  // of a constant
  /// The kernels that touch it first and last.
  int first = -1, last = -1;
};

/// One step of a scalar program. Its value has the compute type of `dtype`, and is already rounded to `dtype`.
struct Instruction {
  enum class Kind : std::uint8_t {
    literal,      // `value`
    position,     // the value of `offset`
    accumulator,  // the result of the kernel's product or attention: float32, or int32 if the sum is exact
    load,         // buffer `slot` at `offset`, plus operand 0 if there is one; 0 unless the guards hold
    map,          // `fn` of the operands
    choose,       // operand 0 if the guards hold, else operand 1
    reduce,       // `fn` of operand 0 over the last index, as a balanced tree; a float sum ends by adding +0;
                  // `value` stands in for missing terms
    store,        // writes operand 0 to buffer `slot` at `offset`, if the guards hold; an operand 1 is added to the
                  // offset, and nothing is written if it is negative
  };

  Kind kind;
  DType dtype;
  ir::Fn fn = ir::Fn::cast;
  std::vector<int> operands{};
  int slot = -1;
  Expr offset{};
  /// They hold if none is negative.
  std::vector<Expr> guards{};
  Tensor value{};
};

using Program = std::vector<Instruction>;

/// The indices of a product's or an attention's program.
enum MatrixIndex : std::uint8_t { kBatchIndex, kRowIndex, kColumnIndex };

/// A strided operand. Its offset may depend on kBatchIndex in any way.
struct Operand {
  int slot = -1;
  Expr offset{};
  Shape strides{};
};

/// result[batch, row, column] = Σ over taps, then channels, of a[batch, pixel(row, tap), channel] * b[…].
/// A row is an image and a position in `out_space`. A matmul has no spatial axis, and so one tap; the batch of a
/// convolution is its groups.
struct Contraction {
  ir::SumOrder order{};
  /// Of both operands. But b is signed where a is an unsigned quantised integer.
  DType dtype = DType::f32;
  Expr images, channels;
  Shape in_space, out_space, padding;
  Ints taps, strides, dilations;
  /// Its strides are the image's, then the spatial ones. Channels are adjacent.
  Operand a;
  /// Packed as schedule/traits.hpp describes.
  int b = -1;
  /// All groups are one batch entry. Each column reads the group of `channels` that holds its own number.
  bool depthwise = false;
  /// If `bits` is not 0, b holds codes of that size. Each block of `length` has a scale and a zero point in the slot
  /// `parameters`. ir/weight_blocks.hpp says what they mean, and schedule/weight_blocks.hpp how they lie.
  struct Blocks {
    std::int64_t bits = 0, length = 0;
    int parameters = -1;
  } blocks;

  [[nodiscard]] std::int64_t tap_count() const {
    std::int64_t count = 1;
    for (const std::int64_t size : taps) count *= size;
    return count;
  }
};

struct Kernel;

/// The rows of the result are the queries. q, k and v have a row stride and adjacent columns. Those of an FMA sum are
/// float32, whatever `dtype` says.
struct Attention : ir::attr::Attention {
  DType dtype = DType::f16;
  Expr keys;
  std::int64_t depth = 0;
  Operand q, k, v;
  /// If there is a bias: a reduction over the batch, the queries and the keys whose last instruction has it as its
  /// terms. Its slots are the attention's. With order.hides_masked_keys, a bias of -inf hides its key.
  std::shared_ptr<const Kernel> bias;
  /// As in ir::AttentionInputs.
  std::optional<Operand> first_key, survey, open_scale;
};

/// Extents: tokens, sequences. Buffers: the operands, then the result. The stage `segments` has the sums of each
/// segment before the result, and `merge` has just those two.
struct PagedAttention : ir::attr::Attention {
  enum class Stage : std::uint8_t { whole, segments, merge };
  enum Slot : std::uint8_t { kQueries, kKeys, kValues, kTable, kStarts, kPasts };
  DType dtype = DType::f16;
  std::int64_t heads = 0, shared_heads = 0, depth = 0, page_size = 0, window = 0;
  Expr pages, table_width;
  /// Their batch is the page, and their strides are those of a key and a head.
  Operand keys, values;
  Stage stage = Stage::whole;
  /// Of the longest sequence that the table can hold.
  Expr segments = 1;
};

/// Runs the program at every index.
struct Pointwise {};

/// The same, but what does not vary with the last index runs once for all its values.
struct Reduction {};

/// Extents: rows, length. Buffers: x, result. schedule/stages.hpp describes the stages, here and below.
struct Scan {
  enum class Stage : std::uint8_t { whole, tile_totals, tiles };

  DType dtype;
  ir::Fn fn;
  ir::ScanOrder order{};
  Stage stage = Stage::whole;
};

/// Extents: rows, length. Buffers: x, and the first `wanted` positions of each row.
struct Sort {
  enum class Stage : std::uint8_t { whole, select_in_pieces, select, count_digits, move_by_digit };

  DType dtype;
  bool descending;
  Expr wanted;
  Stage stage = Stage::whole;
  Expr pieces = 1;
  int digit = 0;
};

/// Extents: batch, rows, boxes, the width of the result. Buffers: the operands, with floats in float32, then the
/// result.
struct Suppress {
  /// Dense, unless the back end takes any strides. Its slot is not set.
  Operand scores{};
};

/// Extents: those of the result. Buffers: x, images, bins, result.
struct PoolBins {
  DType dtype;
  ir::Fn fn;
  Expr images, rows, columns;  // of x
};

/// Extents: rows, length. Buffers: x, result.
struct Fft {
  enum class Stage : std::uint8_t { whole, tables, rows };

  bool is_complex, inverse;
  Stage stage = Stage::whole;
};

/// Extents: updates, run length, then the indexed sizes. Buffers: data, updates, indices…, result, which may be data.
struct Scatter {
  DType dtype;
  ir::Fn fn;
};

/// Gives a symbol the value of its one buffer.
struct Measure {
  std::int64_t symbol;
  Expr least, greatest;
};

struct Plan;

/// A branch or a loop. Buffers: the arguments, then the results that are read. A counted loop has all its results, and
/// then a spare for each carried one: a turn reads one of the two and writes the other.
struct Control {
  bool is_loop;
  std::vector<Shape> argument_shapes, result_shapes;
  /// Those in `result_shapes` that it finds.
  Ints symbols;
  std::vector<std::shared_ptr<const Plan>> bodies;
  /// This many of a loop's results, the first ones, hold the body's outputs of all turns.
  std::size_t stacked = 0;
  /// The turns of a counted loop, which reads no condition and finds no size.
  std::optional<Expr> count{};
};

/// Buffers: the arguments, then all the results.
struct PluginStep {
  std::shared_ptr<const ir::PluginCall> call;
  std::vector<Shape> argument_shapes, result_shapes;
};

struct Kernel {
  /// Names the alternatives of `work`, in their order.
  enum class Kind : std::uint8_t {
    pointwise,
    reduction,
    contraction,
    attention,
    paged_attention,
    scan,
    sort,
    suppress,
    pool_bins,
    fft,
    scatter,
    measure,
    control,
    plugin
  };

  std::variant<Pointwise, Reduction, Contraction, Attention, PagedAttention, Scan, Sort, Suppress, PoolBins, Fft,
               Scatter, Measure, Control, PluginStep>
      work;
  /// The plan's buffers, by slot.
  std::vector<int> buffers;
  /// The range of each index, outermost first. A product or an attention has a batch, rows and columns.
  Shape extents;
  /// Of a pointwise kernel or a reduction; or the epilogue of a product or an attention.
  Program program;
  /// The model's nodes that it computes, as positions in Plan::origins.
  std::vector<int> origins;

  [[nodiscard]] Kind kind() const { return static_cast<Kind>(work.index()); }
  template <class Work>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<Work>(work);
  }
  template <class Work>
  [[nodiscard]] const Work& as() const {
    return std::get<Work>(work);
  }
  /// The host takes these steps, between stretches of kernels that the back end runs.
  [[nodiscard]] bool is_host_step() const { return is<Measure>() || is<Control>() || is<PluginStep>(); }
};

std::string_view name_of(Kernel::Kind kind);

/// The host waits for such a step's condition or size, and can lay out memory only up to it until then.
inline bool finds_sizes(const Kernel& kernel) {
  return kernel.is<Measure>() || (kernel.is<Control>() && !kernel.as<Control>().count);
}
/// The symbols whose values a host step finds.
Ints symbols_defined_by(const Kernel& kernel);
/// Of a control step or a plugin; none for other kernels.
std::span<const Shape> argument_shapes(const Kernel& kernel);

struct PortPlan {
  std::string name;
  DType dtype;
  Shape shape;
  int buffer;
};

/// An output that replaces an input between runs, by their positions. If the plan gives both the same buffer, it writes
/// only what changes.
struct StatePair {
  std::size_t input, output;
};

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<PortPlan> inputs, outputs;
  std::vector<std::string> symbols;
  std::vector<ir::Requirement> requirements;
  std::vector<ir::Origin> origins;
  /// Of a counted loop's body: the symbol that numbers the turn, or else -1. No size depends on it. A stacked output's
  /// buffer is that of all turns, and each writes its own slice.
  int turn = -1;
  /// Of a loop's body: this many kernels, the first ones, give the same in each turn that has the same sizes.
  int invariant_kernels = 0;
};

/// Sets each buffer's `first` and `last` from the kernels.
void find_lifetimes(Plan& plan);

/// The buffers, and each kernel with its program.
std::string to_string(const Plan& plan);

/// A kernel's sizes, for people.
std::string shape_text(const Kernel& kernel, std::span<const std::int64_t> symbols);

/// For each instruction, a mask of the indices on which its value depends.
std::vector<std::uint32_t> index_masks(const Kernel& kernel);

/// The positions of a kernel's instructions of one kind.
std::vector<int> instructions_of(const Kernel& kernel, Instruction::Kind kind);
inline std::vector<int> stores_of(const Kernel& kernel) { return instructions_of(kernel, Instruction::Kind::store); }
/// A reduction's stores that run at each position, or those that run once per row.
std::vector<int> reduction_stores(const Kernel& kernel, bool at_each_position);

/// Marks the instructions that `roots` need. It does not look behind a reduction that is not itself a root.
std::vector<bool> needed_for(const Program& program, const std::vector<int>& roots);

/// Whether a reduction's loads run along the reduced axis, rather than along the last axis that it keeps.
bool reduces_adjacent_elements(const Kernel& kernel);

}  // namespace isobit::schedule
