#include "cuda/driver.hpp"

#include <dlfcn.h>

#include <chrono>
#include <thread>

#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "cuda/device.hpp"

namespace isobit::cuda {
namespace {

constexpr Status kOutOfMemory = 2;
constexpr Status kNotInitialised = 3;
constexpr Status kStubLibrary = 34;
constexpr Status kNoDevice = 100;
constexpr Status kNotReady = 600;

std::string explain(const Driver& functions, Status status) {
  const char* text = nullptr;
  const bool is_known = functions.cuGetErrorString != nullptr && functions.cuGetErrorString(status, &text) == 0;
  return is_known ? text : format("CUDA error {}", status);
}

Driver load() {
  constexpr int kOldestVersion = 12000;
  constexpr int kFirstWithEdgeData = 12030;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw NoGpu("there is no NVIDIA driver: libcuda.so.1 was not found. Install the driver.");
  Driver functions;
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  const char* missing = nullptr;
#define ISOBIT_FIND(name, ...) missing = find(functions.name, #name) ? missing : #name;
  ISOBIT_DRIVER_FUNCTIONS(ISOBIT_FIND)
#undef ISOBIT_FIND
  // Whether a GPU is there comes first: the age of a driver without one is of no interest.
  if (const Status status = functions.cuInit != nullptr ? functions.cuInit(0) : 0) {
    const std::string message =
        format("the NVIDIA driver did not start: {}. Check that nvidia-smi shows a GPU.", explain(functions, status));
    if (status == kNoDevice || status == kStubLibrary) throw NoGpu(message);
    throw Error(message);
  }
  if (missing != nullptr) fail("the NVIDIA driver is too old: it lacks {}. Install version 535 or later.", missing);
  functions.cuDriverGetVersion(&functions.version);
  if (functions.version < kOldestVersion) {
    fail("the NVIDIA driver is too old: it supports CUDA {}.{}. Install version 535 or later.",
         functions.version / 1000, functions.version % 1000 / 10);
  }
  if (functions.version >= kFirstWithEdgeData) find(functions.cuGraphAddDependencies_v2, "cuGraphAddDependencies_v2");
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver functions = load();
  return functions;
}

void expect_no_fork() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  const auto start =
      reinterpret_cast<decltype(Driver::cuInit)>(library != nullptr ? dlsym(library, "cuInit") : nullptr);
  if (start != nullptr && start(0) == kNotInitialised) {
    fail(R"(CUDA was started before this process was forked, and does not survive that. Start it with spawn, or pass )"
         R"(target="cpu".)");
  }
}

void wait_for(Handle stream) {
  // The driver's own wait spins too. A nap is too short to matter after this long.
  constexpr std::chrono::milliseconds kSpinTime{20};
  constexpr std::chrono::microseconds kNap{50};
  if (!is_interruptible()) return check(driver().cuStreamSynchronize(stream), "finish its work");
  const auto start = std::chrono::steady_clock::now();
  Status status = 0;
  while ((status = driver().cuStreamQuery(stream)) == kNotReady) {
    poll_interrupt();
    if (std::chrono::steady_clock::now() - start > kSpinTime) std::this_thread::sleep_for(kNap);
  }
  check(status, "finish its work");
}

bool is_capturing(Handle stream) {
  int status = 0;
  check(driver().cuStreamIsCapturing(stream, &status), "inspect the stream");
  return status != 0;
}

void check(Status status, std::string_view action) {
  if (status == 0) return;
  const char* remedy = status == kOutOfMemory ? "Free some GPU memory or use a smaller batch."
                       : status == kNotInitialised
                           ? "CUDA does not survive fork: start child processes with spawn."
                           : "Check that the stream and the tensors belong to this GPU; otherwise please report it.";
  fail("the GPU could not {}: {}. {}", action, explain(driver(), status), remedy);
}

}  // namespace isobit::cuda
