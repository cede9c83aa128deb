// The float32 product: a tile of accumulators in registers, with vectors along the columns.
#pragma once

#include "cpu/halves.hpp"
#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

constexpr int kFloatsPerLine = 16;
constexpr std::int64_t kLine = kFloatsPerLine * sizeof(float);

/// Up to this many rows read 16-bit weights as they are. More share a widened copy.
constexpr int kMostWideningRows = 4;

/// Each row also takes a general register, for its pointer.
constexpr int most_rows(int vectors) {
  return kAccumulators / vectors < kMostTileRows ? kAccumulators / vectors : kMostTileRows;
}

/// One chain of one tile.
struct Chain {
  std::int64_t row, tap, channel, length;
  const void* b;
  bool first, last;
  /// Memory that is needed later, and the bytes of it to fetch with each term.
  const char* upcoming;
  std::int64_t pace;
};

template <int kRows, int kVectors>
class RegisterTile {
 public:
  [[gnu::always_inline]] RegisterTile(const ProductBlock& block, std::int64_t row)
      : block_(block), row_(row), last_(block.columns - (kVectors - 1) * kLanes) {}

  template <class Weight>
  [[gnu::always_inline]] void add_products(Chain& chain) {
    constexpr bool kMayBeThin = kVectors == 1 && std::is_same_v<Weight, math::F32>;
    const auto* b = static_cast<const typename Weight::Stored*>(chain.b);
    const char* upcoming = chain.upcoming;
    const std::int64_t stride = block_.b_stride;
    const std::int64_t pace = chain.pace;
    std::int64_t channel = chain.channel;
    const void* const* table = block_.a + chain.tap * block_.rows + row_;
    for (std::int64_t left = chain.length; left > 0; table += block_.rows, channel = 0) {
      const std::int64_t end = channel + left < block_.channels ? channel + left : block_.channels;
      left -= end - channel;
      if (table[0] == nullptr) {
        b += (end - channel) * stride;
        continue;
      }
      const float* a[kRows];
      ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) a[r] = static_cast<const float*>(table[r]);
      const auto add_term = [&](const auto* row, std::int64_t at) __attribute__((always_inline)) {
        Vector weights[kVectors];
        if constexpr (kMayBeThin) {
          weights[0] = last_.load(row);
        } else {
          ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = load_as<Weight>(row + v * kLanes);
        }
        for_each([&](Vector& sum, int r, int v) {
          kVectors == 1 ? accumulate(sum, a[r][at], weights[v]) : accumulate(sum, splat(a[r][at]), weights[v]);
        });
      };
      // Anything but loads and FMAs takes issue slots, which are scarce when another thread shares the core.
      const std::int64_t width = kMayBeThin ? stride : kWidth;
      while (stride == width && channel + kFloatsPerLine <= end) {
        // The next tile's rows are too short for the processor to find them by itself.
        ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) fetch(table[kRows + r], channel);
        const std::int64_t stop = channel + kFloatsPerLine;
        ISOBIT_ROLLED for (; channel != stop; channel += kTermsPerFetch, b += kTermsPerFetch * width) {
          fetch_upcoming(upcoming, kTermsPerFetch * pace);
          ISOBIT_UNROLL for (int i = 0; i < kTermsPerFetch; ++i) add_term(b + i * width, channel + i);
        }
      }
      ISOBIT_ROLLED for (; channel < end; ++channel, b += stride, upcoming += pace) {
        __builtin_prefetch(upcoming, 0, 2);
        add_term(b, channel);
      }
    }
    chain.upcoming = upcoming;
  }

  /// Each column has an input channel of its own.
  [[gnu::always_inline]] void add_depthwise_products(const Chain& chain, std::int64_t column,
                                                     std::uint64_t leading_taps) {
    const auto* b = static_cast<const float*>(chain.b);
    const void* const* table = block_.a + chain.tap * block_.rows + row_;
    for (std::int64_t left = chain.length; left > 0; --left, table += block_.rows, b += block_.b_stride) {
      if ((leading_taps >> ((chain.length - left) % 64) & 1U) != 0) {
        ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) fetch_panel(table[kRows + r], column);
      }
      Vector weights[kVectors];
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = read(b, v);
      for_each([&](Vector& sum, int r, int v) {
        accumulate(sum, read(static_cast<const float*>(table[r]) + column, v), weights[v]);
      });
    }
  }

  /// The same where neighbouring rows share their pixels, as in ProductWork::sliding_taps.
  [[gnu::always_inline]] void add_sliding_products(const Chain& chain, std::int64_t column, std::int64_t line) {
    const auto* b = static_cast<const float*>(chain.b);
    const void* const* table = block_.a + row_;
    // Only the last line of taps reads pixels that no earlier row has read.
    const void* const* leading = table + (chain.length - 1) * block_.rows + kRows;
    ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) fetch_panel(leading[r], column);
    for (std::int64_t first = 0; first < chain.length; first += line) {
      std::int64_t left = line;
      for (; left == 3 || left > 4; left -= 3) add_adjacent_taps<3>(table, b, column);
      for (; left > 0; left -= 2) add_adjacent_taps<2>(table, b, column);
    }
  }

  /// Each column reads the channels of its group, which lie in the same vector.
  [[gnu::always_inline]] void add_grouped_products(const Chain& chain, std::int64_t column) {
    const auto* b = static_cast<const float*>(chain.b);
    const void* const* table = block_.a + chain.tap * block_.rows + row_;
    const auto channels = static_cast<int>(block_.channels);
    auto channel = static_cast<int>(chain.channel);
    for (std::int64_t left = chain.length; left > 0; table += block_.rows, channel = 0) {
      const float* a[kRows];
      ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) a[r] = static_cast<const float*>(table[r]) + column;
      IntVector picks = (lane_numbers() & -channels) + channel;
      ISOBIT_ROLLED for (; channel < channels && left > 0; ++channel, --left, b += block_.b_stride, picks += 1) {
        ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vector weights = read(b, v);
          ISOBIT_UNROLL for (int r = 0; r < kRows; ++r)
              accumulate(sums_[r][v], shuffled(read(a[r], v), picks), weights);
        }
        // Keeps g++ from loading a tap's rows once, into registers that it does not have.
        asm volatile("" ::: "memory");
      }
    }
  }

  /// Adds the chains before this one, and keeps the total for the next.
  [[gnu::always_inline]] void carry(const Chain& chain) {
    float* totals = block_.result + row_ * block_.result_stride;
    const std::int64_t stride = block_.result_stride;
    if (chain.first) {
      for_each([](Vector& sum, int, int) { sum = Vector{} + sum; });
    } else {
      for_each([&](Vector& sum, int r, int v) { sum = load(totals + r * stride + v * kLanes) + sum; });
    }
    if (!chain.last) for_each([&](Vector& sum, int r, int v) { store(totals + r * stride + v * kLanes, sum); });
  }

  [[gnu::always_inline]] void fetch_for(const Finish& step, std::int64_t column) const {
    const RowTable& table = step.operands[0];
    if (table.row_step == 0) return;
    ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) fetch_panel(table.rows[row_ + r], column * table.column_step);
  }

  [[gnu::always_inline]] void apply(const Finish& step, std::int64_t column) {
    const RowTable table = step.operands[0];
    const std::int64_t first = column * table.column_step;
    // The tile's totals have been read by now.
    float* const kept = block_.result + row_ * block_.result_stride;
    const auto for_each_row = [&](auto visit) __attribute__((always_inline)) {
      ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
        float* row = table.rows[(row_ + r) * table.row_step] + first;
        ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) visit(sums_[r][v], row, v);
      }
    };
    switch (step.kind) {
      case Finish::Kind::add: return for_each_row([&](Vector& sum, float* row, int v) { sum += read(row, v); });
      case Finish::Kind::multiply: return for_each_row([&](Vector& sum, float* row, int v) { sum *= read(row, v); });
      case Finish::Kind::at_least:
        return for_each([bound = splat(*table.rows[0])](Vector& sum, int, int) { sum = bound > sum ? bound : sum; });
      case Finish::Kind::at_most:
        return for_each([bound = splat(*table.rows[0])](Vector& sum, int, int) { sum = bound < sum ? bound : sum; });
      case Finish::Kind::keep:
        return for_each([&](Vector& sum, int r, int v) { store(kept + r * kWidth + v * kLanes, sum); });
      case Finish::Kind::multiply_kept:
        return for_each([&](Vector& sum, int r, int v) { sum *= load(kept + r * kWidth + v * kLanes); });
      case Finish::Kind::store: return for_each_row([&](Vector& sum, float* row, int v) { write(row, v, sum); });
      case Finish::Kind::rectify: return for_each([](Vector& sum, int, int) { sum = rectified(sum); });
      case Finish::Kind::call: return call(step, column);
    }
  }

 private:
  static constexpr std::int64_t kWidth = std::int64_t{kVectors} * kLanes;
  static constexpr int kTermsPerFetch = 4;

  template <class Visit>
  [[gnu::always_inline]] void for_each(Visit visit) {
    ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) visit(sums_[r][v], r, v);
    }
  }

  /// Each sum still takes its taps in order.
  template <int kTaps>
  [[gnu::always_inline]] void add_adjacent_taps(const void* const*& table, const float*& b, std::int64_t column) {
    const float* pixels[kRows + kTaps - 1];
    ISOBIT_UNROLL for (int i = 0; i < kRows + kTaps - 1; ++i) {
      pixels[i] = static_cast<const float*>(i < kRows ? table[i] : table[(i - kRows + 1) * block_.rows + kRows - 1]);
    }
    ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
      Vector weights[kTaps];
      ISOBIT_UNROLL for (int tap = 0; tap < kTaps; ++tap) weights[tap] = read(b + tap * block_.b_stride, v);
      ISOBIT_UNROLL for (int i = 0; i < kRows + kTaps - 1; ++i) {
        const Vector x = read(pixels[i] + column, v);
        ISOBIT_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          if (i >= tap && i - tap < kRows) accumulate(sums_[i - tap][v], x, weights[tap]);
        }
      }
    }
    table += kTaps * block_.rows;
    b += kTaps * block_.b_stride;
  }

  /// The row may be null, or end before the column.
  [[gnu::always_inline]] static void fetch(const void* row, std::int64_t column) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(row) + column * sizeof(float)));
  }

  /// Up to four lines, and mostly one.
  [[gnu::always_inline]] static void fetch_upcoming(const char*& upcoming, std::int64_t bytes) {
    __builtin_prefetch(upcoming, 0, 2);
    if (__builtin_expect(bytes > kLine, 0)) {
      __builtin_prefetch(upcoming + kLine, 0, 2);
      if (bytes > 2 * kLine) {
        __builtin_prefetch(upcoming + 2 * kLine, 0, 2);
        __builtin_prefetch(upcoming + 3 * kLine, 0, 2);
      }
    }
    upcoming += bytes;
  }

  [[gnu::always_inline]] static void fetch_panel(const void* row, std::int64_t column) {
    ISOBIT_UNROLL for (int i = 0; i < kVectors * kLanes; i += kFloatsPerLine) fetch(row, column + i);
  }

  [[gnu::always_inline]] Vector read(const float* row, int v) const {
    return v + 1 < kVectors ? load(row + v * kLanes) : last_.load(row + v * kLanes);
  }
  [[gnu::always_inline]] void write(float* row, int v, Vector x) const {
    v + 1 < kVectors ? store(row + v * kLanes, x) : last_.store(row + v * kLanes, x);
  }

  [[gnu::always_inline]] void call(const Finish& step, std::int64_t column) {
    alignas(64) float values[kRows * kWidth];
    for_each([&](Vector& sum, int r, int v) { store(values + r * kWidth + v * kLanes, sum); });
    call_on_tile(step, values, kRows, kWidth, column, block_.columns);
    for_each([&](Vector& sum, int r, int v) { sum = load(values + r * kWidth + v * kLanes); });
  }

  /// Works on whole vectors, so the other operands are copied out of memory that may end sooner.
  [[gnu::noinline]] static void call_on_tile(const Finish& step, float* values, std::int64_t rows, std::int64_t width,
                                             std::int64_t column, std::int64_t columns) {
    alignas(64) float copies[3][kVectorsPerPanel * kLanes];
    Rows operands[3];
    for (int i = 0; i < 3; ++i) {
      const RowTable& table = step.operands[i];
      operands[i] = table.rows == nullptr ? Rows{values, width} : Rows{copies[i], 0};
      for (std::int64_t j = 0; table.rows != nullptr && j < width; j += kLanes)
        store(copies[i] + j, part_between(j, columns).load(table.rows[0] + column * table.column_step + j));
    }
    step.loop(values, operands, rows, width);
  }

  const ProductBlock& block_;
  std::int64_t row_;
  Part last_;
  Vector sums_[kRows][kVectors] = {};
};

/// In place of a type of weights, for the two kinds of depthwise product.
struct Depthwise {};
struct Sliding {};

template <int kRows, int kVectors, class Weight>
[[gnu::noinline, gnu::flatten]] void multiply_tile(const ProductBlock& block, const ProductWork& work, Chain& chain) {
  RegisterTile<kRows, kVectors> tile(block, chain.row);
  for (std::int64_t i = 0; chain.last && i < work.steps; ++i) tile.fetch_for(work.finish[i], work.column);
  if constexpr (std::is_same_v<Weight, Sliding>) {
    tile.add_sliding_products(chain, work.column, work.sliding_taps);
  } else if constexpr (std::is_same_v<Weight, Depthwise>) {
    block.channels == 1 ? tile.add_depthwise_products(chain, work.column, work.leading_taps)
                        : tile.add_grouped_products(chain, work.column);
  } else {
    tile.template add_products<Weight>(chain);
  }
  tile.carry(chain);
  for (std::int64_t i = 0; chain.last && i < work.steps; ++i) tile.apply(work.finish[i], work.column);
  chain.row += kRows;
}

template <int kVectors, int kRows, class Weight>
ISOBIT_FN void multiply_rows(const ProductBlock& block, const ProductWork& work, Chain& chain, std::int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kVectors, kRows - 1, Weight>(block, work, chain, rows);
  }
  multiply_tile<kRows, kVectors, Weight>(block, work, chain);
}

template <int kVectors, int kRows, class Weight>
ISOBIT_FN void multiply_groups(const ProductBlock& block, const ProductWork& work, Chain& chain) {
  for (const std::int64_t* end = work.group_ends; chain.row < block.rows; ++end) {
    // Even tiles, since one with few rows is slow.
    const std::int64_t tiles = (*end - chain.row + kRows - 1) / kRows;
    const std::int64_t rows = tiles == 1 ? *end - chain.row : (*end - chain.row) / tiles;
    const std::int64_t taller = *end - chain.row - rows * tiles;
    for (std::int64_t tile = 0; tile < tiles; ++tile)
      multiply_rows<kVectors, kRows, Weight>(block, work, chain, rows + (tile < taller ? 1 : 0));
  }
}

template <class Weight>
void widen(float* to, const void* from, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += kLanes)
    store(to + i, load_as<Weight>(static_cast<const math::u16*>(from) + i));
}

template <int kVectors>
ISOBIT_FN void multiply_chain(const ProductBlock& block, const ProductWork& work, Chain& chain) {
  constexpr int kRows = most_rows(kVectors);
  constexpr int kWideningRows = kRows < kMostWideningRows ? kRows : kMostWideningRows;
  if (work.sliding_taps != 0) return multiply_groups<kVectors, kRows, Sliding>(block, work, chain);
  if (work.depthwise) {
    while (chain.row + kRows <= block.rows) multiply_tile<kRows, kVectors, Depthwise>(block, work, chain);
    while (chain.row < block.rows) multiply_tile<1, kVectors, Depthwise>(block, work, chain);
    return;
  }
  if (work.b_type != DType::f32) {
    const bool is_f16 = work.b_type == DType::f16;
    if (block.rows <= kWideningRows) {
      return is_f16 ? multiply_groups<kVectors, kWideningRows, math::F16>(block, work, chain)
                    : multiply_groups<kVectors, kWideningRows, math::BF16>(block, work, chain);
    }
    (is_f16 ? widen<math::F16> : widen<math::BF16>)(work.widened, chain.b, chain.length * block.b_stride);
    chain.b = work.widened;
  }
  multiply_groups<kVectors, kRows, math::F32>(block, work, chain);
}

template <int kVectors = kVectorsPerPanel>
void multiply_panel(const ProductBlock& block, const ProductWork& work) {
  if constexpr (kVectors > 1) {
    if (block.columns <= std::int64_t{kVectors - 1} * kLanes) return multiply_panel<kVectors - 1>(block, work);
  }
  const std::int64_t length = work.chain_length;
  const std::int64_t depth = block.taps * block.channels;
  // Tiles that skip taps fetch nothing meanwhile, so the others make up for them.
  const std::int64_t fetching_rows = *work.group_ends < block.rows ? block.rows * 2 / 3 : block.rows;
  const std::int64_t tiles = fetching_rows / most_rows(kVectors) + (fetching_rows < most_rows(kVectors) ? 1 : 0);
  const std::int64_t pitch = block.b_stride * (work.b_type == DType::f32 ? 4 : 2);
  const auto* b = static_cast<const char*>(block.b);
  const auto length_at = [&](std::int64_t k) { return depth - k < length ? depth - k : length; };
  // Chains outermost: the weights of one stay in cache for all the rows, while those of the next arrive.
  for (std::int64_t k = 0; k == 0 || k < depth; k += length) {
    Chain chain{.row = 0,
                .tap = k == 0 ? 0 : k / block.channels,
                .channel = k == 0 ? 0 : k % block.channels,
                .length = length_at(k),
                .b = b + k * pitch,
                .first = k == 0 && !work.has_totals,
                .last = k + length >= depth,
                .upcoming = nullptr,
                .pace = 0};
    const std::int64_t bytes = chain.last ? work.upcoming_bytes : length_at(k + length) * pitch;
    chain.upcoming = chain.last ? static_cast<const char*>(work.upcoming) : b + (k + length) * pitch;
    if (chain.length > 0 && bytes > 0) chain.pace = (bytes + tiles * chain.length - 1) / (tiles * chain.length);
    if (chain.pace > kLine) chain.pace = kLine;
    multiply_chain<kVectors>(block, work, chain);
  }
}

}  // namespace
}  // namespace isobit::cpu
