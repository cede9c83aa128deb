#include "engine/tensor_core_probe.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <map>

#include "base/text.hpp"
#include "cpu/narrow_products.hpp"
#include "cuda/instruction_probe.hpp"
#include "engine/processor.hpp"
#include "math/hopper_exp2.hpp"

namespace isobit::engine {
namespace {

constexpr std::int64_t kRows = 16, kColumns = 8, kWarps = 128;

/// Numbers around a power of two, with some zeros among them, and perhaps some that are not finite.
struct Spread {
  int centre, width;
  bool has_specials = false;
};

void fill(const Tensor& tensor, Spread spread, std::uint64_t seed, int fraction_bits) {
  for (std::int64_t i = 0; i < tensor.elements(); ++i) {
    const std::uint64_t random = mix(seed, i);
    const double fraction = 1 + std::ldexp(static_cast<double>(random >> (64 - fraction_bits)), -fraction_bits);
    const auto exponent =
        spread.centre - spread.width + static_cast<int>((random >> 16U & 0xfffU) % (2 * spread.width + 1));
    const std::uint64_t kind = random >> 1U & 127U;
    double value = kind < 12 ? 0 : std::ldexp(fraction, exponent);
    if (spread.has_specials && kind < 3) value = kind == 0 ? std::nan("") : HUGE_VAL;
    set_real(tensor, i, (random & 1U) != 0 ? -value : value);
    if (fraction_bits < 23 && tensor.dtype == DType::f32) tensor.as<std::uint32_t>()[i] &= ~0x1fffU;
  }
}

/// One instruction: its operands as the threads hold them, and the sums that the rule gives.
void prepare_warp(const ir::TensorCoreRule& rule, std::uint64_t seed, cuda::InstructionOperands* threads,
                  float* wanted) {
  const bool is_f16 = rule.operands == DType::f16;
  const std::array<Spread, 8> spreads{{{0, 1},
                                       {0, 4},
                                       {0, is_f16 ? 14 : 30},
                                       {is_f16 ? -18 : -68, 6},
                                       {is_f16 ? -22 : -75, 3},
                                       {is_f16 ? 13 : 62, 2},
                                       {0, 2, true},
                                       {is_f16 ? -5 : 0, is_f16 ? 20 : 127}}};
  const Spread spread = spreads.at(seed % spreads.size());
  const auto size = static_cast<std::int64_t>(size_of(rule.operands));
  const std::int64_t depth = ir::kTensorCoreBytes / size, per_word = 4 / size;
  const Tensor a = Tensor::allocate(rule.operands, {kRows, depth}),
               b = Tensor::allocate(rule.operands, {depth, kColumns});
  const Tensor sums = Tensor::allocate(DType::f32, {kRows, kColumns});
  fill(a, spread, mix(seed, 1), 10);
  fill(b, spread, mix(seed, 2), 10);
  fill(sums, {2 * spread.centre, spread.width + 2, spread.has_specials}, mix(seed, 3), 23);
  const auto sum_of = [&](int lane, int i) {
    return sums.as<float>()[(lane / 4 + i / 2 * 8) * kColumns + lane % 4 * 2 + i % 2];
  };
  for (int lane = 0; lane < 32; ++lane) {
    cuda::InstructionOperands& own = threads[lane];
    for (int i = 0; i < 4; ++i) {
      own.a.at(i) = a.as<std::uint32_t>()[(lane / 4 + i % 2 * 8) * 8 + i / 2 * 4 + lane % 4];
      own.sums.at(i) = sum_of(lane, i);
    }
    for (std::int64_t i = 0; i < 2 * per_word; ++i) {
      const std::int64_t term = (i / per_word * 4 + lane % 4) * per_word + i % per_word;
      std::memcpy(reinterpret_cast<char*>(own.b.data()) + i * size, b.as<char>() + (term * kColumns + lane / 4) * size,
                  size);
    }
    own.exponent = -std::ldexp(static_cast<float>(mix(mix(seed, 4), lane) >> 40U), -16 - lane);
  }
  std::array<const void*, kRows> rows{};
  for (std::int64_t row = 0; row < kRows; ++row) rows.at(row) = a.as<char>() + row * ir::kTensorCoreBytes;
  cpu::select_isa().narrow->accumulate(
      {rows.data(), b.data, sums.as<float>(), kRows, kColumns, 1, depth, kColumns, kColumns}, rule, 0);
  for (int i = 0; i < 32 * 4; ++i) wanted[i] = sum_of(i / 4, i % 4);
}

}  // namespace

ProbeResult probe_tensor_cores(const cuda::Device& device) {
  const IeeeMode mode;
  const int architecture = device.target().architecture;
  ProbeResult result;
  std::vector<std::uint32_t> seen;
  const auto compare = [&](float found, float wanted) {
    const auto bits = [](float x) { return std::isnan(x) ? ~0U : std::bit_cast<std::uint32_t>(x); };
    seen.push_back(bits(found));
    result.differing += bits(found) != bits(wanted) ? 1 : 0;
  };
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    const ir::TensorCoreRule rule = ir::tensor_core_rule(architecture, dtype).value();
    std::vector<cuda::InstructionOperands> threads(32 * kWarps);
    std::vector<float> wanted(4 * threads.size());
    for (std::int64_t warp = 0; warp < kWarps; ++warp)
      prepare_warp(rule, static_cast<std::uint64_t>(dtype) * kWarps + warp, &threads[32 * warp], &wanted[128 * warp]);
    const std::vector<cuda::InstructionOperands> given = threads;
    cuda::run_instructions(device, dtype, threads);
    for (std::size_t i = 0; i < wanted.size(); ++i) compare(threads[i / 4].sums.at(i % 4), wanted[i]);
    for (std::size_t i = 0; ir::has_hopper_exp2(architecture) && i < threads.size(); ++i)
      compare(threads[i].exponent, math::hopper_exp2(given[i].exponent));
  }
  result.results = std::ssize(seen);
  result.digest = hash_bytes(seen.data(), seen.size() * sizeof seen[0]).hex().substr(0, 8);
  return result;
}

Tensor replay_instructions(std::string_view architecture, std::string_view format, const Tensor& a, const Tensor& b,
                           const Tensor& c) {
  const std::map<std::string_view, DType> types{
      {"float16", DType::f16}, {"bfloat16", DType::bf16}, {"tf32", DType::f32}, {"e4m3", kFloat8}, {"e5m2", kFloat8}};
  std::optional<ir::TensorCoreRule> rule;
  if (types.contains(format)) rule = ir::tensor_core_rule(architecture_of(architecture), types.at(format));
  if (!rule) fail("there is no rule for {} on {}. docs/numerics.md lists those that there are.", format, architecture);
  // E5M2 is float16 with fewer bits of fraction.
  if (format == "e5m2") rule->operands = DType::f16;
  const auto is_readable = [](const Tensor& x) { return x.dtype == DType::f32 && x.memory == Memory::host; };
  if (a.shape.size() != 2 || b.shape != a.shape || c.shape != Ints{a.shape[0]} || !is_readable(a) || !is_readable(b) ||
      !is_readable(c))
    fail("the operands do not fit each other. Pass float32 arrays of the shapes [n, k], [n, k] and [n].");

  const IeeeMode mode;
  const cpu::Isa& isa = cpu::select_isa();
  const std::int64_t depth = a.shape[1];
  const Tensor left = Tensor::allocate(rule->operands, {depth}), right = Tensor::allocate(rule->operands, {depth});
  Tensor sums = Tensor::allocate(DType::f32, c.shape);
  for (std::int64_t i = 0; i < c.shape[0]; ++i) {
    isa.store(rule->operands)(left.data, 1, a.as<float>() + i * depth, depth);
    isa.store(rule->operands)(right.data, 1, b.as<float>() + i * depth, depth);
    sums.as<float>()[i] = c.as<float>()[i];
    const void* row = left.data;
    isa.narrow->accumulate({&row, right.data, sums.as<float>() + i, 1, 1, 1, depth, 1, 1}, *rule, 0);
  }
  return sums;
}

}  // namespace isobit::engine
