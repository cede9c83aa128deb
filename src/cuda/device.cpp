#include "cuda/device.hpp"

#include <algorithm>
#include <bit>

#include "base/expr.hpp"
#include "base/text.hpp"

namespace isobit::cuda {
namespace {

enum Attribute : std::uint8_t { kMultiprocessors = 16, kMajor = 75, kMinor = 76, kSharedBytes = 97 };

int handle_of(int ordinal) {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "be counted");
  if (ordinal < 0 || ordinal >= count)
    fail("there is no GPU number {}: this machine shows {}. Pass a device below that.", ordinal, count);
  int device = 0;
  check(driver().cuDeviceGet(&device, ordinal), "be found");
  return device;
}

int attribute(int device, Attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device), "report its limits");
  return value;
}

}  // namespace

std::string architecture_of(int ordinal) {
  const int device = handle_of(ordinal);
  return format("sm_{}{}", attribute(device, kMajor), attribute(device, kMinor));
}

Device::Device(int ordinal) : ordinal_(ordinal), target_(target_named(architecture_of(ordinal))) {
  const int device = handle_of(ordinal);
  target_.multiprocessors = attribute(device, kMultiprocessors);
  target_.shared_bytes = std::min(target_.shared_bytes, attribute(device, kSharedBytes));
  std::array<char, 128> name{};
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "report its name");
  name_ = name.data();
  // Never released: creating a context takes longer than most builds.
  check(driver().cuDevicePrimaryCtxRetain(&context_, device), "create a context");
}

Device::Scope::Scope(const Device& device) {
  check(driver().cuCtxPushCurrent_v2(device.context_), "enter its context");
}

Device::Scope::~Scope() {
  Handle popped = nullptr;
  driver().cuCtxPopCurrent_v2(&popped);
}

Owned Device::own(Handle handle, Status (*destroy)(Handle)) const {
  // At exit, or after a fork, the context is gone and there is nothing left to destroy.
  return {handle, [context = context_, destroy](Handle doomed) {
            if (driver().cuCtxPushCurrent_v2(context) != 0) return;
            destroy(doomed);
            driver().cuCtxPopCurrent_v2(&doomed);
          }};
}

Owned Device::allocate(std::size_t bytes) const {
  const Scope scope(*this);
  void* memory = nullptr;
  bytes = std::max<std::size_t>(bytes, 1);
  if (driver().cuMemAlloc_v2(&memory, bytes) != 0) {
    const std::scoped_lock lock(idle_lock_);
    idle_.clear();
    check(driver().cuMemAlloc_v2(&memory, bytes), format("allocate {} bytes", bytes));
  }
  return own(memory, driver().cuMemFree_v2);
}

Owned Device::borrow(std::size_t bytes, Handle stream) const {
  constexpr std::size_t kMostIdle = 64;
  // Eight sizes per doubling, so that shapes which differ a little share blocks.
  const auto step = static_cast<std::int64_t>(std::max<std::size_t>(std::bit_floor(bytes) / 8, 512));
  const std::pair key{static_cast<std::size_t>(round_up(static_cast<std::int64_t>(bytes), step)), stream};
  Owned block;
  {
    const std::scoped_lock lock(idle_lock_);
    if (const auto found = idle_.find(key); found != idle_.end()) block = std::move(idle_.extract(found).mapped());
  }
  if (!block) block = allocate(key.first);
  return {block.get(), [block, key, weak = weak_from_this()](void*) {
            const std::shared_ptr<const Device> device = weak.lock();
            if (!device) return;
            const std::scoped_lock lock(device->idle_lock_);
            if (device->idle_.size() == kMostIdle) device->idle_.erase(std::prev(device->idle_.end()));
            device->idle_.emplace(key, block);
          }};
}

Owned Device::create_stream() const {
  constexpr unsigned kNonBlocking = 1;
  const Scope scope(*this);
  Handle stream = nullptr;
  check(driver().cuStreamCreate(&stream, kNonBlocking), "create a stream");
  return own(stream, driver().cuStreamDestroy_v2);
}

Owned Device::load_kernel(const std::string& code, int shared_bytes, bool wants_cache) const {
  constexpr int kDynamicSharedBytes = 8;
  constexpr int kSharedCarveout = 9;
  const Scope scope(*this);
  Handle module = nullptr;
  check(driver().cuModuleLoadData(&module, code.data()), "load a kernel");
  Owned owner = own(module, driver().cuModuleUnload);
  Handle function = nullptr;
  check(driver().cuModuleGetFunction(&function, module, "isobit_kernel"), "find a kernel");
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
  check(driver().cuEventSynchronize(events[1].get()), "finish its work");
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, events[0].get(), events[1].get()), "time its work");
  return milliseconds;
}

}  // namespace isobit::cuda
