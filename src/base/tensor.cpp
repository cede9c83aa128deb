#include "base/tensor.hpp"

#include <sys/mman.h>

#include <array>
#include <cstdlib>

#include "base/text.hpp"
#include "math/element.hpp"

namespace isobit {
namespace {

struct TypeFacts {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<TypeFacts, kInnerTypeCount> kTypes{{{"float32", 4},
                                                         {"float16", 2},
                                                         {"bfloat16", 2},
                                                         {"float64", 8},
                                                         {"int8", 1},
                                                         {"int16", 2},
                                                         {"int32", 4},
                                                         {"int64", 8},
                                                         {"uint8", 1},
                                                         {"uint16", 2},
                                                         {"uint32", 4},
                                                         {"uint64", 8},
                                                         {"bool", 1},
                                                         {"qint8", 1},
                                                         {"quint8", 1},
                                                         {"float8", 1}}};

template <class Number>
void set_float(const Tensor& tensor, std::int64_t index, Number value) {
  if (is_quantised(tensor.dtype)) {
    const float real = math::to_float_odd(value);
    tensor.as<std::uint8_t>()[index] = tensor.dtype == kQInt8    ? static_cast<std::uint8_t>(math::QInt8::encode(real))
                                       : tensor.dtype == kQUInt8 ? math::QUInt8::encode(real)
                                                                 : math::Float8::encode(real);
    return;
  }
  switch (tensor.dtype) {
    case DType::f16: tensor.as<std::uint16_t>()[index] = math::float_to_f16(math::to_float_odd(value)); break;
    case DType::bf16: tensor.as<std::uint16_t>()[index] = math::float_to_bf16(math::to_float_odd(value)); break;
    case DType::f32: tensor.as<float>()[index] = static_cast<float>(value); break;
    default: tensor.as<double>()[index] = static_cast<double>(value);
  }
}

}  // namespace

std::size_t size_of(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)).size; }
std::string_view name_of(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)).name; }

std::int64_t Tensor::elements() const {
  constexpr std::int64_t kMost = std::int64_t{1} << 56;
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > kMost) {
      fail("no tensor can have the shape {}. Check the sizes in the model and its inputs.", to_string(shape));
    }
  }
  return count;
}

Tensor Tensor::allocate(DType dtype, std::vector<std::int64_t> shape) {
  constexpr std::size_t kCacheLine = 64;
  constexpr std::size_t kHugePage = 2 << 20;
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  const std::size_t alignment = tensor.bytes() >= 2 * kHugePage ? kHugePage : kCacheLine;
  tensor.data = std::aligned_alloc(alignment, (tensor.bytes() / alignment + 1) * alignment);
  if (tensor.data == nullptr) {
    fail("out of host memory for {} bytes. Use a smaller batch or free some memory.", tensor.bytes());
  }
  // Huge pages make both the first touch and every later walk through the tensor cheaper.
  if (alignment == kHugePage) madvise(tensor.data, tensor.bytes() / kHugePage * kHugePage, MADV_HUGEPAGE);
  tensor.owner.reset(tensor.data, std::free);
  return tensor;
}

double real_at(const Tensor& tensor, std::int64_t index) {
  if (tensor.dtype == kQInt8) return tensor.as<std::int8_t>()[index];
  if (tensor.dtype == kQUInt8) return tensor.as<std::uint8_t>()[index];
  if (tensor.dtype == kFloat8) return math::Float8::decode(tensor.as<std::uint8_t>()[index]);
  switch (tensor.dtype) {
    case DType::f32: return tensor.as<float>()[index];
    case DType::f16: return math::f16_to_float(tensor.as<std::uint16_t>()[index]);
    case DType::bf16: return math::bf16_to_float(tensor.as<std::uint16_t>()[index]);
    case DType::f64: return tensor.as<double>()[index];
    case DType::u64: return static_cast<double>(tensor.as<std::uint64_t>()[index]);
    default: return static_cast<double>(integer_at(tensor, index));
  }
}

std::int64_t integer_at(const Tensor& tensor, std::int64_t index) {
  switch (tensor.dtype) {
    case DType::i8: return tensor.as<std::int8_t>()[index];
    case DType::i16: return tensor.as<std::int16_t>()[index];
    case DType::i32: return tensor.as<std::int32_t>()[index];
    case DType::i64:
    case DType::u64: return tensor.as<std::int64_t>()[index];
    case DType::u8: return tensor.as<std::uint8_t>()[index];
    case DType::u16: return tensor.as<std::uint16_t>()[index];
    case DType::u32: return tensor.as<std::uint32_t>()[index];
    case DType::boolean: return tensor.as<std::uint8_t>()[index] != 0 ? 1 : 0;
    default: return math::to_signed(real_at(tensor, index), 64);
  }
}

void set_real(const Tensor& tensor, std::int64_t index, double value) {
  const int bits = static_cast<int>(8 * size_of(tensor.dtype));
  if (is_float(tensor.dtype)) {
    set_float(tensor, index, value);
  } else if (is_signed(tensor.dtype)) {
    set_integer(tensor, index, math::to_signed(value, bits));
  } else if (is_unsigned(tensor.dtype)) {
    set_integer(tensor, index, static_cast<std::int64_t>(math::to_unsigned(value, bits)));
  } else {
    set_integer(tensor, index, value != 0 ? 1 : 0);
  }
}

void set_integer(const Tensor& tensor, std::int64_t index, std::int64_t value) {
  if (is_float(tensor.dtype)) return set_float(tensor, index, static_cast<math::i64>(value));
  if (tensor.dtype == DType::boolean) value = value != 0 ? 1 : 0;
  switch (size_of(tensor.dtype)) {
    case 1: tensor.as<std::uint8_t>()[index] = static_cast<std::uint8_t>(value); break;
    case 2: tensor.as<std::uint16_t>()[index] = static_cast<std::uint16_t>(value); break;
    case 4: tensor.as<std::uint32_t>()[index] = static_cast<std::uint32_t>(value); break;
    default: tensor.as<std::int64_t>()[index] = value;
  }
}

std::string to_string(const Ints& sizes) { return "[" + join(sizes) + "]"; }

}  // namespace isobit
