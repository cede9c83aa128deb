#include "cuda/nvrtc.hpp"

#include <dlfcn.h>

#include <memory>
#include <vector>

#include "base/text.hpp"
#include "cuda/embedded_headers.hpp"

namespace isobit::cuda {
namespace {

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
  /// From 12.4 it can leave out declarations that no kernel uses. Threads take turns at parsing those.
  bool can_be_minimal;
};

/// NVRTC opens its built-ins by name, which finds them in a Python package only if they are loaded already.
void preload_builtins(const std::filesystem::path& library, int major, int minor) {
  if (library.has_parent_path())
    dlopen((library.parent_path() / format("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_NOW | RTLD_LOCAL);
}

Nvrtc load(std::span<const std::filesystem::path> preferred, int driver_version) {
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
    int major = 0;
    int minor = 0;
    if (!complete || nvrtc.version(&major, &minor) != 0 || (driver_version != 0 && major > driver_version / 1000))
      continue;
    preload_builtins(path, major, minor);
    nvrtc.can_be_minimal = major > 12 || minor >= 4;
    return nvrtc;
  }
  const int major = driver_version == 0 || driver_version >= 13000 ? 13 : 12;
  fail(
      "GPU kernels need NVRTC, and no libnvrtc.so that suits this driver was found. Install it with `pip install "
      "'isobit[cu{}]'`.",
      major);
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

std::string compile(const std::string& source, const Target& target, std::span<const std::filesystem::path> libraries,
                    int driver_version) {
  static const Nvrtc nvrtc = load(libraries, driver_version);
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
  std::vector<std::string> options = options_for(target);
  if (nvrtc.can_be_minimal) options.emplace_back("--minimal");
  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());

  const bool compiled = nvrtc.compile(program, static_cast<int>(arguments.size()), arguments.data()) == 0;
  std::size_t size = 0;
  (compiled ? nvrtc.code_size : nvrtc.log_size)(program, &size);
  std::string output(size, '\0');
  (compiled ? nvrtc.code : nvrtc.log)(program, output.data());
  if (compiled) return output;
  fail(
      "NVRTC could not compile a kernel for {}. If it does not know that architecture, install a newer NVRTC; "
      "otherwise please report this.\n{}\n{}",
      target.name(), output.c_str(), source);
}

}  // namespace isobit::cuda
