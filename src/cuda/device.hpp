// A GPU, and owners of what is created on it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/tensor.hpp"
#include "cuda/driver.hpp"
#include "cuda/target.hpp"

namespace isobit::cuda {

/// Keeps a driver object alive.
using Owned = std::shared_ptr<void>;

/// Its methods may be called from any thread. It works in the GPU's primary context, as PyTorch does.
class Device : public std::enable_shared_from_this<Device> {
 public:
  explicit Device(int ordinal);

  /// Makes the device's context current for its lifetime. Calls to the driver need one.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int ordinal() const { return ordinal_; }

  /// Takes over `handle`, and later gives it to `destroy`.
  [[nodiscard]] Owned own(Handle handle, Status (*destroy)(Handle)) const;
  [[nodiscard]] Owned allocate(std::size_t bytes) const;
  /// Memory for work on `stream`. Freeing waits for the whole GPU, so it is kept for the next request on that stream.
  [[nodiscard]] Owned borrow(std::size_t bytes, Handle stream) const;
  [[nodiscard]] Owned create_stream() const;
  /// The kernel of a compiled module.
  [[nodiscard]] Owned load_kernel(const std::string& code, int shared_bytes, bool wants_cache) const;

  /// Milliseconds between the start and the end of what `work` puts on `stream`.
  [[nodiscard]] double time(Handle stream, const std::function<void()>& work) const;

 private:
  int ordinal_;
  Handle context_ = nullptr;
  Target target_;
  std::string name_;
  mutable std::mutex idle_lock_;
  mutable std::multimap<std::pair<std::size_t, Handle>, Owned> idle_;
};

/// A GPU's architecture, found without creating a context on it. Throws if there is no such GPU.
std::string architecture_of(int ordinal);

}  // namespace isobit::cuda
