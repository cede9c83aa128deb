// Attention with the bits of the GPU's kernels: a running softmax over blocks of keys, and both sums as on tensor
// cores.
#include "math/attention.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/attention_mask.hpp"
#include "cpu/narrow_products.hpp"

namespace isobit::cpu {
namespace {

using math::u16;
using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

constexpr std::int64_t kQueries = 32;
constexpr std::int64_t kLargestBlock = 128;
/// The four lanes that share a row on the GPU each total two keys of every eight.
constexpr std::size_t kLanes = 4;

struct RunningRow {
  float largest = math::minus_infinity(), offset = math::minus_infinity();
  std::array<float, kLanes> totals{};
  /// Of the segments before this one.
  float earlier_offset = math::minus_infinity();
};

struct Workspace {
  std::array<float, kQueries * kLargestBlock> scores, biases;
  std::array<u16, kQueries * kLargestBlock> weights;
  std::array<RunningRow, kQueries> running;
  std::array<const void*, kQueries> rows;
};

/// One thread's work on some queries of one batch entry.
template <class Weights>
class QueryTile {
 public:
  QueryTile(const schedule::Attention& attention, const AttentionMask& mask, const Isa& isa, const Tile& tile,
            const Invocation& invocation, Worker& worker)
      : attention_(attention),
        mask_(mask),
        isa_(isa),
        tile_(tile),
        invocation_(invocation),
        worker_(worker),
        units_(Weights::units(scale_of(attention, tile, invocation), static_cast<float>(attention.cap))),
        width_(tile.columns),
        stride_(width_ + 1),
        space_(*worker.results.get<Workspace>(1)),
        packed_(worker.operands.get<u16>(2 * kLargestBlock * std::max(attention.depth, stride_))),
        sums_(worker.sums.get<float>(2 * kQueries * stride_)),
        earlier_(sums_ + kQueries * stride_) {
    space_.running.fill({});
    std::fill_n(sums_, 2 * kQueries * stride_, 0.0F);
  }

  Rows run() {
    const ir::AttentionOrder& order = attention_.order;
    const std::int64_t keys = attention_.keys.evaluate(invocation_.symbols);
    const std::int64_t origin = mask_.first_key(tile_, invocation_);
    for (first_ = origin - round_up(origin, order.key_block); first_ < keys; first_ += order.key_block) {
      if (order.segment != 0 && first_ > origin && (first_ - origin) % order.segment == 0) close_segment();
      poll_interrupt();
      absent_ = std::max<std::int64_t>(-first_, 0);
      count_ = std::min(order.key_block, keys - first_);
      Tile block = tile_;
      block.index[kColumnIndex] = first_ + absent_;
      block.columns = count_ - absent_;
      const unsigned flags = mask_.survey(block, invocation_);
      if ((flags & ir::kSomeVisible) == 0) continue;
      space_.biases.fill(0);
      if ((flags & ir::kSomeBiased) != 0)
        mask_.read(block, &space_.biases[absent_], kLargestBlock, invocation_, worker_);
      score();
      for (std::int64_t row = 0; row < tile_.rows; ++row) weigh(row);
      add_values();
    }
    close_segment();
    const bool zero_if_empty = attention_.nan_guard || attention_.empty_guard || keys == 0;
    for (std::int64_t row = 0; row < tile_.rows; ++row) {
      const float total = earlier_[row * stride_ + width_];
      for (float& sum : std::span(earlier_ + row * stride_, width_))
        sum = math::normalised(sum, total, 1 / total, zero_if_empty, attention_.nan_guard);
    }
    return {earlier_, stride_};
  }

 private:
  [[nodiscard]] const u16* row_of(const schedule::Operand& operand, std::int64_t row) const {
    return static_cast<const u16*>(invocation_.slots[operand.slot]) +
           operand.offset.evaluate(invocation_.symbols, tile_.index) +
           row * operand.strides[0].evaluate(invocation_.symbols);
  }

  [[nodiscard]] ir::TensorCoreRule rule() const {
    return ir::tensor_core_rule(attention_.order.architecture, attention_.dtype).value();
  }

  [[nodiscard]] bool is_hidden(std::int64_t row, std::int64_t key) const {
    return key < absent_ ||
           (attention_.order.hides_masked_keys && space_.biases[row * kLargestBlock + key] == math::minus_infinity());
  }

  void score() {
    for (std::int64_t key = 0; key < count_; ++key) {
      const u16* k = row_of(attention_.k, first_ + std::max(key, absent_));
      for (std::int64_t d = 0; d < attention_.depth; ++d) packed_[d * kLargestBlock + key] = k[d];
    }
    for (std::int64_t row = 0; row < tile_.rows; ++row)
      space_.rows[row] = row_of(attention_.q, tile_.index[kRowIndex] + row);
    space_.scores.fill(0);
    isa_.narrow->accumulate({space_.rows.data(), packed_, space_.scores.data(), tile_.rows, count_, 1, attention_.depth,
                             kLargestBlock, kLargestBlock},
                            rule(), 0);
  }

  void weigh(std::int64_t row) {
    RunningRow& running = space_.running[row];
    const std::span scores(&space_.scores[row * kLargestBlock], count_);
    for (std::int64_t key = 0; key < count_; ++key) {
      float product = scores[key] * units_.factor;
      if (attention_.cap != 0) product = math::coarse::tanh(product);
      scores[key] = is_hidden(row, key) ? math::minus_infinity()
                                        : Weights::score(product, space_.biases[row * kLargestBlock + key], units_);
      running.largest = math::max(running.largest, scores[key]);
    }
    const math::Origin origin = Weights::origin(running.largest, units_);
    const float correction = math::softmax_correction<Weights>(running.offset, origin.offset);
    running.offset = origin.offset;
    for (float& sum : std::span(sums_ + row * stride_, stride_)) sum *= correction;
    for (float& total : running.totals) total *= correction;
    for (std::size_t key = 0; key < scores.size(); ++key) {
      scores[key] = math::softmax_weight<Weights>(scores[key], origin);
      running.totals.at(key / 2 % kLanes) += scores[key];
    }
    isa_.store(attention_.dtype)(&space_.weights[row * kLargestBlock], 1, scores.data(), count_);
  }

  /// After the values comes a column of ones, which totals the rounded weights.
  void add_values() {
    const float one = 1;
    const u16 exponent = attention_.dtype == DType::f16 ? 0x7c00 : 0x7f80;
    bool finite = true;
    std::fill_n(packed_, absent_ * stride_, 0);
    for (std::int64_t key = absent_; key < count_; ++key) {
      const std::span values(row_of(attention_.v, first_ + key), width_);
      finite = finite && std::ranges::none_of(values, [&](u16 value) { return (value & exponent) == exponent; });
      std::ranges::copy(values, packed_ + key * stride_);
      isa_.store(attention_.dtype)(packed_ + key * stride_ + width_, 1, &one, 1);
    }
    for (std::int64_t row = 0; row < tile_.rows; ++row) space_.rows[row] = &space_.weights[row * kLargestBlock];
    if (finite) return multiply_values(packed_, 0, tile_.rows);
    // A weight of 0 would not hide them.
    u16* seen = packed_ + count_ * stride_;
    for (std::int64_t row = 0; row < tile_.rows; ++row) {
      std::copy_n(packed_, count_ * stride_, seen);
      for (std::int64_t key = 0; key < count_; ++key) {
        if (is_hidden(row, key)) std::fill_n(seen + key * stride_, width_, 0);
      }
      multiply_values(seen, row, 1);
    }
  }

  void multiply_values(const u16* values, std::int64_t first_row, std::int64_t rows) {
    isa_.narrow->accumulate(
        {&space_.rows[first_row], values, sums_ + first_row * stride_, rows, stride_, 1, count_, stride_, stride_},
        rule(), 0);
  }

  /// Merging with nothing changes no bit, so every segment is merged alike.
  void close_segment() {
    for (std::int64_t row = 0; row < tile_.rows; ++row) {
      RunningRow& running = space_.running[row];
      float* sums = sums_ + row * stride_;
      if (!attention_.order.totals_by_product)
        sums[width_] = (running.totals[0] + running.totals[1]) + (running.totals[2] + running.totals[3]);
      const math::SegmentMerge merge = math::merge_segments<Weights>(running.earlier_offset, running.offset);
      for (std::int64_t i = 0; i < stride_; ++i)
        earlier_[row * stride_ + i] = math::merged(earlier_[row * stride_ + i], std::exchange(sums[i], 0), merge);
      running = {.earlier_offset = merge.offset};
    }
  }

  const schedule::Attention& attention_;
  const AttentionMask& mask_;
  const Isa& isa_;
  const Tile& tile_;
  const Invocation& invocation_;
  Worker& worker_;
  math::ScoreUnits units_;
  std::int64_t width_, stride_;
  Workspace& space_;
  u16* packed_;
  float *sums_, *earlier_;
  /// The present block has `count_` places from key `first_`, of which the first `absent_` lie before key 0.
  std::int64_t first_ = 0, absent_ = 0, count_ = 0;
};

class Attention : public Kernel {
 public:
  Attention(const schedule::Kernel& kernel, const KernelOptions& options)
      : kernel_(kernel),
        attention_(kernel.as<schedule::Attention>()),
        isa_(options.isa),
        mask_(attention_, options),
        epilogue_(kernel, schedule::stores_of(kernel), {kRowIndex, kColumnIndex}, options) {}

  void run(const Invocation& invocation) const override {
    const std::int64_t queries = kernel_.extents[kRowIndex].evaluate(invocation.symbols);
    const std::int64_t blocks = ceil_div(queries, kQueries);
    invocation.pool.run(
        kernel_.extents[kBatchIndex].evaluate(invocation.symbols) * blocks, [&](std::int64_t task, int number) {
          Tile tile{.columns = kernel_.extents[kColumnIndex].bounds().high};
          tile.index[kBatchIndex] = task / blocks;
          tile.index[kRowIndex] = task % blocks * kQueries;
          tile.rows = std::min(kQueries, queries - tile.index[kRowIndex]);
          Worker& worker = invocation.workers[number];
          const auto run_with = [&]<class Weights>(Weights) {
            return QueryTile<Weights>(attention_, mask_, isa_, tile, invocation, worker).run();
          };
          const ir::AttentionOrder& order = attention_.order;
          const Rows results = !order.binary_weights                     ? run_with(math::NaturalWeights())
                               : ir::has_hopper_exp2(order.architecture) ? run_with(math::BinaryWeights())
                                                                         : run_with(math::PolynomialWeights());
          epilogue_.run_epilogue(tile, results, invocation, worker);
        });
  }

 private:
  const schedule::Kernel& kernel_;
  const schedule::Attention& attention_;
  const Isa& isa_;
  AttentionMask mask_;
  TileProgram epilogue_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_hopper_attention(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Attention>(kernel, options);
}

}  // namespace isobit::cpu
