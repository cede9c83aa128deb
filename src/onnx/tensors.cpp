#include "onnx/tensors.hpp"

#include <array>
#include <charconv>

#include "base/confinement.hpp"
#include "base/errors.hpp"
#include "base/text.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

std::size_t number_in(const proto::Tensor& tensor, std::string_view key, std::size_t otherwise) {
  const auto entry = tensor.external.find(key);
  if (entry == tensor.external.end()) return otherwise;
  const std::string digits(entry->second);
  const char* end = digits.data() + digits.size();
  std::size_t number = 0;
  const std::from_chars_result parsed = std::from_chars(digits.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end)
    reject("the {} of the external tensor '{}' is not a number", key, tensor.name);
  return number;
}

/// Two elements share a byte, the earlier in its low half.
Tensor widened_to_bytes(const Tensor& pairs, DType dtype, const Ints& shape) {
  Tensor result = Tensor::allocate(dtype, shape);
  const unsigned sign = dtype == DType::i8 ? 8 : 0;
  for (std::int64_t i = 0, count = result.elements(); i < count; ++i)
    result.as<std::uint8_t>()[i] = ((pairs.as<std::uint8_t>()[i / 2] >> (i % 2 * 4) & 15U) ^ sign) - sign;
  return result;
}

}  // namespace

DType to_dtype(std::int64_t type) {
  using enum DType;
  constexpr std::array<std::optional<DType>, 17> kTypes{std::nullopt, f32, u8,           i8,           u16, i16,
                                                        i32,          i64, std::nullopt, boolean,      f16, f64,
                                                        u32,          u64, std::nullopt, std::nullopt, bf16};
  if (type >= 0 && type < std::ssize(kTypes)) {
    if (const std::optional<DType> dtype = kTypes.at(type)) return *dtype;
  }
  if (type <= 0) reject("an element type is missing");
  const char* kind = type == 8   ? "strings"
                     : type < 16 ? "complex numbers"
                                 : "floats below 16 bits and integers below 8, except E4M3 around QuantizeLinear "
                                   "and DequantizeLinear, and 4-bit weights before the latter,";
  fail(
      "the element type {} is not supported: {} are out of scope. Use a file of this model with integers, bool or "
      "floats of 16 "
      "bits or more.",
      type, kind);
}

std::string_view TensorLoader::external_bytes(const proto::Tensor& tensor, std::size_t size) {
  if (folder_.empty())
    fail("the tensor '{}' is in an external file. Build from the model's path, so that the file can be found.",
         tensor.name);
  const auto location = tensor.external.find("location");
  if (location == tensor.external.end()) reject("the external tensor '{}' names no file", tensor.name);
  std::unique_ptr<MappedFile>& file = files_[location->second];
  if (!file) file = std::make_unique<MappedFile>(locate_beside_model(folder_, location->second, "the external data"));
  const std::size_t offset = number_in(tensor, "offset", 0);
  // Some writers give a length of 0 where they mean none.
  const std::size_t given = number_in(tensor, "length", 0);
  const std::size_t length = given != 0 ? given : size;
  if (offset > file->bytes().size() || length > file->bytes().size() - offset) {
    fail("the file '{}' ends before the tensor '{}' does. Download or export it again.", location->second, tensor.name);
  }
  return file->bytes().substr(offset, length);
}

Tensor TensorLoader::decode(const proto::Tensor& tensor) {
  if (tensor.type == kFloat8Type || has_four_bits(tensor.type)) {
    constexpr int kUnsigned8Type = 2;
    proto::Tensor bytes = tensor;
    bytes.type = kUnsigned8Type;
    if (has_four_bits(tensor.type)) bytes.shape = {(Tensor{.shape = tensor.shape}.elements() + 1) / 2};
    Tensor stored = decode(bytes);
    stored.dtype = kFloat8;
    return tensor.type == kFloat8Type
               ? stored
               : widened_to_bytes(stored, tensor.type == kSigned4Type ? DType::i8 : DType::u8, tensor.shape);
  }
  const Tensor wanted{.dtype = to_dtype(tensor.type), .shape = tensor.shape};
  // The file of an empty tensor may be missing, as downloads skip it.
  if (tensor.is_external && wanted.bytes() == 0) return Tensor::allocate(wanted.dtype, wanted.shape);
  const std::optional<std::string_view> raw = tensor.is_external ? external_bytes(tensor, wanted.bytes()) : tensor.raw;
  const bool listed_as_reals = is_float(wanted.dtype) && !is_half(wanted.dtype);
  const std::size_t found =
      raw ? raw->size() : (listed_as_reals ? tensor.reals.size() : tensor.integers.size()) * size_of(wanted.dtype);
  if (found != wanted.bytes()) {
    reject("the tensor '{}' has {} bytes, but {} {} needs {}", tensor.name, found, name_of(wanted.dtype),
           to_string(wanted.shape), wanted.bytes());
  }

  Tensor result = Tensor::allocate(wanted.dtype, wanted.shape);
  const std::int64_t count = result.elements();
  if (raw) {
    copy_out(result.data, *raw, tensor.is_external ? files_.at(tensor.external.at("location"))->forgetter() : copied_);
    for (std::int64_t i = 0; result.dtype == DType::boolean && i < count; ++i)
      set_integer(result, i, integer_at(result, i));
    return result;
  }
  // A list holds 16-bit floats as their bits.
  const Tensor bits{.data = result.data, .dtype = is_half(result.dtype) ? DType::u16 : result.dtype};
  for (std::int64_t i = 0; i < count; ++i) {
    if (listed_as_reals) {
      set_real(result, i, tensor.reals[i]);
    } else {
      set_integer(bits, i, tensor.integers[i]);
    }
  }
  return result;
}

ops::Value TensorLoader::load(ir::Builder& builder, const proto::Tensor& tensor) {
  if (const auto earlier = loaded_.find(&tensor); earlier != loaded_.end())
    return {builder, builder.add(earlier->second)};
  if (!tensor.indices) {
    const ops::Value constant(builder, builder.constant(decode(tensor)));
    loaded_.emplace(&tensor, constant.node());
    return constant;
  }
  const ops::Value values = load(builder, *tensor.values);
  const ops::Value indices = load(builder, *tensor.indices);
  const ops::Value zeros = ops::full(builder, values.dtype(), to_shape(tensor.shape), 0);
  if (indices.rank() == 2) return put_at(zeros, indices, values);
  return reshape(scatter(reshape(zeros, {-1}), {indices}, values), zeros.shape());
}

}  // namespace isobit::onnx
