// A CUDA driver that poses as an H100 and counts its launches and the memory that it hands out. It runs no kernel, and
// serves one thread.
#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <utility>

namespace {

int context;
int version = 13000, architecture = 90, start_status;
bool is_capturing, is_busy;
std::size_t held, most, allocations;
int graphs, graph_launches, node_updates, kernel_launches, early_starts, plain_waits;

std::map<void*, std::size_t>& sizes() {
  static auto* const all = new std::map<void*, std::size_t>;  // Engines may outlive static objects.
  return *all;
}

struct UserObject {
  void* data;
  void (*destroy)(void*);
  unsigned references;
  unsigned references_of_graphs = 0;
};

std::list<UserObject>& user_objects() {
  static std::list<UserObject> all;
  return all;
}

template <class T>
int give(T* result, T value) {
  *result = value;
  return 0;
}

int tally(int& count) {
  ++count;
  return 0;
}

/// As in the real driver, no signal ends this wait.
int wait_while_busy() {
  while (is_busy) pause();
  return 0;
}

}  // namespace

extern "C" {

void support_cuda(int major) { version = 1000 * major; }
void pose_as(int cuda_version, int gpu_architecture, int status_of_start) {
  version = cuda_version;
  architecture = gpu_architecture;
  start_status = status_of_start;
}
void be_busy(bool is_on) { is_busy = is_on; }
void capture(bool is_on) { is_capturing = is_on; }
void destroy_graphs() {
  for (const UserObject& object : std::exchange(user_objects(), {})) {
    if (object.references == object.references_of_graphs) object.destroy(object.data);
  }
}
std::size_t allocations_made() { return allocations; }
std::size_t bytes_held() { return held; }
std::size_t most_bytes_held() { return most; }

int graphs_made() { return graphs; }
int graphs_launched() { return graph_launches; }
int nodes_updated() { return node_updates; }
int kernels_launched() { return kernel_launches; }
int edges_made(bool early) { return early ? early_starts : plain_waits; }

int cuInit(unsigned /*flags*/) { return start_status; }
int cuDriverGetVersion(int* result) { return give(result, version); }
int cuStreamGetCtx(void* /*stream*/, void** handle) { return give<void*>(handle, &context); }
int cuStreamQuery(void* /*stream*/) {
  constexpr int kNotReady = 600;
  return is_busy ? kNotReady : 0;
}
int cuStreamSynchronize(void* /*stream*/) { return wait_while_busy(); }
int cuMemcpyAsync(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, void* /*stream*/) {
  return wait_while_busy();
}

int cuGraphAddKernelNode_v2(void** node, void* /*graph*/, const void* /*waits_for*/, std::size_t count,
                            const void* /*kernel*/) {
  plain_waits += static_cast<int>(count);
  return give<void*>(node, &context);
}
int cuGraphAddDependencies_v2() { return tally(early_starts); }
int cuGraphInstantiateWithFlags() { return tally(graphs); }
int cuGraphExecKernelNodeSetParams_v2() { return tally(node_updates); }
int cuGraphLaunch() { return tally(graph_launches); }
int cuLaunchKernelEx() { return tally(kernel_launches); }

int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGetName(char* name, int size, int /*device*/) { return std::snprintf(name, size, "counting") < 0; }
int cuDevicePrimaryCtxRetain(void** handle, int /*device*/) { return give<void*>(handle, &context); }
int cuStreamIsCapturing(void* /*stream*/, int* status) { return give<int>(status, is_capturing ? 1 : 0); }
int cuModuleGetFunction(void** function, void* /*module*/, const char* /*name*/) {
  return give<void*>(function, &context);
}

int cuUserObjectCreate(void** object, void* data, void (*destroy)(void*), unsigned count, unsigned /*flags*/) {
  user_objects().push_back({data, destroy, count});
  return give<void*>(object, &user_objects().back());
}

int cuGraphRetainUserObject(void* /*graph*/, void* handle, unsigned count, unsigned are_moved) {
  UserObject& object = *static_cast<UserObject*>(handle);
  object.references_of_graphs += count;
  if (are_moved == 0) object.references += count;
  return 0;
}

int cuModuleLoadData(void** module, const void* cubin) {
  // CUDA 13 raised the ABI version in the ELF header of an H100's code.
  constexpr int kInvalidImage = 200;
  const bool needs_13 = static_cast<const char*>(cubin)[EI_ABIVERSION] > 7;
  return needs_13 && version < 13000 ? kInvalidImage : give<void*>(module, &context);
}

int cuGetErrorString(int /*status*/, const char** text) { return give(text, "the counting driver refuses"); }

int cuDeviceGetAttribute(int* value, int which, int /*device*/) {
  // Multiprocessors, the two digits of the architecture, and a block's shared bytes.
  const std::map<int, int> known{{16, 132}, {75, architecture / 10}, {76, architecture % 10}, {97, 232448}};
  return give(value, known.at(which));
}

int cuMemAlloc_v2(void** memory, std::size_t bytes) {
  constexpr std::size_t kAlignment = 512;
  *memory = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  sizes()[*memory] = bytes;
  ++allocations;
  most = std::max(most, held += bytes);
  return 0;
}

int cuMemFree_v2(void* memory) {
  held -= sizes().extract(memory).mapped();
  std::free(memory);
  return 0;
}

int cuMemAllocHost_v2(void** memory, std::size_t bytes) { return give(memory, std::malloc(bytes)); }

int cuMemFreeHost(void* memory) {
  std::free(memory);
  return 0;
}
}
