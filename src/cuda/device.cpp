#include "cuda/device.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace isobit::cuda {
namespace {

enum Attribute : std::uint8_t { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kSharedBytes = 97 };

int handle_of(int ordinal) {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "be counted");
  if (ordinal < 0 || ordinal >= count)
    throw NoGpu(format("there is no GPU number {}: this machine shows {}. Pass a device below that.", ordinal, count));
  int device = 0;
  check(driver().cuDeviceGet(&device, ordinal), "be found");
  return device;
}

int attribute(int device, Attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device), "report its limits");
  return value;
}

std::string name_of_device(int device) {
  std::array<char, 128> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "report its name");
  return name.data();
}

Handle current_context() {
  Handle context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "find its context");
  return context;
}

/// Lets this thread allocate and free while a stream is being captured, which would otherwise spoil the capture.
class OutsideCapture {
 public:
  OutsideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  static constexpr int kRelaxed = 2;
  int mode_ = kRelaxed;
};

}  // namespace

std::optional<int> current_ordinal() {
  // Asking for the device without a context is an error, which compute-sanitizer would report to the user.
  int device = 0;  // The driver's handle of a device is its number.
  if (current_context() == nullptr || driver().cuCtxGetDevice(&device) != 0) return std::nullopt;
  return device;
}

std::string architecture_of(int ordinal) {
  const int device = handle_of(ordinal);
  const int architecture = 10 * attribute(device, kMajor) + attribute(device, kMinor);
  if (architecture < kOldestArchitecture) {
    fail("GPU {} ({}) is too old: it is sm_{}. Use one from sm_{} (Turing) on.", ordinal, name_of_device(device),
         architecture, kOldestArchitecture);
  }
  return format("sm_{}", architecture);
}

Device::Device(int ordinal) : ordinal_(ordinal), target_(target_named(architecture_of(ordinal))) {
  const int device = handle_of(ordinal);
  target_.multiprocessors = attribute(device, kMultiprocessors);
  target_.shared_bytes = std::min(target_.shared_bytes, attribute(device, kSharedBytes));
  name_ = name_of_device(device);
  if (current_ordinal() == ordinal) {
    context_ = current_context();
  } else {
    // Never released: creating a context takes longer than most builds.
    check(driver().cuDevicePrimaryCtxRetain(&context_, device), "create a context");
  }
  check(driver().cuCtxGetId(context_, &context_id_), "identify its context");
}

Device::Scope::Scope(const Device& device) {
  check(driver().cuCtxPushCurrent_v2(device.context_), "enter its context");
}

Device::Scope::~Scope() {
  Handle popped = nullptr;
  driver().cuCtxPopCurrent_v2(&popped);
}

Owned Device::own(Handle handle, Status (*destroy)(Handle)) const {
  return {handle, [context = context_, expected = context_id_, destroy](Handle doomed) {
            // At exit, after a fork, or once its owner has destroyed the context, there is nothing left to destroy.
            unsigned long long id = 0;
            if (driver().cuCtxGetId(context, &id) != 0 || id != expected) return;
            if (driver().cuCtxPushCurrent_v2(context) != 0) return;
            const OutsideCapture outside;
            destroy(doomed);
            driver().cuCtxPopCurrent_v2(&doomed);
          }};
}

Owned Device::allocate(std::size_t bytes) const {
  const Scope scope(*this);
  const OutsideCapture outside;
  void* memory = nullptr;
  bytes = std::max<std::size_t>(bytes, 1);
  if (driver().cuMemAlloc_v2(&memory, bytes) != 0) {
    const std::scoped_lock lock(pool_lock_);
    idle_.clear();
    idle_bytes_ = 0;
    check(driver().cuMemAlloc_v2(&memory, bytes), format("allocate {} bytes", bytes));
  }
  return own(memory, driver().cuMemFree_v2);
}

Owned Device::borrow(std::size_t bytes, Handle stream, bool is_kept, std::size_t spare) const {
  captures_.release_unused();
  Block block{nullptr, bytes, stream};
  {
    const std::scoped_lock lock(pool_lock_);
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Block& idle) {
      return bytes <= idle.bytes && idle.bytes <= bytes + spare && idle.stream == stream;
    });
    if (found != idle_.rend()) {
      block = std::move(*found);
      idle_.erase(std::prev(found.base()));
      idle_bytes_ -= block.bytes;
    }
  }
  if (!block.memory) block.memory = allocate(block.bytes);
  Owned loan(block.memory.get(), [block, is_kept, weak = weak_from_this()](void*) mutable {
    if (const std::shared_ptr<const Device> device = weak.lock()) device->take_back(block, is_kept);
    block.memory = nullptr;
  });
  const std::scoped_lock lock(pool_lock_);
  lent_bytes_ += block.bytes;
  most_lent_bytes_ = std::max(most_lent_bytes_, lent_bytes_);
  loans_[reinterpret_cast<std::uintptr_t>(loan.get())] = {loan, block.bytes};
  return loan;
}

void Device::take_back(const Block& block, bool is_kept) const {
  constexpr std::size_t kMostIdleBlocks = 1024;
  constexpr std::size_t kSpareBytes = 64 << 20;
  std::vector<Block> surplus;  // freed once the lock is released
  const std::scoped_lock lock(pool_lock_);
  loans_.erase(reinterpret_cast<std::uintptr_t>(block.memory.get()));
  lent_bytes_ -= block.bytes;
  if (!is_kept) return;
  idle_.push_back(block);
  idle_bytes_ += block.bytes;
  // Twice what was ever in use at one time is enough for runs that repeat, also at a few shapes in turn.
  while (idle_.size() > kMostIdleBlocks || lent_bytes_ + idle_bytes_ > 2 * most_lent_bytes_ + kSpareBytes) {
    idle_bytes_ -= idle_.front().bytes;
    surplus.push_back(std::move(idle_.front()));
    idle_.erase(idle_.begin());
  }
}

Owned Device::share_borrowed(const void* address) const {
  const auto position = reinterpret_cast<std::uintptr_t>(address);
  const std::scoped_lock lock(pool_lock_);
  const auto after = loans_.upper_bound(position);
  if (after == loans_.begin()) return nullptr;
  const auto& [start, loan] = *std::prev(after);
  return position < start + loan.bytes ? loan.owner.lock() : nullptr;
}

void Device::keep_for_capture(std::span<void* const> addresses, Handle stream) const {
  captures_.release_unused();
  Captures::Memory memory;
  for (const void* address : addresses) {
    if (Owned loan = share_borrowed(address)) memory.insert(std::move(loan));
  }
  if (!memory.empty()) captures_.hold(std::move(memory), stream);
}

void Device::check_stream(Handle stream) const {
  constexpr std::uintptr_t kLastDefaultStream = 2;
  if (reinterpret_cast<std::uintptr_t>(stream) <= kLastDefaultStream) {
    if (current_context() == context_ || current_ordinal() != ordinal_) return;
    fail(
        "another CUDA context is current than the one in which the engine was built or loaded, so the default stream "
        "is not the engine's. Make that context current, or load the engine again in this one.");
  }
  Handle context = nullptr;
  check(driver().cuStreamGetCtx(stream, &context), "inspect the stream");
  if (context == context_) return;
  fail(
      "the stream belongs to another CUDA context than the engine. Build or load the engine while the stream's "
      "context is current, and for the stream's GPU.");
}

bool Device::follows_another_stream(Handle stream) const {
  // About the length of a small model's run.
  constexpr std::chrono::microseconds kOverlap{100};
  const auto now = std::chrono::steady_clock::now();
  const bool is_soon = now - latest_time_.exchange(now, std::memory_order_relaxed) < kOverlap;
  return latest_stream_.exchange(stream, std::memory_order_relaxed) != stream && is_soon;
}

Owned Device::create_stream() const {
  constexpr unsigned kNonBlocking = 1;
  const Scope scope(*this);
  Handle stream = nullptr;
  check(driver().cuStreamCreate(&stream, kNonBlocking), "create a stream");
  return own(stream, driver().cuStreamDestroy_v2);
}

Owned Device::load_kernel(const std::string& code, const std::string& name, int shared_bytes, bool wants_cache) const {
  constexpr int kDynamicSharedBytes = 8;
  constexpr int kSharedCarveout = 9;
  const Scope scope(*this);
  Handle module = nullptr;
  check(driver().cuModuleLoadData(&module, code.data()), "load a kernel");
  Owned owner = own(module, driver().cuModuleUnload);
  Handle function = nullptr;
  check(driver().cuModuleGetFunction(&function, module, name.c_str()), "find a kernel");
  check(driver().cuFuncSetAttribute(function, kDynamicSharedBytes, shared_bytes), "reserve shared memory");
  // Kernels that divide the first-level cache differently cannot share a multiprocessor, and so cannot overlap.
  if (!wants_cache) check(driver().cuFuncSetAttribute(function, kSharedCarveout, 100), "reserve shared memory");
  return {std::move(owner), function};
}

double Device::time(Handle stream, const std::function<void()>& work) const {
  const Scope scope(*this);
  std::array<Owned, 2> events;
  for (Owned& event : events) {
    Handle handle = nullptr;
    check(driver().cuEventCreate(&handle, 0), "create an event");
    event = own(handle, driver().cuEventDestroy_v2);
  }
  check(driver().cuEventRecord(events[0].get(), stream), "record an event");
  work();
  check(driver().cuEventRecord(events[1].get(), stream), "record an event");
  wait_for(stream);
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, events[0].get(), events[1].get()), "time its work");
  return milliseconds;
}

}  // namespace isobit::cuda
