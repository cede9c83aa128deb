#include "cuda/nvrtc.hpp"

#include <dlfcn.h>

#include <csignal>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/text.hpp"
#include "cuda/embedded_headers.hpp"

namespace isobit::cuda {

using Program = void*;

struct Nvrtc {
  int (*version)(int*, int*);
  int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  int (*compile)(Program, int, const char* const*);
  int (*log_size)(Program, std::size_t*);
  int (*log)(Program, char*);
  int (*code_size)(Program, std::size_t*);
  int (*code)(Program, char*);
  int (*destroy)(Program*);
  int major, minor;
};

namespace {

/// NVRTC opens its built-ins by name, which finds them in a Python package only if they are loaded already.
void preload_builtins(const std::filesystem::path& library, int major, int minor) {
  if (library.has_parent_path())
    dlopen((library.parent_path() / format("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_NOW | RTLD_LOCAL);
}

struct Compilation {
  bool compiled;
  std::string output;  ///< The cubin, or else the log.
};

Compilation run(const Nvrtc& nvrtc, const std::string& source, std::vector<std::string> options) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : embedded_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  Program program = nullptr;
  if (nvrtc.create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(), names.data()) !=
      0) {
    fail("NVRTC could not start a compilation. Free some host memory.");
  }
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, nvrtc.destroy);
  const std::pair version(nvrtc.major, nvrtc.minor);
  // Leaves out declarations that no kernel uses. Threads take turns at parsing those.
  if (version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // NVRTC's own cache starts the driver, which a fork does not survive, and would ignore the user's `cache`.
  if (version >= std::pair(12, 9)) options.emplace_back("--no-cache");
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());

  const bool compiled = nvrtc.compile(program, static_cast<int>(arguments.size()), arguments.data()) == 0;
  std::size_t size = 0;
  (compiled ? nvrtc.code_size : nvrtc.log_size)(program, &size);
  std::string output(size, '\0');
  (compiled ? nvrtc.code : nvrtc.log)(program, output.data());
  return {compiled, std::move(output)};
}

/// For the length of its first compilation, NVRTC installs signal handlers that end the process, and it puts the
/// host's back without their flags. So the first is one that a bad option stops at once, and we restore them whole.
void keep_signal_handlers(const Nvrtc& nvrtc) {
  std::map<int, struct sigaction> handlers;
  for (const int signal : {SIGINT, SIGTERM, SIGXFSZ}) sigaction(signal, nullptr, &handlers[signal]);
  run(nvrtc, "", {"--diag-suppress=999999"});
  for (const auto& [signal, handler] : handlers) sigaction(signal, &handler, nullptr);
}

Nvrtc load(std::span<const std::filesystem::path> preferred, int newest_cuda) {
  std::vector<std::filesystem::path> paths(preferred.begin(), preferred.end());
  for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"}) {
    paths.emplace_back(name);
    paths.push_back(std::filesystem::path("/usr/local/cuda/lib64") / name);
  }
  for (const std::filesystem::path& path : paths) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    bool complete = library != nullptr;
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = complete ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
      complete = function != nullptr;
    };
    Nvrtc nvrtc{};
    find(nvrtc.version, "nvrtcVersion");
    find(nvrtc.create, "nvrtcCreateProgram");
    find(nvrtc.compile, "nvrtcCompileProgram");
    find(nvrtc.log_size, "nvrtcGetProgramLogSize");
    find(nvrtc.log, "nvrtcGetProgramLog");
    find(nvrtc.code_size, "nvrtcGetCUBINSize");
    find(nvrtc.code, "nvrtcGetCUBIN");
    find(nvrtc.destroy, "nvrtcDestroyProgram");
    if (!complete || nvrtc.version(&nvrtc.major, &nvrtc.minor) != 0 || nvrtc.major > newest_cuda) continue;
    preload_builtins(path, nvrtc.major, nvrtc.minor);
    keep_signal_handlers(nvrtc);
    return nvrtc;
  }
  fail(
      "GPU kernels need NVRTC, and no libnvrtc.so that suits this driver was found. Install it with `pip install "
      "'isobit[cu{}]'`.",
      newest_cuda);
}

std::vector<std::string> options_for(const Target& target) {
  return {"--std=c++17", "--fmad=false", "--device-as-default-execution-space",
          format("--gpu-architecture={}{}", target.name(), target.architecture == 90 ? "a" : ""),
          format("-DISOBIT_OVERLAP_LAUNCHES={}", target.overlaps_launches() ? 1 : 0)};
}

}  // namespace

Hash code_key(const std::string& source, const Target& target) {
  static const std::string headers =
      hash_text(join(embedded_headers(), "", [](const Header& header) { return header.text; })).hex();
  return hash_text(headers + join(options_for(target)) + source);
}

std::string options_text(const Target& target) { return join(options_for(target), " "); }

Hash cubin_key(const Hash& code, int cuda) { return hash_text(format("{} for CUDA {}", code.hex(), cuda)); }

const Nvrtc& find_nvrtc(std::span<const std::filesystem::path> libraries, int newest_cuda) {
  static std::mutex lock;
  static auto* const loaded = new std::map<int, Nvrtc>;  // Another thread may still compile at exit.
  const std::scoped_lock guard(lock);
  if (!loaded->contains(newest_cuda)) loaded->emplace(newest_cuda, load(libraries, newest_cuda));
  return loaded->at(newest_cuda);
}

int cuda_of(const Nvrtc& nvrtc) { return nvrtc.major; }

std::string compile(const Nvrtc& nvrtc, const std::string& source, const Target& target) {
  Compilation result = run(nvrtc, source, options_for(target));
  if (result.compiled) return std::move(result.output);
  fail(
      "NVRTC could not compile a kernel for {}. If it does not know that architecture, install a newer NVRTC; "
      "otherwise please report this.\n{}\n{}",
      target.name(), result.output.c_str(), source);
}

}  // namespace isobit::cuda
