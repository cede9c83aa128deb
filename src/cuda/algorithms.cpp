// The kernels that take whole tensors and have no program. schedule/stages.hpp describes their stages.
#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "cuda/source.hpp"
#include "schedule/indexing.hpp"
#include "schedule/program_writer.hpp"
#include "schedule/stages.hpp"

namespace isobit::cuda {
namespace {

using ir::Fn;
using schedule::Fft;
using schedule::Scan;
using schedule::Sort;

constexpr int kThreads = 256, kMostThreads = 1024;

Source source_for_rows(const Task& task, DType dtype) {
  Source source(task);
  source.add_member(format("using Element = {};", element_name(dtype)));
  source.add_size("rows", task.kernel.extents[0]);
  source.add_size("length", task.kernel.extents[1]);
  return source;
}

void add_combine(Source& source, Fn fn) {
  source.add_member(
      format("static ISOBIT_INLINE Element::Value combine(Element::Value a, Element::Value b) {{ return {}; }}",
             fn == Fn::cast ? "b" : format("math::{}(a, b)", name_of(fn))));
}

Variant generate(const Task& task, const Scan& scan) {
  const Expr &rows = task.kernel.extents[0], &length = task.kernel.extents[1];
  Source source = source_for_rows(task, scan.dtype);
  add_combine(source, scan.fn);
  const Tensor identity = schedule::identity_of(scan.fn, scan.dtype);
  if (scan.fn == Fn::add && is_float(scan.dtype)) set_real(identity, 0, -0.0);
  source.add_method("Element::Value identity()", format("return {};", literal_text(identity)));
  if (scan.order.group == 0)
    return source.finish("scan_chain", {.threads = kThreads, .blocks = ceildiv(rows, kThreads)});
  const Expr team = max(min(ceildiv(length, ir::kScanGroup), kThreads), 1);
  source.add_size("team", team);
  source.add_constant("kFromEnd", scan.order.from_end ? 1 : 0);
  source.add_constant("kWritesTotals", scan.stage == Scan::Stage::tile_totals ? 1 : 0);
  source.add_constant("kReadsTotals", scan.stage == Scan::Stage::tiles ? 1 : 0);
  const Expr blocks = ceildiv(rows, max(floordiv(kThreads, team), 1)) * ceildiv(length, schedule::kScanTile);
  return source.finish("scan", {.threads = kThreads, .blocks = blocks});
}

Variant generate(const Task& task, const Sort& sort) {
  const Expr &rows = task.kernel.extents[0], &length = task.kernel.extents[1];
  Source source = source_for_rows(task, sort.dtype);
  source.add_constant("kDescending", sort.descending ? 1 : 0);
  source.add_size("wanted", sort.wanted);
  const Expr busy_rows = rows * min(sort.wanted, 1);
  if (sort.stage == Sort::Stage::whole) {
    const auto longest = static_cast<std::uint64_t>(std::min(length.bounds().high, schedule::kSortedByOneBlock));
    const int threads = std::max(static_cast<int>(std::bit_ceil(longest)) / 2, kThreads);
    const Expr rows_per_block = max(floordiv(threads, max(length, 1)), 1);
    source.add_size("rows_per_block", rows_per_block);
    return source.finish("sort", {.threads = threads, .blocks = ceildiv(busy_rows, rows_per_block)});
  }
  const Expr pieces = sort.stage == Sort::Stage::select ? 1 : sort.pieces;
  source.add_size("pieces", pieces);
  if (sort.stage == Sort::Stage::select_in_pieces || sort.stage == Sort::Stage::select) {
    source.add_constant("kCapacity", schedule::kSortedByOneBlock);
    source.add_constant("kIsFirst", sort.stage == Sort::Stage::select_in_pieces ? 1 : 0);
    return source.finish("select", {.threads = kMostThreads, .blocks = busy_rows * pieces});
  }
  source.add_constant("kDigit", sort.digit);
  source.add_constant("kCounts", sort.stage == Sort::Stage::count_digits ? 1 : 0);
  return source.finish("radix_sort", {.threads = 2 * kThreads, .blocks = busy_rows * pieces}, 2);
}

Variant generate(const Task& task, const schedule::Suppress& suppress) {
  const Shape& extents = task.kernel.extents;
  Source source(task);
  source.add_size("rows", extents[1]);
  source.add_size("boxes", extents[2]);
  source.add_size("width", extents[3]);
  const schedule::Operand& scores = suppress.scores;
  source.add_method("Index score_at(Index i0, Index row, Index box)",
                    format("return {} + row * {} + box * {};", source.text(scores.offset),
                           source.text(scores.strides[0]), source.text(scores.strides[1])));
  return source.finish("suppress", {.threads = kMostThreads, .blocks = extents[0] * extents[1] * min(extents[3], 1)});
}

Variant generate(const Task& task, const schedule::PoolBins& pool) {
  const Shape& extents = task.kernel.extents;
  const int lanes = schedule::is_multiple(extents[3], 4) ? 4 : 1;
  const Expr steps = product(std::span(extents).first(3)) * floordiv(extents[3], lanes);
  Source source(task);
  source.add_member(format("using Value = {};", value_name(pool.dtype)));
  source.add_constant("kLargest", pool.fn == Fn::max ? 1 : 0);
  source.add_constant("kLanes", lanes);
  source.add_size("steps", steps);
  source.add_size("height", extents[1]);
  source.add_size("width", extents[2]);
  source.add_size("channels", extents[3]);
  source.add_size("images", pool.images);
  source.add_size("rows", pool.rows * min(pool.images, 1));
  source.add_size("columns", pool.columns);
  return source.finish("pool_bins", {.threads = kThreads, .blocks = ceildiv(steps, kThreads)});
}

Variant generate(const Task& task, const Fft& fft) {
  const Expr &rows = task.kernel.extents[0], &length = task.kernel.extents[1];
  Source source = source_for_rows(task, DType::f64);
  source.add_constant("kIsComplex", fft.is_complex ? 1 : 0);
  source.add_constant("kInverse", fft.inverse ? 1 : 0);
  source.add_constant("kFillsTables", fft.stage == Fft::Stage::tables ? 1 : 0);
  source.add_constant("kCapacity", schedule::kTransformedInBlock);
  return source.finish("fft",
                       {.threads = 2 * kThreads, .blocks = min(rows, schedule::kMostTransformBlocks) * min(length, 1)});
}

Variant generate(const Task& task, const schedule::Scatter& scatter) {
  const Expr elements = task.kernel.extents[2] * task.kernel.extents[1];
  Source source = source_for_rows(task, scatter.dtype);
  add_combine(source, scatter.fn);
  source.add_constant("kOverwrites", scatter.fn == Fn::cast ? 1 : 0);
  source.add_size("elements", elements);
  return source.finish("scatter", {.threads = kThreads, .blocks = ceildiv(elements, kThreads)});
}

}  // namespace

std::vector<Candidate> algorithm_candidates(const Task& task) {
  const auto plain = [=] {
    const auto generate_for = [&](const auto& work) -> Variant {
      if constexpr (requires { generate(task, work); }) return generate(task, work);
      fail("internal error: the GPU has no {} kernel.", name_of(task.kernel.kind()));
    };
    return std::visit(generate_for, task.kernel.work);
  };
  return {{"plain", 1, plain}};
}

}  // namespace isobit::cuda
