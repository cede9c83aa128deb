// A GPU, and owners of what is created on it.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/tensor.hpp"
#include "cuda/captures.hpp"
#include "cuda/driver.hpp"
#include "cuda/target.hpp"

namespace isobit::cuda {

/// Keeps a driver object alive.
using Owned = std::shared_ptr<void>;

/// Its methods may be called from any thread. Like CUDA's runtime, it works in the context that is current when it is
/// created, if that one is on its GPU, and otherwise in the GPU's primary context.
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
  /// Memory for work on `stream`. Freeing waits for the whole GPU, so memory that `is_kept` serves the next request
  /// on that stream instead, if that is for as many bytes or at most `spare` fewer.
  [[nodiscard]] Owned borrow(std::size_t bytes, Handle stream, bool is_kept, std::size_t spare = 0) const;
  /// Makes the borrowed memory at any of `addresses` last as long as the graph that `stream` is capturing.
  void keep_for_capture(std::span<void* const> addresses, Handle stream) const;
  [[nodiscard]] Owned create_stream() const;
  /// Throws unless `stream` means, to the calling thread, a stream of this device's context. It takes no Scope.
  void check_stream(Handle stream) const;
  /// A kernel of a compiled module.
  [[nodiscard]] Owned load_kernel(const std::string& code, const std::string& name, int shared_bytes,
                                  bool wants_cache) const;
  /// Notes that work is being queued on `stream`. Returns whether the work just before it went to another stream.
  [[nodiscard]] bool follows_another_stream(Handle stream) const;

  /// Milliseconds between the start and the end of what `work` puts on `stream`.
  [[nodiscard]] double time(Handle stream, const std::function<void()>& work) const;

 private:
  struct Block {
    Owned memory;
    std::size_t bytes;
    Handle stream;
  };
  struct Loan {
    std::weak_ptr<void> owner;
    std::size_t bytes;
  };

  void take_back(const Block& block, bool is_kept) const;
  /// Another owner of the borrowed memory that holds `address`; null if there is none.
  [[nodiscard]] Owned share_borrowed(const void* address) const;

  int ordinal_;
  Handle context_ = nullptr;
  /// Unlike its handle, no later context has it.
  unsigned long long context_id_ = 0;
  Target target_;
  std::string name_;
  mutable std::atomic<Handle> latest_stream_{};
  mutable std::atomic<std::chrono::steady_clock::time_point> latest_time_{};
  mutable std::mutex pool_lock_;
  /// The oldest first.
  mutable std::vector<Block> idle_;
  mutable std::map<std::uintptr_t, Loan> loans_;
  mutable std::size_t idle_bytes_ = 0, lent_bytes_ = 0, most_lent_bytes_ = 0;
  mutable Captures captures_;
};

/// A GPU's architecture, found without creating a context on it. Throws NoGpu if there is no such GPU, and another
/// error if it cannot be used.
std::string architecture_of(int ordinal);
/// Throws if there is a GPU, but this process lost it in a fork.
void expect_no_fork();

/// The number of the GPU whose context is current; nothing if none is.
std::optional<int> current_ordinal();

}  // namespace isobit::cuda
