// The few functions of the CUDA driver that isobit calls. They are found at run time, so that one binary serves
// machines with and without a GPU, and building needs no CUDA header.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "isobit/error.hpp"

namespace isobit::cuda {

using Handle = void*;
using Status = int;

struct KernelNode {
  Handle function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void** arguments;
  void** extra = nullptr;
  Handle kernel = nullptr, context = nullptr;
};

struct GraphEdge {
  unsigned char from_port, to_port, type;
  std::array<unsigned char, 5> reserved{};
};

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

// clang-format off
#define ISOBIT_DRIVER_FUNCTIONS(X) \
  X(cuInit, unsigned) \
  X(cuDriverGetVersion, int*) \
  X(cuGetErrorString, Status, const char**) \
  X(cuDeviceGetCount, int*) \
  X(cuDeviceGet, int*, int) \
  X(cuDeviceGetName, char*, int, int) \
  X(cuDeviceGetAttribute, int*, int, int) \
  X(cuDevicePrimaryCtxRetain, Handle*, int) \
  X(cuCtxPushCurrent_v2, Handle) \
  X(cuCtxPopCurrent_v2, Handle*) \
  X(cuCtxGetCurrent, Handle*) \
  X(cuCtxGetDevice, int*) \
  X(cuCtxGetId, Handle, unsigned long long*) \
  X(cuCtxSynchronize) \
  X(cuThreadExchangeStreamCaptureMode, int*) \
  X(cuMemAlloc_v2, void**, std::size_t) \
  X(cuMemFree_v2, void*) \
  X(cuMemAllocHost_v2, void**, std::size_t) \
  X(cuMemFreeHost, void*) \
  X(cuMemcpyAsync, void*, const void*, std::size_t, Handle) \
  X(cuMemsetD8Async, void*, unsigned char, std::size_t, Handle) \
  X(cuPointerGetAttribute, void*, int, const void*) \
  X(cuModuleLoadData, Handle*, const void*) \
  X(cuModuleUnload, Handle) \
  X(cuModuleGetFunction, Handle*, Handle, const char*) \
  X(cuFuncSetAttribute, Handle, int, int) \
  X(cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**) \
  X(cuStreamCreate, Handle*, unsigned) \
  X(cuStreamDestroy_v2, Handle) \
  X(cuStreamSynchronize, Handle) \
  X(cuStreamQuery, Handle) \
  X(cuStreamGetCtx, Handle, Handle*) \
  X(cuStreamIsCapturing, Handle, int*) \
  X(cuStreamGetCaptureInfo_v2, Handle, int*, std::uint64_t*, Handle*, const Handle**, std::size_t*) \
  X(cuUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned) \
  X(cuUserObjectRelease, Handle, unsigned) \
  X(cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned) \
  X(cuEventCreate, Handle*, unsigned) \
  X(cuEventDestroy_v2, Handle) \
  X(cuEventRecord, Handle, Handle) \
  X(cuEventSynchronize, Handle) \
  X(cuEventElapsedTime, float*, Handle, Handle) \
  X(cuGraphCreate, Handle*, unsigned) \
  X(cuGraphDestroy, Handle) \
  X(cuGraphAddKernelNode_v2, Handle*, Handle, const Handle*, std::size_t, const KernelNode*) \
  X(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long) \
  X(cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNode*) \
  X(cuGraphExecDestroy, Handle) \
  X(cuGraphLaunch, Handle, Handle) \
  X(cuTensorMapEncodeTiled, TensorMap*, int, unsigned, void*, const std::uint64_t*, const std::uint64_t*, \
    const unsigned*, const unsigned*, int, int, int, int) \
  X(cuTensorMapEncodeIm2col, TensorMap*, int, unsigned, void*, const std::uint64_t*, const std::uint64_t*, \
    const int*, const int*, unsigned, unsigned, const unsigned*, int, int, int, int)
// clang-format on

struct Driver {
#define ISOBIT_MEMBER(name, ...) Status (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  ISOBIT_DRIVER_FUNCTIONS(ISOBIT_MEMBER)
#undef ISOBIT_MEMBER
  /// Null before CUDA 12.3, whose graphs cannot start a kernel early.
  Status (*cuGraphAddDependencies_v2)(Handle, const Handle*, const Handle*, const GraphEdge*, std::size_t) = nullptr;
  /// 1000 * major + 10 * minor
  int version = 0;
};

/// The machine has no NVIDIA driver or no such GPU. Any other error in finding one means that it cannot be used.
class NoGpu : public Error {
 public:
  using Error::Error;
};

/// The initialised driver. Throws, with the remedy, if there is none that works.
const Driver& driver();

/// Throws unless `status` is success. `action` completes "could not …".
void check(Status status, std::string_view action);

/// Waits for the work on a stream, or for an interrupt, after which that work goes on.
void wait_for(Handle stream);

/// Whether the caller is recording the stream into a graph.
bool is_capturing(Handle stream);

}  // namespace isobit::cuda
