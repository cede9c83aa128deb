#include "c_api/boundary.hpp"

#include <new>

#include "ir/graph.hpp"

struct isobit_error {
  std::string message;
};

namespace isobit::c_api {
namespace {

static_assert(ISOBIT_BOOL == static_cast<int>(DType::boolean) && ISOBIT_CUDA == static_cast<int>(Memory::cuda));
static_assert(ISOBIT_WARNING == static_cast<int>(Severity::warning));

/// Stands for a lack of memory, and so needs none.
isobit_error* out_of_memory() {
  static isobit_error error;
  return &error;
}

/// C lets an enumeration hold any integer, which C++ must not read as that enumeration.
template <class Enumeration>
unsigned number_in(const Enumeration& value) {
  static_assert(sizeof value == sizeof(unsigned));
  unsigned number = 0;
  __builtin_memcpy(&number, &value, sizeof number);
  return number;
}

}  // namespace

isobit_error* current_error() noexcept {
  try {
    try {
      throw;
    } catch (const std::bad_alloc&) {
      return out_of_memory();
    } catch (const std::exception& error) {
      return new isobit_error{valid_utf8(error.what())};
    } catch (...) {
      return new isobit_error{"a callback or a plugin threw an exception. Catch it there."};
    }
  } catch (...) {
    return out_of_memory();
  }
}

void assign(Tensor& view, const isobit_tensor* tensor) {
  required(tensor, "tensor");
  if (number_in(tensor->dtype) > ISOBIT_BOOL || number_in(tensor->memory) > ISOBIT_CUDA ||
      tensor->rank > ir::kHighestRank) {
    fail("the tensor has dtype {}, memory {} and rank {}. Pass an isobit_dtype, an isobit_memory and a rank up to {}.",
         number_in(tensor->dtype), number_in(tensor->memory), tensor->rank, ir::kHighestRank);
  }
  if (tensor->rank != 0) required(tensor->shape, "tensor->shape");
  view.data = tensor->data;
  view.dtype = static_cast<DType>(tensor->dtype);
  view.memory = static_cast<Memory>(tensor->memory);
  view.shape.assign(tensor->shape, tensor->shape + tensor->rank);
}

}  // namespace isobit::c_api

const char* isobit_error_message(const isobit_error* error) {
  if (error == isobit::c_api::out_of_memory()) return "out of host memory. Use a smaller batch or free some memory.";
  return error == nullptr ? "" : error->message.c_str();
}

void isobit_error_destroy(isobit_error* error) {
  if (error != isobit::c_api::out_of_memory()) delete error;
}
