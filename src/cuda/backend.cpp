#include "cuda/backend.hpp"

#include <bit>

#include "base/text.hpp"
#include "cuda/launcher.hpp"

namespace isobit::cuda {
namespace {

class Executable : public schedule::Executable {
 public:
  Executable(const Device* device, const schedule::Plan& plan, std::vector<CompiledKernel> kernels)
      : device_(device), plan_(plan), kernels_(std::move(kernels)) {}

  [[nodiscard]] std::unique_ptr<schedule::Launcher> create_launcher() const override {
    return cuda::create_launcher(*device_, plan_, kernels_);
  }
  [[nodiscard]] std::string configuration(int kernel) const override { return kernels_[kernel].name; }

 private:
  const Device* device_;
  const schedule::Plan& plan_;
  std::vector<CompiledKernel> kernels_;
};

class Backend : public schedule::Backend {
 public:
  explicit Backend(Options options) : options_(std::move(options)), device_(options_.device.get()) {}

  std::unique_ptr<schedule::Executable> compile(const schedule::Plan& plan,
                                                std::span<const std::int64_t> typical) override {
    return std::make_unique<Executable>(device_, plan, select_kernels(plan, typical, options_, has_reported_loss_));
  }

  [[nodiscard]] bool can_run() const override { return device_ != nullptr; }
  [[nodiscard]] Memory memory() const override { return Memory::cuda; }

  [[nodiscard]] bool can_address(const Tensor& tensor) const override {
    constexpr int kDeviceOrdinal = 9;
    constexpr std::uintptr_t kWidestAccess = 16;
    if (tensor.memory == Memory::host || tensor.bytes() == 0) return false;
    const Device::Scope scope(*device_);
    int ordinal = -1;
    if (driver().cuPointerGetAttribute(&ordinal, kDeviceOrdinal, tensor.data) != 0 || ordinal != device_->ordinal()) {
      fail("it is not in the memory of GPU {}. Move it there, or build with that tensor's device", device_->ordinal());
    }
    return reinterpret_cast<std::uintptr_t>(tensor.data) % kWidestAccess == 0;
  }

  [[nodiscard]] Tensor allocate(DType dtype, Ints shape, Stream stream) const override {
    Tensor tensor{.dtype = dtype, .shape = std::move(shape), .memory = Memory::cuda};
    // Eight sizes per doubling, so that shapes which differ a little share blocks.
    const auto step = static_cast<std::int64_t>(std::max<std::size_t>(std::bit_floor(tensor.bytes()) / 8, 512));
    tensor.owner = device_->borrow(round_up(static_cast<std::int64_t>(tensor.bytes()), step), stream, true);
    tensor.data = tensor.owner.get();
    return tensor;
  }

  [[nodiscard]] Tensor allocate_workspace(std::int64_t bytes, Stream stream, bool is_limited) const override {
    const Owned memory = device_->borrow(bytes, stream, !is_limited, is_limited ? 0 : bytes / 8);
    return {memory.get(), DType::u8, {bytes}, Memory::cuda, memory};
  }

  [[nodiscard]] Tensor allocate_lasting(std::int64_t bytes) const override {
    const Owned memory = device_->allocate(bytes);
    return {memory.get(), DType::u8, {bytes}, Memory::cuda, memory};
  }

  [[nodiscard]] bool drain(Stream next) const override {
    const Device::Scope scope(*device_);
    if (is_capturing(next)) return false;
    check(driver().cuCtxSynchronize(), "finish its work");
    return true;
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) const override {
    device_->check_stream(stream);
    const Device::Scope scope(*device_);
    if (bytes != 0) check(driver().cuMemcpyAsync(to, from, bytes, stream), "copy a tensor");
  }

  void synchronize(Stream stream) const override {
    const Device::Scope scope(*device_);
    wait_for(stream);
  }

  void keep_for_capture(std::span<void* const> buffers, Stream stream) const override {
    device_->check_stream(stream);
    const Device::Scope scope(*device_);
    if (is_capturing(stream)) device_->keep_for_capture(buffers, stream);
  }

  void with_processor(const std::function<void()>& work) const override {
    const Device::Scope scope(*device_);
    work();
  }

  [[nodiscard]] double time(Stream stream, const std::function<void()>& work) const override {
    return device_->time(stream, work);
  }

 private:
  Options options_;
  const Device* device_;
  bool has_reported_loss_ = false;
};

}  // namespace

std::unique_ptr<schedule::Backend> create_backend(Options options) {
  return std::make_unique<Backend>(std::move(options));
}

}  // namespace isobit::cuda
