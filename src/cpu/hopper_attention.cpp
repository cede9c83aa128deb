// Attention with the bits of the GPU's kernel: a running softmax over blocks of keys, and both sums as on Hopper.
#include "math/attention.hpp"

#include <algorithm>

#include "cpu/tile_program.hpp"
#include "schedule/traits.hpp"

namespace isobit::cpu {
namespace {

using math::u16;
using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

constexpr std::int64_t kKeyBlock = ir::AttentionOrder{}.key_block;
constexpr std::int64_t kQueries = 32;
constexpr std::int64_t kLargestHead = 128;
/// After the values comes a column of ones, which sums the weights.
constexpr std::int64_t kSumStride = kLargestHead + 1;

struct Workspace {
  std::array<float, kQueries * kKeyBlock> scores;
  std::array<float, kQueries * kSumStride> sums;
  std::array<float, kQueries> largest;
  std::array<u16, kQueries * kKeyBlock> weights;
  std::array<u16, kSumStride * kKeyBlock> packed;
  std::array<const void*, kQueries> rows;
};

class Attention : public Kernel {
 public:
  Attention(const schedule::Kernel& kernel, const KernelOptions& options)
      : kernel_(kernel),
        attention_(kernel.as<schedule::Attention>()),
        isa_(options.isa),
        width_(kernel.extents[kColumnIndex].bounds().high),
        epilogue_(kernel, schedule::stores_of(kernel), {kRowIndex, kColumnIndex}, options) {}

  void run(const Invocation& invocation) const override {
    const std::int64_t queries = kernel_.extents[kRowIndex].evaluate(invocation.symbols);
    const std::int64_t keys = attention_.keys.evaluate(invocation.symbols);
    const std::int64_t blocks = ceil_div(queries, kQueries);
    invocation.pool.run(
        kernel_.extents[kBatchIndex].evaluate(invocation.symbols) * blocks, [&](std::int64_t task, int worker) {
          Tile tile{.columns = width_};
          tile.index[kBatchIndex] = task / blocks;
          tile.index[kRowIndex] = task % blocks * kQueries;
          tile.rows = std::min(kQueries, queries - tile.index[kRowIndex]);
          Workspace& space = *invocation.workers[worker].results.get<Workspace>(1);
          space.sums.fill(0);
          space.largest.fill(math::minus_infinity());
          for (std::int64_t first = 0; first < keys; first += kKeyBlock) {
            const Block block{tile, first, std::min(kKeyBlock, keys - first), invocation, space};
            score(block);
            weigh(block);
            add_values(block);
          }
          for (std::int64_t row = 0; row < tile.rows; ++row) {
            float* sums = &space.sums[row * kSumStride];
            const float total = sums[width_];
            for (std::int64_t i = 0; i < width_; ++i)
              sums[i] = math::normalised(sums[i], total, 1 / total, attention_.nan_guard || keys == 0);
          }
          epilogue_.run_epilogue(tile, {space.sums.data(), kSumStride}, invocation, invocation.workers[worker]);
        });
  }

 private:
  struct Block {
    const Tile& tile;
    std::int64_t first_key, keys;
    const Invocation& invocation;
    Workspace& space;
  };

  static const char* row_of(const schedule::Operand& operand, std::int64_t row, const Block& block,
                            std::size_t size = sizeof(u16)) {
    const std::span<const std::int64_t> symbols = block.invocation.symbols;
    const std::int64_t offset =
        operand.offset.evaluate(symbols, block.tile.index) + row * operand.strides[0].evaluate(symbols);
    return static_cast<const char*>(block.invocation.slots[operand.slot]) + offset * static_cast<std::int64_t>(size);
  }

  void score(const Block& block) const {
    Workspace& space = block.space;
    for (std::int64_t key = 0; key < block.keys; ++key) {
      const auto* k = reinterpret_cast<const u16*>(row_of(attention_.k, block.first_key + key, block));
      for (std::int64_t d = 0; d < attention_.depth; ++d) space.packed[d * kKeyBlock + key] = k[d];
    }
    for (std::int64_t row = 0; row < block.tile.rows; ++row)
      space.rows[row] = row_of(attention_.q, block.tile.index[kRowIndex] + row, block);
    space.scores.fill(0);
    isa_.accumulate_like_hopper({space.rows.data(), space.packed.data(), space.scores.data(), block.tile.rows,
                                 block.keys, 1, attention_.depth, kKeyBlock, kKeyBlock},
                                attention_.dtype);
  }

  [[nodiscard]] std::array<float, kKeyBlock> bias_of(const Block& block, std::int64_t row) const {
    std::array<float, kKeyBlock> total{};
    for (const schedule::Attention::Bias& bias : attention_.biases) {
      const std::size_t size = size_of(bias.dtype);
      const std::int64_t step = bias.strides[1].evaluate(block.invocation.symbols);
      const char* start = row_of(bias, block.tile.index[kRowIndex] + row, block, size);
      std::array<float, kKeyBlock> term{};
      isa_.load(bias.dtype)(term.data(), start + block.first_key * step * static_cast<std::int64_t>(size), step,
                            block.keys);
      if (&bias != attention_.biases.data()) std::ranges::transform(term, total, term.begin(), std::plus());
      total = term;
    }
    return total;
  }

  void weigh(const Block& block) const {
    Workspace& space = block.space;
    for (std::int64_t row = 0; row < block.tile.rows; ++row) {
      const std::array<float, kKeyBlock> bias = bias_of(block, row);
      const std::span scores(&space.scores[row * kKeyBlock], block.keys);
      const float before = space.largest[row];
      for (std::size_t key = 0; key < scores.size(); ++key) {
        scores[key] = math::fma(scores[key], attention_.scale, bias[key]);
        space.largest[row] = math::max(space.largest[row], scores[key]);
      }
      const float origin = math::softmax_origin(space.largest[row]);
      for (float& score : scores) score = math::softmax_weight(score, origin);
      isa_.store(attention_.dtype)(&space.weights[row * kKeyBlock], 1, scores.data(), block.keys);
      const float correction = math::softmax_weight(before, origin);
      for (float& sum : std::span(&space.sums[row * kSumStride], width_ + 1)) sum *= correction;
    }
  }

  void add_values(const Block& block) const {
    Workspace& space = block.space;
    const float one = 1;
    for (std::int64_t key = 0; key < block.keys; ++key) {
      u16* values = &space.packed[key * kSumStride];
      std::copy_n(reinterpret_cast<const u16*>(row_of(attention_.v, block.first_key + key, block)), width_, values);
      isa_.store(attention_.dtype)(values + width_, 1, &one, 1);
    }
    for (std::int64_t row = 0; row < block.tile.rows; ++row) space.rows[row] = &space.weights[row * kKeyBlock];
    isa_.accumulate_like_hopper({space.rows.data(), space.packed.data(), space.sums.data(), block.tile.rows, width_ + 1,
                                 1, block.keys, kSumStride, kSumStride},
                                attention_.dtype);
  }

  const schedule::Kernel& kernel_;
  const schedule::Attention& attention_;
  const Isa& isa_;
  std::int64_t width_;
  TileProgram epilogue_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_hopper_attention(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Attention>(kernel, options);
}

}  // namespace isobit::cpu
