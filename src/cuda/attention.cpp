// The variants of attention.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "cuda/product.hpp"
#include "schedule/indexing.hpp"
#include "schedule/traits.hpp"

namespace isobit::cuda {
namespace {

using schedule::Attention;
using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kKeyBlock;
using schedule::kRowIndex;

/// `bias` gives the values for keys 2 * i2 and 2 * i2 + 1, or zeros.
void add_bias(Source& source, const Attention& attention) {
  std::string body = "pair[0] = pair[1] = 0;";
  if (attention.bias) {
    const schedule::Operand& bias = *attention.bias;
    const Expr key = Expr::index(kColumnIndex, ceildiv(attention.keys, kKeyBlock) * (kKeyBlock / 2)) * 2;
    const Expr row = bias.offset + Expr::index(kRowIndex, source.task().kernel.extents[kRowIndex]) * bias.strides[0];
    const auto load = [&](int count, const Expr& position, const std::string& inside) {
      return format("Packed<{}, {}>::load(buffers[{}], {}, {})", element_name(attention.bias_dtype), count, bias.slot,
                    source.text(row + position * bias.strides[1]), inside);
    };
    if (bias.strides[1] == 1 && schedule::is_multiple(row, 2) && schedule::is_multiple(attention.keys, 2)) {
      body = format("const auto both = {};\npair[0] = both[0];\npair[1] = both[1];", load(2, key, "inside"));
    } else {
      body = format("pair[0] = {}[0];\npair[1] = {}[0];", load(1, key, "inside"),
                    load(1, key + 1, source.condition({attention.keys - 2 - key})));
    }
  }
  source.add_method("void bias(Index i0, Index i1, Index i2, bool inside, float* pair)", body);
}

int shared_bytes(const schedule::Kernel& kernel, int rows, int stages) {
  const std::int64_t key_pitch = round_up(kernel.attention.depth, 16) + 8;
  const std::int64_t value_pitch = round_up(kernel.extents[kColumnIndex].bounds().high, 16) + 8;
  return static_cast<int>(
      std::max(2 * (rows * key_pitch + stages * kKeyBlock * (key_pitch + value_pitch)), 4 * value_pitch * rows));
}

Variant generate(const Task& task, int rows, int stages) {
  const schedule::Kernel& kernel = task.kernel;
  const Attention& attention = kernel.attention;
  Source source(task);
  source.add_member(format("using Element = {};", element_name(attention.dtype)));
  source.add_constant("kKeyBlock", kKeyBlock);
  source.add_constant("kStages", stages);
  source.add_constant("kDepth", attention.depth);
  source.add_constant("kWidth", kernel.extents[kColumnIndex].bounds().high);
  source.add_constant("kNanGuard", attention.nan_guard ? 1 : 0);
  source.add_size("keys", attention.keys);
  float scale = attention.scale;
  source.add_method("float scale()", format("return {};", literal_text({.data = &scale})));
  for (const auto& [name, operand] : {std::pair{"q", &attention.q}, {"k", &attention.k}, {"v", &attention.v}}) {
    source.add_method(format("const u16* {}(Index i0, Index row)", name),
                      format("return static_cast<const u16*>(buffers[{}]) + ({} + row * {});", operand->slot,
                             source.text(operand->offset), source.text(operand->strides[0])));
  }
  add_bias(source, attention);
  add_epilogue(source, 8, 1, 0);
  const bool small_heads = std::max(attention.depth, kernel.extents[kColumnIndex].bounds().high) <= 64;
  return source.finish("attention",
                       {.threads = 2 * rows,
                        .shared_bytes = shared_bytes(kernel, rows, stages),
                        .blocks = kernel.extents[kBatchIndex] * ceildiv(kernel.extents[kRowIndex], rows)},
                       small_heads && rows >= 64 ? 256 / rows : 1);
}

}  // namespace

std::vector<Candidate> attention_candidates(const Task& task) {
  const schedule::Kernel& kernel = task.kernel;
  std::vector<Candidate> candidates;
  for (const int rows : {64, 32, 112, 128}) {
    for (const int stages : {2, 3}) {
      if (shared_bytes(kernel, rows, stages) > task.target.shared_bytes) continue;
      const double blocks = task.estimate(kernel.extents[kBatchIndex] * ceildiv(kernel.extents[kRowIndex], rows));
      const double cost =
          std::ceil(blocks / task.target.multiprocessors) * (std::max(rows, 64) + 16) * (stages == 2 ? 1 : 1.05);
      candidates.push_back(
          {format("mma, {} queries, {} stages", rows, stages), cost, [=] { return generate(task, rows, stages); }});
    }
  }
  return candidates;
}

}  // namespace isobit::cuda
