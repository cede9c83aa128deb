#include "schedule/stages.hpp"

#include <utility>

#include "math/fourier.hpp"

namespace isobit::schedule {
namespace {

/// 1 or 0.
Expr exceeds(const Expr& size, std::int64_t limit) { return min(max(size - limit, 0), 1); }

class Stager {
 public:
  explicit Stager(Plan& plan) : plan_(plan) {}

  void add(Kernel kernel) {
    if (kernel.is<Scan>()) return scan(kernel);
    if (kernel.is<Sort>()) return sort(kernel);
    if (kernel.is<Fft>()) return fft(kernel);
    if (kernel.is<PagedAttention>()) return paged_attention(kernel);
    plan_.kernels.push_back(std::move(kernel));
  }

 private:
  int temporary(DType dtype, const Expr& elements) {
    plan_.buffers.push_back({.kind = Buffer::Kind::temporary, .dtype = dtype, .elements = elements});
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  template <class Work>
  void add_stage(const Kernel& whole, const Work& work, Shape extents, std::vector<int> buffers) {
    Kernel& stage = plan_.kernels.emplace_back(whole);
    stage.work = work;
    stage.extents = std::move(extents);
    stage.buffers = std::move(buffers);
  }

  void scan(const Kernel& kernel) {
    Scan scan = kernel.as<Scan>();
    const Expr& length = kernel.extents[1];
    if (!is_float(scan.dtype) || scan.fn == ir::Fn::min || scan.fn == ir::Fn::max) scan.order = {ir::kScanGroup};
    const Expr is_long = exceeds(length, kScanTile);
    if (scan.order.group == 0 || is_long == 0) return add_stage(kernel, scan, kernel.extents, kernel.buffers);
    const Shape tiles{kernel.extents[0] * is_long, ceildiv(length, kScanTile)};
    const DType wide = compute_type(scan.dtype);
    const int totals = temporary(wide, product(tiles)), scanned = temporary(wide, product(tiles));
    scan.stage = Scan::Stage::tile_totals;
    add_stage(kernel, scan, {tiles[0], length}, {kernel.buffers[0], totals});
    add_stage(kernel, Scan{wide, scan.fn}, tiles, {totals, scanned});
    scan.stage = Scan::Stage::tiles;
    add_stage(kernel, scan, kernel.extents, {kernel.buffers[0], scanned, kernel.buffers[1]});
  }

  void sort(const Kernel& kernel) {
    const Sort& sort = kernel.as<Sort>();
    const Expr &rows = kernel.extents[0], &length = kernel.extents[1];
    const Expr is_long = exceeds(length, kSortedByOneBlock);
    const Expr wants_many = sort.wanted == length ? 1 : exceeds(sort.wanted, kSortedByOneBlock / 2);
    if (is_long != 1) add_stage(kernel, sort, {rows * (1 - is_long), length}, kernel.buffers);
    if (is_long != 0 && wants_many != 1) select(kernel, rows * is_long * (1 - wants_many));
    if (is_long != 0 && wants_many != 0) radix_sort(kernel, rows * is_long * wants_many);
  }

  int items(const Sort& sort, const Expr& count) {
    return temporary(DType::u64, count * (size_of(sort.dtype) == 8 ? 2 : 1));
  }

  /// Enough to fill a GPU, unless that makes them short.
  static Expr pieces_of(const Kernel& kernel, std::int64_t most) {
    constexpr std::int64_t kShortest = 4096, kBusyBlocks = 256;
    const Expr enough = floordiv(kBusyBlocks - 1, max(kernel.extents[0], 1)) + 1;
    return max(min(min(ceildiv(kernel.extents[1], kShortest), enough), most), 1);
  }

  void select(const Kernel& kernel, const Expr& rows) {
    constexpr std::int64_t kMostPieces = 64;
    Sort sort = kernel.as<Sort>();
    sort.pieces = pieces_of(kernel, kMostPieces);
    const int best = items(sort, rows * sort.pieces * sort.wanted);
    sort.stage = Sort::Stage::select_in_pieces;
    add_stage(kernel, sort, {rows, kernel.extents[1]}, {kernel.buffers[0], best});
    sort.stage = Sort::Stage::select;
    add_stage(kernel, sort, {rows, sort.pieces * sort.wanted}, {best, kernel.buffers[1]});
  }

  void radix_sort(const Kernel& kernel, const Expr& rows) {
    constexpr std::int64_t kMostPieces = 128, kDigitValues = 256;
    Sort sort = kernel.as<Sort>();
    sort.pieces = pieces_of(kernel, kMostPieces);
    const Shape extents{rows, kernel.extents[1]};
    const auto digits = static_cast<int>(size_of(sort.dtype));
    const int counts = temporary(DType::u32, rows * sort.pieces * kDigitValues);
    for (int source = kernel.buffers[0]; sort.digit < digits; ++sort.digit) {
      const int target = sort.digit + 1 == digits ? kernel.buffers[1] : items(sort, product(extents));
      sort.stage = Sort::Stage::count_digits;
      add_stage(kernel, sort, extents, {source, counts});
      sort.stage = Sort::Stage::move_by_digit;
      add_stage(kernel, sort, extents, {std::exchange(source, target), counts, target});
    }
  }

  /// The most elements that a row takes while it is transformed.
  static Expr transform_size(const Expr& length) {
    const std::optional<std::int64_t> known = length.constant();
    return known ? Expr(std::int64_t{1} << math::fourier_levels(*known)) : length * math::kFourierWorkPerElement;
  }

  void fft(const Kernel& kernel) {
    Fft fft = kernel.as<Fft>();
    const Expr size = transform_size(kernel.extents[1]);
    const int tables = temporary(DType::f64, kernel.extents[1] * 2 * math::kFourierTablesPerElement);
    const int work = temporary(
        DType::f64, min(kernel.extents[0], kMostTransformBlocks) * size * 2 * exceeds(size, kTransformedInBlock));
    fft.stage = Fft::Stage::tables;
    add_stage(kernel, fft, {min(kernel.extents[0], 1), kernel.extents[1]}, {tables});
    fft.stage = Fft::Stage::rows;
    add_stage(kernel, fft, kernel.extents, {kernel.buffers[0], tables, work, kernel.buffers[1]});
  }

  /// Few tokens would leave most of a GPU idle, so each segment of their keys gets a block.
  void paged_attention(const Kernel& kernel) {
    constexpr std::int64_t kMostTokens = 64;
    PagedAttention attention = kernel.as<PagedAttention>();
    const Expr& tokens = kernel.extents[0];
    const ir::AttentionOrder& order = attention.order;
    if (order.summation == ir::Summation::fma || order.segment == 0 || tokens.bounds().high > kMostTokens)
      return add_stage(kernel, attention, kernel.extents, kernel.buffers);
    attention.segments = ceildiv(attention.table_width * attention.page_size, order.segment);
    const Expr merged = tokens * exceeds(attention.segments, 1);
    const int sums =
        temporary(DType::f32, merged * attention.heads * attention.segments * (attention.depth + kSegmentTotals));
    std::vector<int> buffers = kernel.buffers;
    buffers.insert(buffers.end() - 1, sums);
    attention.stage = PagedAttention::Stage::segments;
    add_stage(kernel, attention, kernel.extents, buffers);
    attention.stage = PagedAttention::Stage::merge;
    if (merged != 0) add_stage(kernel, attention, {merged, kernel.extents[1]}, {sums, buffers.back()});
  }

  Plan& plan_;
};

}  // namespace

Plan in_stages(Plan plan) {
  Stager stager(plan);
  int invariants_left = plan.invariant_kernels;
  for (Kernel& kernel : std::exchange(plan.kernels, {})) {
    stager.add(std::move(kernel));
    if (--invariants_left == 0) plan.invariant_kernels = static_cast<int>(plan.kernels.size());
  }
  find_lifetimes(plan);
  return plan;
}

}  // namespace isobit::schedule
