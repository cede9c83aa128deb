// Paged attention. A task gathers the keys and values that some tokens of one sequence see in one shared head, and
// hands them to the kernel of ordinary attention, whose bits it therefore has.
#include <algorithm>
#include <array>
#include <cstring>
#include <ranges>

#include "cpu/kernel.hpp"
#include "math/attention.hpp"
#include "schedule/program_writer.hpp"

namespace isobit::cpu {
namespace {

using schedule::Instruction;
using schedule::PagedAttention;

/// A task's queries: its tokens times the heads that share their keys.
constexpr std::int64_t kMostRows = 192;
constexpr std::int64_t kLineBytes = 64;

enum DenseSlot : std::uint8_t { kQ, kK, kV, kBias, kResult, kDenseSlots };

/// Its two symbols are the numbers of queries and keys.
schedule::Kernel dense_attention(const PagedAttention& paged) {
  const Expr rows = Expr::symbol(0, {1, kMostRows}), keys = Expr::symbol(1, {1, kLargestSize});
  const auto element = [&](const Expr& columns) {
    return Expr::index(schedule::kRowIndex, rows) * columns + Expr::index(schedule::kColumnIndex, columns);
  };
  using enum Instruction::Kind;
  schedule::Kernel bias;
  bias.work = schedule::Reduction{};
  bias.extents = {1, rows, keys};
  bias.program = {{.kind = load, .dtype = DType::f32, .slot = kBias, .offset = element(keys)},
                  {.kind = reduce,
                   .dtype = DType::f32,
                   .fn = ir::Fn::max,
                   .operands = {0},
                   .value = schedule::identity_of(ir::Fn::max, DType::f32)}};

  schedule::Kernel kernel;
  auto& attention = kernel.work.emplace<schedule::Attention>();
  static_cast<ir::attr::Attention&>(attention) = paged;
  attention.order.hides_masked_keys = true;
  attention.dtype = paged.dtype;
  attention.keys = keys;
  attention.depth = paged.depth;
  attention.q = {kQ, 0, {paged.depth, 1}};
  attention.k = {kK, 0, {paged.depth, 1}};
  attention.v = {kV, 0, {paged.depth, 1}};
  attention.bias = std::make_shared<const schedule::Kernel>(std::move(bias));
  kernel.buffers.resize(kDenseSlots);
  kernel.extents = {1, rows, paged.depth};
  kernel.program = {
      {.kind = accumulator, .dtype = DType::f32},
      {.kind = store, .dtype = DType::f32, .operands = {0}, .slot = kResult, .offset = element(paged.depth)}};
  return kernel;
}

class Paged : public Kernel {
 public:
  Paged(const schedule::Kernel& kernel, const KernelOptions& options)
      : kernel_(kernel),
        paged_(kernel.as<PagedAttention>()),
        isa_(options.isa),
        widen_(isa_.load(paged_.dtype)),
        group_(paged_.heads / paged_.shared_heads),
        tile_tokens_(kMostRows / group_),
        size_(static_cast<std::int64_t>(size_of(paged_.dtype))),
        by_fma_(paged_.order.summation == ir::Summation::fma),
        dense_(dense_attention(paged_)),
        attention_(by_fma_ ? prepare_float32_attention(dense_, options) : prepare_hopper_attention(dense_, options)) {}

  void run(const Invocation& invocation) const override {
    const std::int64_t tokens = kernel_.extents[0].evaluate(invocation.symbols);
    const std::int64_t sequences = kernel_.extents[1].evaluate(invocation.symbols);
    const auto start_of = [&](std::int64_t sequence) {
      if (sequence == sequences) return tokens;
      return std::clamp<std::int64_t>(integers(PagedAttention::kStarts, invocation)[sequence], 0, tokens);
    };
    // Numbered so, no sequence's tiles reach the next one's, and no list of them is needed.
    const auto first_tile_of = [&](std::int64_t sequence) { return start_of(sequence) / tile_tokens_ + sequence; };
    const std::int64_t tiles = first_tile_of(sequences);
    invocation.pool.run(paged_.shared_heads * tiles, [&](std::int64_t task, int worker) {
      const auto later = std::views::iota(std::int64_t{1}, sequences);
      const std::int64_t sequence = std::ranges::upper_bound(later, task % tiles, {}, first_tile_of) - later.begin();
      const std::int64_t skipped = (task % tiles - first_tile_of(sequence)) * tile_tokens_;
      const std::int64_t first = start_of(sequence) + skipped;
      if (skipped < 0 || first >= start_of(sequence + 1)) return;
      const std::int64_t past = std::max(integers(PagedAttention::kPasts, invocation)[sequence], 0);
      run_tile({sequence, task / tiles, first, std::min(tile_tokens_, start_of(sequence + 1) - first), past + skipped},
               invocation, invocation.workers[worker]);
    });
  }

 private:
  struct Tile {
    std::int64_t sequence, head, first_token, tokens, first_position;
  };

  static const std::int32_t* integers(PagedAttention::Slot slot, const Invocation& invocation) {
    return static_cast<const std::int32_t*>(invocation.slots[slot]);
  }

  /// In the type that the dense kernel takes.
  [[nodiscard]] std::int64_t row_bytes() const { return paged_.depth * (by_fma_ ? 4 : size_); }

  void copy_rows(char* to, const char* from, std::int64_t rows) const {
    if (by_fma_ && size_ != 4) return widen_(to, from, 1, rows * paged_.depth);
    std::memcpy(to, from, rows * row_bytes());
  }

  /// The keys before `begin` become zeros.
  void gather(char* to, const schedule::Operand& cache, const Tile& tile, std::int64_t begin, std::int64_t end,
              const Invocation& invocation) const {
    const std::span<const std::int64_t> symbols = invocation.symbols;
    const std::int32_t* table =
        integers(PagedAttention::kTable, invocation) + tile.sequence * paged_.table_width.evaluate(symbols);
    const std::int64_t last_page = paged_.pages.evaluate(symbols) - 1, stride = cache.strides[0].evaluate(symbols);
    const char* head =
        static_cast<const char*>(invocation.slots[cache.slot]) + tile.head * cache.strides[1].evaluate(symbols) * size_;
    std::memset(to, 0, begin * row_bytes());
    const auto page_of = [&](std::int64_t key) {
      const std::array page{std::clamp<std::int64_t>(table[std::min(key, end - 1) / paged_.page_size], 0, last_page)};
      return head + cache.offset.evaluate(symbols, page) * size_;
    };
    for (std::int64_t key = begin; key < end;) {
      // The rows lie too far apart for the processor to fetch them by itself.
      const char *page = page_of(key), *later = page_of(key + 2 * paged_.page_size);
      for (std::int64_t row = key % paged_.page_size; row < paged_.page_size && key < end; ++row, ++key) {
        for (std::int64_t byte = 0; byte < paged_.depth * size_; byte += kLineBytes)
          __builtin_prefetch(later + row * stride * size_ + byte);
        copy_rows(to + key * row_bytes(), page + row * stride * size_, 1);
      }
    }
  }

  void run_tile(const Tile& tile, const Invocation& invocation, Worker& worker) const {
    const std::int64_t capacity = paged_.table_width.evaluate(invocation.symbols) * paged_.page_size;
    const auto end_for = [&](std::int64_t token) { return std::min(tile.first_position + token + 1, capacity); };
    const auto begin_for = [&](std::int64_t token) {
      return paged_.window == 0 ? 0 : std::max<std::int64_t>(end_for(token) - paged_.window, 0);
    };
    const auto offset_of = [&](std::int64_t token) {
      return ((tile.first_token + token) * paged_.heads + tile.head * group_) * paged_.depth * size_;
    };
    const std::int64_t rows = tile.tokens * group_, keys = end_for(tile.tokens - 1);

    char* q = worker.gathered.get<char>((rows + 2 * keys) * row_bytes() + rows * (keys + paged_.depth) * 4);
    char* k = q + rows * row_bytes();
    char* v = k + keys * row_bytes();
    auto* result = reinterpret_cast<float*>(v + keys * row_bytes());
    float* bias = result + rows * paged_.depth;
    gather(k, paged_.keys, tile, begin_for(0), keys, invocation);
    gather(v, paged_.values, tile, begin_for(0), keys, invocation);
    for (std::int64_t token = 0; token < tile.tokens; ++token) {
      copy_rows(q + token * group_ * row_bytes(),
                static_cast<const char*>(invocation.slots[PagedAttention::kQueries]) + offset_of(token), group_);
      for (float* row = bias + token * group_ * keys; row < bias + (token + 1) * group_ * keys; row += keys) {
        std::fill(row, row + begin_for(token), math::minus_infinity());
        std::fill(row + begin_for(token), row + end_for(token), 0.0F);
        std::fill(row + end_for(token), row + keys, math::minus_infinity());
      }
    }
    const std::array<void*, kDenseSlots> slots{q, k, v, bias, result};
    const std::array sizes{rows, keys};
    attention_->run({slots, sizes, alone_, {&worker, 1}});
    for (std::int64_t token = 0; token < tile.tokens; ++token) {
      isa_.store(paged_.dtype)(static_cast<char*>(invocation.slots.back()) + offset_of(token), 1,
                               result + token * group_ * paged_.depth, group_ * paged_.depth);
    }
  }

  const schedule::Kernel& kernel_;
  const PagedAttention& paged_;
  const Isa& isa_;
  LoadLoop widen_;
  std::int64_t group_, tile_tokens_, size_;
  bool by_fma_;
  schedule::Kernel dense_;
  std::unique_ptr<Kernel> attention_;
  mutable ThreadPool alone_{1};
};

}  // namespace

std::unique_ptr<Kernel> prepare_paged_attention(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Paged>(kernel, options);
}

}  // namespace isobit::cpu
