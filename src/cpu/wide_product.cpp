// A reduction that is a product of matrices of float64 or of integers. It has the bits of any other, but shares each
// load among many sums.
#include <bit>

#include "cpu/tile_program.hpp"
#include "cpu/tiling.hpp"

namespace isobit::cpu {
namespace {

using schedule::Instruction;

/// The last three indices are the rows, the columns and the terms.
template <class T>
class WideProduct : public Kernel {
 public:
  WideProduct(const schedule::Kernel& kernel, const KernelOptions& options, int sum, const Instruction& a,
              const Instruction& b)
      : kernel_(kernel),
        options_(options),
        term_(static_cast<int>(kernel.extents.size()) - 1),
        axes_{term_ - 2, term_ - 1},
        sum_(sum),
        dtype_(a.dtype),
        a_{a.slot, Grid(a.offset, {axes_.row, term_})},
        b_{b.slot, Grid(b.offset, {term_, axes_.column})},
        stores_(kernel, schedule::stores_of(kernel), axes_, options) {}

  void run(const Invocation& invocation) const override {
    Tiling tiling(std::span(kernel_.extents).first(term_), invocation.symbols);
    const std::int64_t columns = tiling.cut(axes_.column, std::min(TreeBlock::kColumns, options_.tile_size));
    tiling.cut(axes_.row, std::min(TreeBlock::kRows, options_.tile_size / columns));
    invocation.pool.run(tiling.count(), [&](std::int64_t number, int worker) {
      Tile tile = tiling.start_of(number);
      tile.rows = tiling.length(tile, axes_.row);
      tile.columns = tiling.length(tile, axes_.column);
      Rows* given = invocation.workers[worker].pointers.get<Rows>(std::ssize(kernel_.program));
      given[sum_] = {sums(tile, invocation, invocation.workers[worker]), TreeBlock::kRowPitch};
      stores_.run(tile, invocation, invocation.workers[worker], given);
    });
  }

 private:
  struct Factor {
    int slot;
    Grid offset;
  };

  void pack(const Factor& factor, const Tile& tile, const Invocation& invocation, T* to, std::int64_t pitch) const {
    const auto [first, steps] = factor.offset.plane(tile, invocation.symbols);
    const auto size = static_cast<std::int64_t>(size_of(dtype_));
    const char* from = static_cast<const char*>(invocation.slots[factor.slot]) + first * size;
    const LoadLoop load = options_.isa.load(dtype_);
    for (std::int64_t row = 0; row < tile.rows; ++row)
      load(to + row * pitch, from + row * steps.row * size, steps.column, tile.columns);
  }

  const T* sums(Tile tile, const Invocation& invocation, Worker& worker) const {
    constexpr std::int64_t kLeaf = TreeBlock::kLeaf, kTerms = TreeBlock::kTerms;
    constexpr std::int64_t kRowPitch = TreeBlock::kRowPitch, kTermPitch = TreeBlock::kTermPitch;
    const std::int64_t length = kernel_.extents.back().evaluate(invocation.symbols);
    const auto leaves = static_cast<std::uint64_t>(ceil_div(length, kLeaf));
    const auto levels = static_cast<int>(std::bit_width(leaves));
    auto* a = worker.operands.get<T>(TreeBlock::kRows * kTermPitch + kTerms * kRowPitch);
    T* b = a + TreeBlock::kRows * kTermPitch;
    auto* subtrees = worker.results.get<T>((levels + 1) * TreeBlock::kLevelPitch);
    for (std::int64_t& first = tile.index[term_]; first < length; first += kTerms) {
      poll_interrupt();
      const std::int64_t terms = std::min(kTerms, length - first), padded = round_up(terms, kLeaf);
      pack(a_, {tile.index, tile.rows, terms}, invocation, a, kTermPitch);
      pack(b_, {tile.index, terms, tile.columns}, invocation, b, kRowPitch);
      // The missing terms are -0, which changes no sum.
      for (std::int64_t row = 0; row < tile.rows; ++row)
        std::fill_n(a + row * kTermPitch + terms, padded - terms, -T{0});
      std::fill(b + terms * kRowPitch, b + padded * kRowPitch, T{0});
      options_.isa.grow_trees({a, b, subtrees, tile.rows, tile.columns, first / kLeaf, padded / kLeaf}, dtype_);
    }
    T* totals = subtrees + levels * TreeBlock::kLevelPitch;
    std::fill_n(totals, tile.rows * kRowPitch, T{0});
    for (int level = 0; level < levels; ++level) {
      for (std::int64_t row = 0; (leaves >> level & 1U) != 0 && row < tile.rows; ++row) {
        const T* subtree = subtrees + level * TreeBlock::kLevelPitch + row * kRowPitch;
        for (std::int64_t i = 0; i < tile.columns; ++i) totals[row * kRowPitch + i] += subtree[i];
      }
    }
    return totals;
  }

  const schedule::Kernel& kernel_;
  KernelOptions options_;
  int term_;
  TileAxes axes_;
  int sum_;
  DType dtype_;
  Factor a_, b_;
  TileProgram stores_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_wide_product(const schedule::Kernel& kernel, const KernelOptions& options) {
  const int term = static_cast<int>(kernel.extents.size()) - 1;
  const std::vector<int> sums = schedule::instructions_of(kernel, Instruction::Kind::reduce);
  if (term < 2 || sums.size() != 1 || !schedule::reduction_stores(kernel, true).empty()) return nullptr;
  const Instruction& sum = kernel.program[sums[0]];
  const Instruction& product = kernel.program[sum.operands[0]];
  if (sum.fn != ir::Fn::add || product.kind != Instruction::Kind::map || product.fn != ir::Fn::mul) return nullptr;
  // Integer products need not wrap one by one if their sum is cast to their type.
  const bool wraps =
      is_integer(product.dtype) && std::ranges::all_of(kernel.program, [&](const Instruction& reader) {
        return product.dtype == sum.dtype || std::ranges::count(reader.operands, sums[0]) == 0 ||
               (reader.kind == Instruction::Kind::map && reader.fn == ir::Fn::cast && reader.dtype == product.dtype);
      });
  if (sum.dtype != DType::f64 && !wraps) return nullptr;
  const auto is_shared_along = [](const Instruction& factor, int index) {
    return factor.kind == Instruction::Kind::load && factor.operands.empty() && factor.guards.empty() &&
           !factor.offset.uses_index(index);
  };
  for (const int side : {0, 1}) {
    const Instruction &a = kernel.program[product.operands[side]], &b = kernel.program[product.operands[1 - side]];
    if (!is_shared_along(a, term - 1) || !is_shared_along(b, term - 2)) continue;
    if (!Grid(a.offset, {term - 2, term}).is_affine() || !Grid(b.offset, {term, term - 1}).is_affine()) continue;
    if (wraps) return std::make_unique<WideProduct<std::uint64_t>>(kernel, options, sums[0], a, b);
    return std::make_unique<WideProduct<double>>(kernel, options, sums[0], a, b);
  }
  return nullptr;
}

}  // namespace isobit::cpu
