// Element types and host tensors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "isobit/tensor.hpp"

namespace isobit {

using Ints = std::vector<std::int64_t>;

constexpr int kDTypeCount = static_cast<int>(DType::boolean) + 1;

/// The types of quantised tensors, which no input or output has. They count as floats: they are computed in float32,
/// and a result is rounded to them and saturates. The first two hold whole numbers, and the last is E4M3.
constexpr DType kQInt8{kDTypeCount}, kQUInt8{kDTypeCount + 1}, kFloat8{kDTypeCount + 2};
constexpr int kInnerTypeCount = kDTypeCount + 3;

constexpr bool is_quantised(DType t) { return t > DType::boolean; }
constexpr bool is_quantised_integer(DType t) { return t == kQInt8 || t == kQUInt8; }
constexpr bool is_half(DType t) { return t == DType::f16 || t == DType::bf16; }
constexpr bool is_float(DType t) { return t <= DType::f64 || is_quantised(t); }
constexpr bool is_signed(DType t) { return t >= DType::i8 && t <= DType::i64; }
constexpr bool is_unsigned(DType t) { return t >= DType::u8 && t <= DType::u64; }
constexpr bool is_integer(DType t) { return is_signed(t) || is_unsigned(t); }

/// The type in which values of `t` are computed: f32, f64, i64 or u64.
constexpr DType compute_type(DType t) {
  if (t == DType::f64 || t == DType::u64) return t;
  return is_float(t) ? DType::f32 : DType::i64;
}

/// Element `index` of a host tensor. `integer_at` truncates and saturates a float, and keeps the bits of a u64.
double real_at(const Tensor& tensor, std::int64_t index);
std::int64_t integer_at(const Tensor& tensor, std::int64_t index);

/// Sets an element as a cast from float64 or int64 does.
void set_real(const Tensor& tensor, std::int64_t index, double value);
void set_integer(const Tensor& tensor, std::int64_t index, std::int64_t value);

/// "[1, 3, 224, 224]"
std::string to_string(const Ints& sizes);

}  // namespace isobit
