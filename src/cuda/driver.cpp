#include "cuda/driver.hpp"

#include <dlfcn.h>

#include "base/text.hpp"
#include "cuda/device.hpp"

namespace isobit::cuda {
namespace {

constexpr Status kOutOfMemory = 2;
constexpr Status kNotInitialised = 3;
constexpr std::string_view kWithoutGpu = R"(To work without a GPU, pass target="cpu"; target="sm_90" builds for one.)";

std::string explain(const Driver& functions, Status status) {
  const char* text = nullptr;
  return functions.cuGetErrorString(status, &text) == 0 ? text : format("CUDA error {}", status);
}

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    fail("there is no NVIDIA driver: libcuda.so.1 was not found. Install the driver. {}", kWithoutGpu);
  Driver functions;
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr)
      fail("the NVIDIA driver is too old: it lacks {}. Install version 545 or later. {}", name, kWithoutGpu);
  };
#define ISOBIT_FIND(name, ...) find(functions.name, #name);
  ISOBIT_DRIVER_FUNCTIONS(ISOBIT_FIND)
#undef ISOBIT_FIND
  if (const Status status = functions.cuInit(0)) {
    fail("the NVIDIA driver did not start: {}. Check that nvidia-smi shows a GPU. {}", explain(functions, status),
         kWithoutGpu);
  }
  functions.cuDriverGetVersion(&functions.version);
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
