#include "dlpack.hpp"

#include <nanobind/ndarray.h>

#include <cstring>

#include "base/tensor.hpp"

namespace isobit::python {
namespace {

namespace nb = nanobind;
using Array = nb::ndarray<nb::ro>;

nb::dlpack::dtype to_dlpack(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Bool;
  if (is_float(dtype)) code = dtype == DType::bf16 ? Code::Bfloat : Code::Float;
  if (is_integer(dtype)) code = is_signed(dtype) ? Code::Int : Code::UInt;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_of(const Array& array) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (to_dlpack(static_cast<DType>(i)) == array.dtype()) return static_cast<DType>(i);
  }
  throw Error("its element type is not supported; convert it to the type that the engine lists");
}

Memory memory_of(const Array& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value: return Memory::host;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Memory::cuda;
    default: throw Error("it is neither in host nor in CUDA memory; copy it to the host");
  }
}

bool is_dense(const Array& array) {
  if (array.size() == 0) return true;
  std::int64_t stride = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0;) {
    if (array.shape(axis) != 1 && array.stride(axis) != stride) return false;
    stride *= array.shape_ptr()[axis];
  }
  return reinterpret_cast<std::uintptr_t>(array.data()) % array.itemsize() == 0;
}

Tensor dense_copy(const Array& array, const Tensor& view) {
  Tensor copy = Tensor::allocate(view.dtype, view.shape);
  const auto item = static_cast<std::int64_t>(array.itemsize());
  for (std::int64_t i = 0, count = copy.elements(); i < count; ++i) {
    std::int64_t offset = 0;
    std::int64_t rest = i;
    for (std::size_t axis = array.ndim(); axis-- > 0; rest /= view.shape[axis]) {
      offset += rest % view.shape[axis] * array.stride(axis);
    }
    std::memcpy(copy.as<char>() + i * item, view.as<char>() + offset * item, item);
  }
  return copy;
}

template <class... Framework>
nb::object share(nb::handle self, DType dtype, int device) {
  const auto& tensor = nb::cast<const Tensor&>(self);
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const bool on_gpu = tensor.memory == Memory::cuda;
  return nb::ndarray<Framework...>(tensor.data, shape.size(), shape.data(), self, nullptr, to_dlpack(dtype),
                                   on_gpu ? nb::device::cuda::value : nb::device::cpu::value, on_gpu ? device : 0)
      .cast(nb::rv_policy::reference);
}

}  // namespace

Tensor import_tensor(nb::handle source, bool writable) {
  Array array;
  if (writable) {
    nb::ndarray<> target;
    if (!nb::try_cast(source, target, false)) throw Error("it is not writable; pass a writable array");
    array = Array(target);
  } else if (!nb::try_cast(source, array, false)) {
    throw Error("it cannot be read through DLPack; pass a NumPy array");
  }
  Tensor view{.data = const_cast<void*>(array.data()),
              .dtype = dtype_of(array),
              .shape = Ints(array.shape_ptr(), array.shape_ptr() + array.ndim()),
              .memory = memory_of(array),
              .owner = std::make_shared<Array>(array)};
  if (is_dense(array)) return view;
  if (writable || view.memory == Memory::cuda) {
    throw Error("it is strided or misaligned; pass a contiguous row-major tensor, such as x.contiguous()");
  }
  return dense_copy(array, view);
}

nb::object export_tensor(nb::handle self, int device) {
  return share<>(self, nb::cast<const Tensor&>(self).dtype, device);
}

nb::object to_numpy(nb::handle self) {
  const auto& tensor = nb::cast<const Tensor&>(self);
  if (tensor.memory != Memory::host) throw Error("the tensor is on the GPU; take it through DLPack");
  return share<nb::numpy>(self, tensor.dtype == DType::bf16 ? DType::u16 : tensor.dtype, 0);
}

}  // namespace isobit::python
