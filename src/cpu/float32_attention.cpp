// Float32 attention, with the bits of a product, a softmax and a product. The scores of a few queries at a time stay
// in the cache between the three.
#include <algorithm>

#include "cpu/epilogue.hpp"
#include "schedule/traits.hpp"

namespace isobit::cpu {
namespace {

using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

/// A whole number of register tiles.
constexpr std::int64_t kQueries = 24;

/// One batch entry of an operand.
struct Matrix {
  const float* data;
  Steps steps;

  [[nodiscard]] const float* row(std::int64_t number) const { return data + number * steps.row; }
};

/// One thread's work on one batch entry, whose keys and values it packs once.
class Head {
 public:
  Head(const schedule::Kernel& kernel, const Isa& isa, const Tile& tile, const Invocation& invocation, Worker& worker)
      : attention_(kernel.as<schedule::Attention>()),
        isa_(isa),
        invocation_(invocation),
        worker_(worker),
        tile_(tile),
        keys_(attention_.keys.evaluate(invocation.symbols)),
        stride_(round_up(keys_, isa.lanes)),
        width_(kernel.extents[kColumnIndex].evaluate(invocation.symbols)),
        q_(matrix_of(attention_.q)) {
    const std::int64_t packed = stride_ * attention_.depth + keys_ * round_up(width_, isa.lanes);
    const std::int64_t biases = std::ssize(attention_.biases);
    packed_keys_ = worker.operands.get<float>(packed + (kQueries * (1 + biases) + 1) * stride_ + kWidestVector);
    packed_values_ = packed_keys_ + stride_ * attention_.depth;
    scores_ = packed_keys_ + packed;
    totals_ = worker.results.get<float>(kQueries * isa.panel_width);
    for (std::int64_t i = 0; i < biases; ++i) biases_.at(i) = matrix_of(attention_.biases[i]);
    const Matrix k = matrix_of(attention_.k);
    pack(packed_keys_, {k.data, {1, k.steps.row}}, attention_.depth, keys_);
    pack(packed_values_, matrix_of(attention_.v), keys_, width_);
  }

  void run(std::int64_t first, std::int64_t queries, const Epilogue& epilogue) {
    tile_.index[kRowIndex] = first;
    tile_.rows = queries;
    score();
    weigh();
    add_values(epilogue);
  }

 private:
  [[nodiscard]] Matrix matrix_of(const schedule::Operand& operand) const {
    const std::span<const std::int64_t> symbols = invocation_.symbols;
    return {static_cast<const float*>(invocation_.slots[operand.slot]) + operand.offset.evaluate(symbols, tile_.index),
            {operand.strides[0].evaluate(symbols), operand.strides[1].evaluate(symbols)}};
  }

  /// Each panel is as wide as its columns, in whole vectors.
  void pack(float* panels, const Matrix& b, std::int64_t depth, std::int64_t columns) const {
    for (std::int64_t first = 0; first < columns; first += isa_.panel_width) {
      const std::int64_t count = std::min(isa_.panel_width, columns - first);
      const std::int64_t width = round_up(count, isa_.lanes);
      if (count < width) std::fill_n(panels + first * depth, depth * width, 0.0F);
      isa_.copy(panels + first * depth, {width, 1}, b.data + first * b.steps.column, b.steps, depth, count);
    }
  }

  [[nodiscard]] ProductBlock block_at(const float* panels, std::int64_t depth, std::int64_t first,
                                      std::int64_t columns) const {
    const std::int64_t count = std::min(isa_.panel_width, columns - first);
    return {rows_.data(), panels + first * depth,      totals_,         tile_.rows, count, 1,
            depth,        round_up(count, isa_.lanes), isa_.panel_width};
  }

  /// Elements of a dense bias from the block's first query on, for a product to fetch. The first product fetches one
  /// bias for this block, and the second the other for the next.
  [[nodiscard]] std::pair<const void*, std::int64_t> part_of_bias(std::size_t which, std::int64_t first,
                                                                  std::int64_t end) const {
    const Matrix& bias = biases_.at(which);
    if (bias.steps.row != keys_ || bias.steps.column != 1) return {scores_, 0};
    return {bias.row(tile_.index[kRowIndex]) + first, (end - first) * sizeof(float)};
  }

  void score() {
    std::array<float*, kQueries> results{};
    for (std::int64_t row = 0; row < tile_.rows; ++row) {
      rows_[row] = q_.row(tile_.index[kRowIndex] + row);
      results[row] = scores_ + row * stride_;
    }
    std::fill(rows_.begin() + tile_.rows, rows_.end(), rows_[0]);
    const Finish store{Finish::Kind::store, {{results.data(), 1, 1}}, nullptr};
    for (std::int64_t first = 0; first < stride_; first += isa_.panel_width) {
      const std::int64_t end = std::min(first + isa_.panel_width, keys_);
      const auto [upcoming, bytes] = part_of_bias(0, first * tile_.rows, end * tile_.rows);
      isa_.multiply(block_at(packed_keys_, attention_.depth, first, stride_),
                    {attention_.order.chain_length, &tile_.rows, false, 0, first, &store, 1, upcoming, bytes});
    }
  }

  void weigh() {
    if (keys_ == 0) return;
    Scores scores{scores_,
                  tile_.rows,
                  keys_,
                  stride_,
                  attention_.scale,
                  {},
                  std::ssize(attention_.biases),
                  attention_.nan_guard,
                  scores_ + kQueries * stride_};
    for (std::int64_t i = 0; i < scores.bias_count; ++i) {
      const Matrix& bias = biases_.at(i);
      scores.biases[i] = {bias.row(tile_.index[kRowIndex]), bias.steps.row};
      if (bias.steps.column == 1) continue;
      float* dense = scores.scratch + stride_ + kWidestVector + i * kQueries * stride_;
      isa_.copy(dense, {stride_, 1}, bias.row(tile_.index[kRowIndex]), bias.steps, tile_.rows, keys_);
      scores.biases[i] = {dense, stride_};
    }
    isa_.softmax(scores);
  }

  void add_values(const Epilogue& epilogue) {
    for (std::int64_t row = 0; row < tile_.rows; ++row) rows_[row] = scores_ + row * stride_;
    const std::span<const Finish> steps = epilogue.steps_for(tile_, nullptr, invocation_, worker_);
    const auto [upcoming, bytes] = part_of_bias(1, kQueries * keys_, 2 * kQueries * keys_);
    for (std::int64_t first = 0; first < width_; first += isa_.panel_width) {
      const ProductBlock block = block_at(packed_values_, keys_, first, width_);
      isa_.multiply(block, {attention_.order.chain_length, &tile_.rows, false, 0, first, steps.data(),
                            std::ssize(steps), upcoming, bytes});
      tile_.index[kColumnIndex] = first;
      tile_.columns = block.columns;
      epilogue.complete(tile_, invocation_, worker_);
    }
  }

  const schedule::Attention& attention_;
  const Isa& isa_;
  const Invocation& invocation_;
  Worker& worker_;
  Tile tile_;
  std::int64_t keys_, stride_, width_;
  Matrix q_;
  std::array<Matrix, 2> biases_{};
  float *packed_keys_, *packed_values_, *scores_, *totals_;
  std::array<const void*, kQueries + kMostTileRows> rows_{};
};

class Attention : public Kernel {
 public:
  Attention(const schedule::Kernel& kernel, const KernelOptions& options)
      : kernel_(kernel),
        isa_(options.isa),

        epilogue_(kernel, options) {}

  void run(const Invocation& invocation) const override {
    constexpr std::int64_t kTasksPerThread = 2;
    const std::int64_t batch = kernel_.extents[kBatchIndex].evaluate(invocation.symbols);
    const std::int64_t queries = kernel_.extents[kRowIndex].evaluate(invocation.symbols);
    if (batch == 0) return;
    const std::int64_t blocks = ceil_div(queries, kQueries);
    const std::int64_t parts = std::min(blocks, ceil_div(kTasksPerThread * (invocation.pool.size() - 1) + 1, batch));
    invocation.pool.run(batch * parts, [&](std::int64_t task, int worker) {
      Tile tile;
      tile.index[kBatchIndex] = task / parts;
      Head head(kernel_, isa_, tile, invocation, invocation.workers[worker]);
      const std::int64_t part = task % parts;
      for (std::int64_t block = part * blocks / parts; block < (part + 1) * blocks / parts; ++block) {
        poll_interrupt();
        head.run(block * kQueries, std::min(kQueries, queries - block * kQueries), epilogue_);
      }
    });
  }

 private:
  const schedule::Kernel& kernel_;
  const Isa& isa_;
  Epilogue epilogue_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_float32_attention(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Attention>(kernel, options);
}

}  // namespace isobit::cpu
