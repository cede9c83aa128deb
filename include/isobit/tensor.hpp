#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "isobit/error.hpp"

namespace isobit {

/// Element types. Engine files store these numbers.
enum class DType : std::uint8_t { f32, f16, bf16, f64, i8, i16, i32, i64, u8, u16, u32, u64, boolean };

/// Bytes per element.
ISOBIT_API std::size_t size_of(DType dtype);
/// NumPy's name for the type: "float32", "bfloat16", "bool".
ISOBIT_API std::string_view name_of(DType dtype);

enum class Memory : std::uint8_t { host, cuda };

/// A dense row-major array. Copies share the elements.
struct ISOBIT_API Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::vector<std::int64_t> shape{};
  Memory memory = Memory::host;
  /// Keeps `data` alive. Empty in a view of the caller's memory.
  std::shared_ptr<void> owner{};

  /// Uninitialised host memory, aligned to 64 bytes.
  static Tensor allocate(DType dtype, std::vector<std::int64_t> shape);

  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(elements()) * size_of(dtype); }
  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace isobit
