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
using schedule::kRowIndex;

constexpr std::int64_t kKeyBlock = ir::AttentionOrder{}.key_block;

/// `bias` gives the values for the four keys from 4 * i2, of which the first `present` exist.
void add_bias(Source& source, const Attention& attention) {
  const Expr key = Expr::index(kColumnIndex, ceildiv(attention.keys, kKeyBlock) * (kKeyBlock / 4)) * 4;
  std::string body = attention.biases.empty() ? "four[0] = four[1] = four[2] = four[3] = 0;" : "";
  for (const Attention::Bias& bias : attention.biases) {
    const Expr row = bias.offset + Expr::index(kRowIndex, source.task().kernel.extents[kRowIndex]) * bias.strides[0];
    int width = bias.strides[1] == 1 ? 4 : 1;
    while (!schedule::is_multiple(row, width) || !schedule::is_multiple(attention.keys, width)) width /= 2;
    for (int first = 0; first < 4; first += width) {
      body +=
          format("{{\nconst auto part = Packed<{}, {}>::load(buffers[{}], {}, {} < present);\n",
                 element_name(bias.dtype), width, bias.slot, source.text(row + (key + first) * bias.strides[1]), first);
      for (int i = 0; i < width; ++i)
        body += format("four[{}] {}= part[{}];\n", first + i, &bias == attention.biases.data() ? "" : "+", i);
      body += "}\n";
    }
  }
  source.add_method("void bias(Index i0, Index i1, Index i2, int present, float* four)", body);
}

struct Configuration {
  bool by_warpgroups;
  int rows, stages;
};

std::int64_t width_of(const schedule::Kernel& kernel) { return kernel.extents[kColumnIndex].bounds().high; }

/// The columns of the panels in which wgmma reads a head of this size.
std::int64_t panel_for(std::int64_t size) { return round_up(size, 32) % 64 == 0 ? 64 : 32; }

int shared_bytes(const schedule::Kernel& kernel, const Configuration& config) {
  const auto pitch = [&](std::int64_t size) {
    return config.by_warpgroups ? round_up(size, 32) : round_up(size, 16) + 8;
  };
  const std::int64_t operands =
      config.rows * pitch(kernel.as<Attention>().depth) +
      config.stages * kKeyBlock * (pitch(kernel.as<Attention>().depth) + pitch(width_of(kernel)));
  return static_cast<int>(std::max(2 * operands, 4 * (round_up(width_of(kernel), 16) + 8) * config.rows));
}

Expr block_count(const schedule::Kernel& kernel, const Configuration& config) {
  return kernel.extents[kBatchIndex] * ceildiv(kernel.extents[kRowIndex], config.rows);
}

Variant generate(const Task& task, const Configuration& config) {
  const schedule::Kernel& kernel = task.kernel;
  const Attention& attention = kernel.as<Attention>();
  Source source(task);
  source.add_member(format("using Element = {};", element_name(attention.dtype)));
  source.add_constant("kKeyBlock", kKeyBlock);
  source.add_constant("kStages", config.stages);
  source.add_constant("kDepth", attention.depth);
  source.add_constant("kWidth", width_of(kernel));
  source.add_constant("kKeyPanel", panel_for(attention.depth));
  source.add_constant("kValuePanel", panel_for(width_of(kernel)));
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
  const bool small_heads = std::max(attention.depth, width_of(kernel)) <= 64;
  return source.finish(config.by_warpgroups ? "attention_wgmma" : "attention_mma",
                       {.threads = 2 * config.rows,
                        .shared_bytes = shared_bytes(kernel, config),
                        .blocks = block_count(kernel, config),
                        .spreads = true},
                       small_heads && config.rows >= 64 ? 256 / config.rows : 1);
}

}  // namespace

std::vector<Candidate> attention_candidates(const Task& task) {
  const schedule::Kernel& kernel = task.kernel;
  std::vector<Candidate> candidates;
  const auto consider = [&](const Configuration& config) {
    const bool has_spare_stage = config.stages > 2 && task.estimate(kernel.as<Attention>().keys) <= 2 * kKeyBlock;
    if (shared_bytes(kernel, config) > task.target.shared_bytes || has_spare_stage) return;
    const double waves = std::ceil(task.estimate(block_count(kernel, config)) / task.target.multiprocessors);
    const double cost =
        waves * std::max(config.rows, 64) * (config.stages == 2 ? 1 : 1.01) * (config.by_warpgroups ? 0.85 : 1);
    candidates.push_back(
        {format("{} {} queries, {} stages", config.by_warpgroups ? "wgmma" : "mma", config.rows, config.stages), cost,
         [=] { return generate(task, config); }});
  };
  for (const int stages : {2, 3}) {
    for (const int rows : {64, 32, 112, 128}) consider({false, rows, stages});
    if (!task.target.has_wgmma()) continue;
    for (const int rows : {64, 128}) consider({true, rows, stages});
  }
  return candidates;
}

}  // namespace isobit::cuda
