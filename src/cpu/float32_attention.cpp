// Attention by FMA, with the bits of a product, a softmax and a product. The scores of a few queries at a time stay in
// the cache between the three.
//
// The sums run over places: first the keys from the sample's first one, and then those before it.
#include <algorithm>
#include <cmath>

#include "cpu/attention_mask.hpp"
#include "cpu/epilogue.hpp"
#include "math/attention.hpp"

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

/// What a bias reads in float32 with one row for each query, and so is worth fetching ahead.
std::vector<schedule::Operand> dense_parts_of_bias(const schedule::Attention& attention) {
  std::vector<schedule::Operand> parts;
  if (!attention.bias) return parts;
  for (const schedule::Instruction& load : attention.bias->program) {
    if (load.kind == schedule::Instruction::Kind::load && load.dtype == DType::f32 && load.operands.empty() &&
        load.guards.empty() && load.offset.stride_of(kColumnIndex) == Expr(1) &&
        load.offset.stride_of(kRowIndex) == attention.keys)
      parts.push_back({load.slot, load.offset.with_index(kColumnIndex, 0)});
  }
  return parts;
}

/// What all threads share.
struct Setting {
  const schedule::Kernel& kernel;
  const Isa& isa;
  AttentionMask mask;
  std::vector<schedule::Operand> dense_biases;
  Epilogue epilogue;
};

/// One thread's work on one batch entry, whose keys and values it packs once.
class Head {
 public:
  Head(const Setting& setting, const Tile& tile, const Invocation& invocation, Worker& worker)
      : setting_(setting),
        attention_(setting.kernel.as<schedule::Attention>()),
        isa_(setting.isa),
        invocation_(invocation),
        worker_(worker),
        tile_(tile),
        keys_(attention_.keys.evaluate(invocation.symbols)),
        first_key_(setting.mask.first_key(tile, invocation)),
        padded_keys_(round_up(keys_, isa_.lanes)),
        width_(setting.kernel.extents[kColumnIndex].evaluate(invocation.symbols)),
        q_(matrix_of(attention_.q)),
        v_(matrix_of(attention_.v)) {
    const std::int64_t values = keys_ * round_up(width_, isa_.lanes);
    packed_keys_ = worker.operands.get<float>(padded_keys_ * (attention_.depth + 2 * kQueries + 1) + values +
                                              (kQueries + 1) * kWidestVector);
    packed_values_ = packed_keys_ + padded_keys_ * attention_.depth;
    biases_ = packed_values_ + values;
    scores_ = biases_ + kQueries * padded_keys_;
    totals_ = worker.results.get<float>(kQueries * isa_.panel_width);
    pack_keys();
    pack_values();
  }

  void run(std::int64_t first, std::int64_t queries) {
    tile_.index[kRowIndex] = first;
    tile_.rows = queries;
    if (!has_mask_ || setting_.mask.differs_among_queries()) read_mask();
    score();
    weigh();
    if (values_are_finite_) return add_values(0, queries);
    // A weight of 0 would not hide them, so each row gets values of its own.
    for (std::int64_t row = 0; row < queries; ++row) {
      pack_values(bias_of(row));
      add_values(row, 1);
    }
  }

 private:
  [[nodiscard]] Matrix matrix_of(const schedule::Operand& operand) const {
    const std::span<const std::int64_t> symbols = invocation_.symbols;
    return {static_cast<const float*>(invocation_.slots[operand.slot]) + operand.offset.evaluate(symbols, tile_.index),
            {operand.strides[0].evaluate(symbols), operand.strides[1].evaluate(symbols)}};
  }

  /// Calls `visit(place, key, count)` for the one or two runs of keys at the places from `begin` to `end`.
  template <class Visit>
  void for_each_run(std::int64_t begin, std::int64_t end, const Visit& visit) const {
    const std::int64_t turn = std::clamp(keys_ - first_key_, begin, end);
    if (begin < turn) visit(begin, begin + first_key_, turn - begin);
    if (turn < end) visit(turn, turn + first_key_ - keys_, end - turn);
  }

  /// Each panel is as wide as its columns, in whole vectors.
  [[nodiscard]] std::int64_t panel_width(std::int64_t first, std::int64_t columns) const {
    return round_up(std::min(isa_.panel_width, columns - first), isa_.lanes);
  }

  void pack_keys() {
    const Matrix k = matrix_of(attention_.k);
    for (std::int64_t first = 0; first < keys_; first += isa_.panel_width) {
      const std::int64_t width = panel_width(first, keys_);
      float* panel = packed_keys_ + first * attention_.depth;
      if (first + width > keys_) std::fill_n(panel, attention_.depth * width, 0.0F);
      for_each_run(
          first, std::min(first + width, keys_), [&](std::int64_t place, std::int64_t key, std::int64_t count) {
            isa_.copy(panel + place - first, {width, 1}, k.row(key), {1, k.steps.row}, attention_.depth, count);
          });
    }
  }

  /// With a row's `bias`, the values that it hides are zeros.
  void pack_values(const float* bias = nullptr) {
    const std::int64_t begin = bias != nullptr ? begin_ : 0;
    const std::int64_t end = bias != nullptr ? end_ : keys_;
    for (std::int64_t first = 0; first < width_; first += isa_.panel_width) {
      const std::int64_t width = panel_width(first, width_);
      float* panel = packed_values_ + first * keys_;
      if (first + width > width_) std::fill(panel + begin * width, panel + end * width, 0.0F);
      for_each_run(begin, end, [&](std::int64_t place, std::int64_t key, std::int64_t count) {
        isa_.copy(panel + place * width, {width, 1}, v_.row(key) + first, v_.steps, count,
                  std::min(width, width_ - first));
      });
      for (std::int64_t place = begin; bias != nullptr && place < end; ++place) {
        if (bias[place] == math::minus_infinity()) std::fill_n(panel + place * width, width, 0.0F);
      }
    }
    if (bias != nullptr || !attention_.order.hides_masked_keys) return;
    // A finite exponent plus one does not reach the sign. This form is one that compilers vectorise.
    std::uint32_t carries = 0;
    for (const float value : std::span(packed_values_, biases_))
      carries |= (math::to_bits(value) & 0x7f800000U) + 0x800000U;
    values_are_finite_ = carries >> 31U == 0;
  }

  [[nodiscard]] float* bias_of(std::int64_t row) const {
    return biases_ + (setting_.mask.differs_among_queries() ? row * padded_keys_ : 0);
  }

  [[nodiscard]] Tile tile_of(std::int64_t key, std::int64_t count) const {
    Tile tile = tile_;
    if (!setting_.mask.differs_among_queries()) tile.rows = 1;
    tile.index[kColumnIndex] = key;
    tile.columns = count;
    return tile;
  }

  [[nodiscard]] bool may_show(std::int64_t begin, std::int64_t end) const {
    unsigned flags = 0;
    for_each_run(begin, end, [&](std::int64_t, std::int64_t key, std::int64_t count) {
      flags |= setting_.mask.survey(tile_of(key, count), invocation_);
    });
    return (flags & ir::kSomeVisible) != 0;
  }

  /// Leaves out hidden places at the end, and whole chains of them at the start, since they add only zeros.
  void read_mask() {
    has_mask_ = true;
    begin_ = 0;
    end_ = keys_;
    const std::int64_t chain = attention_.order.chain_length;
    while (attention_.survey && end_ > ir::kSurveyCell && !may_show(end_ - ir::kSurveyCell, end_))
      end_ -= ir::kSurveyCell;
    while (attention_.survey && begin_ + chain < end_ && !may_show(begin_, begin_ + chain)) begin_ += chain;
    // The softmax's tree stays the same only if it starts at a multiple of a power of two that holds all the rest.
    std::int64_t span = ir::kSurveyCell;
    while (begin_ / span != std::max<std::int64_t>(end_ - 1, 0) / span) span *= 2;
    tree_begin_ = begin_ / span * span;
    for (std::int64_t row = 0; row < tile_of(0, 0).rows; ++row)
      std::fill(bias_of(row) + tree_begin_, bias_of(row) + begin_, math::minus_infinity());
    for_each_run(begin_, end_, [&](std::int64_t place, std::int64_t key, std::int64_t count) {
      setting_.mask.read(tile_of(key, count), biases_ + place, padded_keys_, invocation_, worker_);
    });
  }

  /// Elements of a dense bias from the block's first query on, for a product to fetch. The first product fetches one
  /// bias for the next block, and the second another.
  [[nodiscard]] std::pair<const void*, std::int64_t> part_of_bias(std::size_t which, std::int64_t first,
                                                                  std::int64_t end) const {
    if (which >= setting_.dense_biases.size()) return {scores_, 0};
    const schedule::Operand& bias = setting_.dense_biases[which];
    const std::int64_t next = bias.offset.evaluate(invocation_.symbols, tile_.index) + kQueries * keys_;
    return {static_cast<const float*>(invocation_.slots[bias.slot]) + next + first, (end - first) * sizeof(float)};
  }

  /// Between the rows of the scores, which start at the place `tree_begin_`. A gap keeps them from sharing cache sets.
  [[nodiscard]] std::int64_t stride() const {
    const std::int64_t length = round_up(end_ - tree_begin_, isa_.lanes);
    return length % 512 == 0 ? length + kWidestVector : length;
  }

  void score() {
    std::array<float*, kQueries> results{};
    for (std::int64_t row = 0; row < tile_.rows; ++row) {
      rows_[row] = q_.row(tile_.index[kRowIndex] + row);
      results[row] = scores_ + row * stride();
    }
    std::fill(rows_.begin() + tile_.rows, rows_.end(), rows_[0]);
    const Finish store{Finish::Kind::store, {{results.data(), 1, 1}}, nullptr};
    for (std::int64_t first = begin_; first < end_;) {
      const std::int64_t panel = first / isa_.panel_width * isa_.panel_width;
      const std::int64_t width = panel_width(panel, keys_);
      const std::int64_t end = std::min(panel + width, round_up(end_, isa_.lanes));
      const auto [upcoming, bytes] = part_of_bias(0, first * kQueries, std::min(end, keys_) * kQueries);
      isa_.multiply(
          {rows_.data(), packed_keys_ + panel * attention_.depth + first - panel, totals_, tile_.rows, end - first, 1,
           attention_.depth, width, isa_.panel_width},
          {attention_.order.chain_length, &tile_.rows, false, 0, first - tree_begin_, &store, 1, upcoming, bytes});
      first = end;
    }
  }

  /// Applies a function of the maths library to all scores, in place.
  void map_scores(ir::Fn fn, DType result) {
    const Rows operand{scores_, 0};
    isa_.map(fn, DType::f32, result)(scores_, &operand, 1, tile_.rows * stride());
  }

  void weigh() {
    if (keys_ == 0) return;
    const math::ScoreUnits units =
        math::NaturalWeights::units(scale_of(attention_, tile_, invocation_), static_cast<float>(attention_.cap));
    if (attention_.cap != 0) {
      for (float& score : std::span(scores_, tile_.rows * stride())) score *= units.factor;
      map_scores(ir::Fn::tanh, DType::f32);
    }
    const Rows bias{setting_.mask.has_bias() ? biases_ + tree_begin_ : nullptr, bias_of(1) - biases_};
    isa_.softmax({scores_, tile_.rows, end_ - tree_begin_, stride(), units.scale, bias,
                  attention_.order.hides_masked_keys, attention_.empty_guard || attention_.nan_guard,
                  attention_.nan_guard, scores_ + kQueries * stride()});
    if (attention_.dtype != DType::f32) map_scores(ir::Fn::cast, attention_.dtype);
  }

  void add_values(std::int64_t first_row, std::int64_t rows) {
    Tile tile = tile_;
    tile.index[kRowIndex] += first_row;
    tile.rows = rows;
    for (std::int64_t row = 0; row < rows; ++row)
      rows_[row] = scores_ + (first_row + row) * stride() + begin_ - tree_begin_;
    std::fill(rows_.begin() + rows, rows_.end(), rows_[0]);
    const std::span<const Finish> steps = setting_.epilogue.steps_for(tile, nullptr, invocation_, worker_);
    const auto [upcoming, bytes] = part_of_bias(1, 0, kQueries * keys_);
    for (std::int64_t first = 0; first < width_; first += isa_.panel_width) {
      const std::int64_t width = panel_width(first, width_);
      tile.index[kColumnIndex] = first;
      tile.columns = std::min(isa_.panel_width, width_ - first);
      isa_.multiply({rows_.data(), packed_values_ + first * keys_ + begin_ * width, totals_, rows, tile.columns, 1,
                     end_ - begin_, width, isa_.panel_width},
                    {attention_.order.chain_length, &tile.rows, false, 0, first, steps.data(), std::ssize(steps),
                     upcoming, bytes});
      setting_.epilogue.complete(tile, invocation_, worker_);
    }
  }

  const Setting& setting_;
  const schedule::Attention& attention_;
  const Isa& isa_;
  const Invocation& invocation_;
  Worker& worker_;
  Tile tile_;
  std::int64_t keys_, first_key_, padded_keys_, width_;
  Matrix q_, v_;
  float *packed_keys_, *packed_values_, *biases_, *scores_, *totals_;
  bool values_are_finite_ = true, has_mask_ = false;
  /// The places that the present queries may see, and where their softmax starts.
  std::int64_t begin_ = 0, end_ = 0, tree_begin_ = 0;
  std::array<const void*, kQueries + kMostTileRows> rows_{};
};

class Attention : public Kernel {
 public:
  Attention(const schedule::Kernel& kernel, const KernelOptions& options)
      : kernel_(kernel),
        setting_{kernel,
                 options.isa,
                 {kernel.as<schedule::Attention>(), options},
                 dense_parts_of_bias(kernel.as<schedule::Attention>()),
                 {kernel, options}} {}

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
      Head head(setting_, tile, invocation, invocation.workers[worker]);
      const std::int64_t part = task % parts;
      for (std::int64_t block = part * blocks / parts; block < (part + 1) * blocks / parts; ++block) {
        poll_interrupt();
        head.run(block * kQueries, std::min(kQueries, queries - block * kQueries));
      }
    });
  }

 private:
  const schedule::Kernel& kernel_;
  Setting setting_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_float32_attention(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Attention>(kernel, options);
}

}  // namespace isobit::cpu
