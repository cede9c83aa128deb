// Holds the emulation of Hopper's tensor cores, in every instruction set, to results recorded on an H100.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <limits>

#include "base/file.hpp"
#include "base/tensor.hpp"
#include "base/text.hpp"
#include "cpu/backend.hpp"
#include "cpu/narrow_products.hpp"

namespace isobit::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::uint32_t kNan = 0x7fffffff;
constexpr std::int64_t kBlock = 16;

ir::TensorCoreRule rule_for(DType dtype) { return ir::tensor_core_rule(90, dtype).value(); }

template <class T>
std::vector<T> recorded(const std::string& name) {
  const MappedFile file(std::filesystem::path(ISOBIT_SOURCE_DIR) / "tests" / "data" / "h100_matmul" / name);
  std::vector<T> values(file.bytes().size() / sizeof(T));
  std::memcpy(values.data(), file.bytes().data(), file.bytes().size());
  return values;
}

/// The bits of a[16, 1024] times b[1024, 8], with the sum cut into `taps` runs of channels.
std::vector<std::uint32_t> multiply(const Isa& isa, DType dtype, const std::vector<std::uint16_t>& a,
                                    const std::vector<std::uint16_t>& b, std::int64_t taps) {
  constexpr std::int64_t kRows = 16;
  constexpr std::int64_t kDepth = 1024;
  constexpr std::int64_t kColumns = 8;
  std::vector<const void*> rows;
  for (std::int64_t tap = 0; tap < taps; ++tap) {
    for (std::int64_t row = 0; row < kRows; ++row) rows.push_back(&a.at(row * kDepth + tap * (kDepth / taps)));
  }
  std::vector<float> sums(kRows * kColumns);
  isa.narrow->accumulate({rows.data(), b.data(), sums.data(), kRows, kColumns, taps, kDepth / taps, kColumns, kColumns},
                         rule_for(dtype), 0);
  std::vector<std::uint32_t> bits(sums.size());
  std::memcpy(bits.data(), sums.data(), sums.size() * sizeof(float));
  return bits;
}

TEST(Hopper, GivesTheRecordedProducts) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const char* set : {"normal", "relu", "wide", "tiny"}) {
      const std::string name = format("{}_{}", name_of(dtype), set);
      const auto a = recorded<std::uint16_t>(name + "_a.bin");
      const auto b = recorded<std::uint16_t>(name + "_b.bin");
      const auto c = recorded<std::uint32_t>(name + "_c.bin");
      for (const Isa* isa : supported_isas()) {
        for (const std::int64_t taps : {1, 4})
          EXPECT_EQ(multiply(*isa, dtype, a, b, taps), c) << name << ", " << isa->name << ", " << taps << " taps";
      }
    }
  }
}

/// One block, whose other terms are zeros, added to an accumulator.
struct Sum {
  std::vector<double> a, b;
  float before;
  std::uint32_t result;
};

std::vector<double> all(double term) {
  std::vector<double> terms(kBlock, term);
  return terms;
}

Tensor block_of(DType dtype, std::vector<double> terms) {
  terms.resize(kBlock);
  Tensor block = Tensor::allocate(dtype, {kBlock});
  for (std::int64_t i = 0; i < kBlock; ++i) set_real(block, i, terms[i]);
  return block;
}

void expect_sums(DType dtype, const std::vector<Sum>& sums) {
  for (const Sum& sum : sums) {
    const Tensor a = block_of(dtype, sum.a);
    const Tensor b = block_of(dtype, sum.b);
    const void* row = a.data;
    for (const Isa* isa : supported_isas()) {
      float result = sum.before;
      isa->narrow->accumulate({&row, b.data, &result, 1, 1, 1, kBlock, 1, 1}, rule_for(dtype), 0);
      EXPECT_EQ(std::isnan(result) ? kNan : std::bit_cast<std::uint32_t>(result), sum.result)
          << format("{}, {}: {} + [{}] . [{}]", isa->name, name_of(dtype), sum.before, join(sum.a), join(sum.b));
    }
  }
}

TEST(Hopper, GivesTheRecordedZerosInfinitiesAndSubnormals) {
  const std::vector<Sum> sums{
      {all(-0.0), all(1), -0.0F, 0},
      {all(-0.0), all(1), 0, 0},
      {{1, -1}, {1, 1}, -0.0F, 0},
      {{-1}, {1}, 1, 0},
      {{1}, {1}, -1, 0},
      {{kInfinity}, {0}, 0, kNan},
      {{kInfinity, -kInfinity}, {1, 1}, 0, kNan},
      {{kInfinity}, {1}, -kInfinity, kNan},
      {{kInfinity}, {-1}, 1, 0xff800000},
      {{0}, {0}, 0x2cap-149F, 0x2ca},
      {{0}, {0}, -0x1p-149F, 0x80000001},
  };
  expect_sums(DType::f16, sums);
  expect_sums(DType::bf16, sums);
}

TEST(Hopper, GivesTheRecordedSumsBeyondTheRangeOfFloat32) {
  const std::vector<Sum> sums{
      {{0x1p100}, {0x1p100}, 0, 0x7f800000},
      {{-0x1p100}, {0x1p100}, 0, 0xff800000},
      {{0x1p100, 0x1p100}, {0x1p100, -0x1p100}, 1, 0},
      {{0x1p64}, {0x1p63}, 0x1p127F, 0x7f800000},
      {{0x1p52}, {0x1p51}, 0x1.fffffep127F, 0x7f7fffff},
      {{0x1p52}, {0x1p52}, 0x1.fffffep127F, 0x7f800000},
      {{-0x1p-100}, {0x1p-100}, 0, 0},
      {{-0x1p-100}, {0x1p-100}, -0.0F, 0},
      {{-0x1p-75}, {0x1p-75}, 0, 0},
      {{-0x1.8p-75}, {0x1p-74}, 0, 0x80000001},
      {all(0x1p-75), all(0x1p-76), 0, 0x4},
      {all(0x1p-78), all(0x1p-75), 0, 0x1},
      {{0x1p100, kInfinity}, {0x1p100, -1}, 0, 0xff800000},
      {{-0x1p-80}, {0x1p-80}, 0x7p-149F, 0x7},
      {{-0x1p-76}, {0x1p-76}, 0x7p-149F, 0x7},
      {{-0x1p-76}, {0x1p-75}, 0x7p-149F, 0x6},
      {{0x1p100, 0x1p100, 1}, {0x1p30, -0x1p30, 1}, 0, 0},
  };
  expect_sums(DType::bf16, sums);
}

TEST(Hopper, DropsTinyTermsWhereTheH100Does) {
  for (int exponent = 76; exponent <= 96; ++exponent) {
    expect_sums(DType::bf16,
                {{{0x1p-75, -0x1p-80}, {0x1p-74, std::ldexp(1.0, -exponent)}, 0, exponent <= 78 ? 0U : 1U}});
  }
}

}  // namespace
}  // namespace isobit::cpu
