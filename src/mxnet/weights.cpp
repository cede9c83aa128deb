#include "mxnet/weights.hpp"

#include <array>
#include <cstring>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "ir/graph.hpp"

namespace isobit::mxnet {
namespace {

constexpr std::uint64_t kListMagic = 0x112;
/// An array starts with one of these or, in the oldest files, with its rank.
constexpr std::uint32_t kWithLongSizes = 0xf993fac8;
constexpr std::uint32_t kWithStorageType = 0xf993fac9;
constexpr std::uint32_t kWithScalars = 0xf993faca;

[[noreturn]] void damaged(std::string_view reason) {
  fail("the weights are not in MXNet's format, or they are damaged: {}. Export or download them again.", reason);
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) damaged("the file is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class Number>
  Number read() {
    Number number{};
    const std::string_view bytes = take(sizeof number);
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

 private:
  std::string_view rest_;
};

Weight read_array(Cursor& cursor) {
  const auto magic = cursor.read<std::uint32_t>();
  const bool oldest = magic < kWithLongSizes || magic > kWithScalars;
  if (!oldest && magic >= kWithStorageType && cursor.read<std::int32_t>() != 0)
    fail("a weight is sparse. Convert it with tostype('default'), and save the checkpoint again.");
  const std::uint32_t rank = oldest ? magic : cursor.read<std::uint32_t>();
  if (rank > ir::kHighestRank) damaged(format("an array has {} axes, and the limit is {}", rank, ir::kHighestRank));
  if (rank == 0 && magic != kWithScalars) damaged("an array was never initialised");
  Tensor wanted;
  for (std::uint32_t axis = 0; axis < rank; ++axis)
    wanted.shape.push_back(oldest ? cursor.read<std::uint32_t>() : cursor.read<std::int64_t>());
  cursor.read<std::uint64_t>();  // the device that it was on
  wanted.dtype = to_dtype(cursor.read<std::int32_t>());
  return {wanted.dtype, wanted.shape, cursor.take(wanted.bytes())};
}

}  // namespace

Tensor Weight::load() const {
  Tensor tensor = Tensor::allocate(dtype, shape);
  std::memcpy(tensor.data, bytes.data(), bytes.size());
  for (std::int64_t i = 0; dtype == DType::boolean && i < std::ssize(bytes); ++i)
    set_integer(tensor, i, integer_at(tensor, i));
  return tensor;
}

Weights parse_weights(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs"))
    fail("the weights are a Git LFS pointer. Run `git lfs pull` to fetch them.");
  Cursor cursor(bytes);
  if (cursor.read<std::uint64_t>() != kListMagic) damaged("the file starts with other bytes");
  cursor.read<std::uint64_t>();  // reserved
  const auto count = cursor.read<std::uint64_t>();
  kTensorLimit.check(static_cast<double>(count));
  std::vector<Weight> arrays;
  while (arrays.size() < count) arrays.push_back(read_array(cursor));
  if (cursor.read<std::uint64_t>() != count) damaged("the arrays have no names");

  Weights weights;
  for (Weight& array : arrays) {
    std::string_view name = cursor.take(cursor.read<std::uint64_t>());
    if (name.starts_with("arg:") || name.starts_with("aux:")) name.remove_prefix(4);
    if (!weights.emplace(name, std::move(array)).second) damaged(format("'{}' is there twice", valid_utf8(name)));
  }
  return weights;
}

DType to_dtype(std::int64_t flag) {
  using enum DType;
  constexpr std::array kTypes{f32, f64, f16, u8, i32, i8, i64, boolean, i16, u16, u32, u64, bf16};
  if (flag < 0 || flag >= std::ssize(kTypes)) reject("the element type {} is unknown", flag);
  return kTypes.at(flag);
}

}  // namespace isobit::mxnet
