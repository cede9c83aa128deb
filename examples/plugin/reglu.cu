// The plugin example::ReGLU. It splits the last axis of a float32 tensor into a and b, and gives scale * a * max(b, 0).
//
//   nvcc -shared -Xcompiler -fPIC -arch=native -Iinclude examples/plugin/reglu.cu -o libreglu.so
//   g++ -shared -fPIC -x c++ -Iinclude examples/plugin/reglu.cu -o libreglu.so    # for the CPU alone
#include <algorithm>
#include <string_view>
#include <vector>

#include "isobit/plugin.h"

#ifndef __CUDACC__
#define __host__
#define __device__
#endif

namespace {

struct Problem {
  const float* x;
  float* y;
  int64_t count, width;
  float scale;

  __host__ __device__ void compute(int64_t i) const {
    const float* a = x + i / width * 2 * width + i % width;
    y[i] = scale * a[0] * (a[width] > 0 ? a[width] : 0);
  }
};

Problem problem_of(const isobit_invocation& call) {
  const isobit_tensor& y = call.outputs[0];
  Problem problem{static_cast<const float*>(call.inputs[0].data), static_cast<float*>(y.data), 1, y.shape[y.rank - 1],
                  call.attribute_count == 0 ? 1 : static_cast<float>(call.attributes[0].reals[0])};
  for (size_t axis = 0; axis < y.rank; ++axis) problem.count *= y.shape[axis];
  return problem;
}

const char* check(const isobit_invocation& call) {
  const isobit_tensor& x = call.inputs[0];
  return x.shape[x.rank - 1] % 2 == 0 ? nullptr : "the last axis must have an even size";
}

const char* outputs(void* /*self*/, isobit_inference* inference) {
  if (inference->input_count != 1 || inference->inputs[0].dtype != ISOBIT_FLOAT32 || inference->inputs[0].rank == 0)
    return "it takes one float32 tensor with at least one axis";
  for (size_t i = 0; i < inference->attribute_count; ++i) {
    const isobit_attribute& attribute = inference->attributes[i];
    if (std::string_view(attribute.name) != "scale" || attribute.kind != ISOBIT_REALS || attribute.count != 1)
      return "its only attribute is the float 'scale'";
  }
  const isobit_type& x = inference->inputs[0];
  std::vector<isobit_size> shape(x.shape, x.shape + x.rank);
  shape.back() = inference->combine(inference, ISOBIT_SIZE_DIVIDE, shape.back(), inference->constant(inference, 2));
  inference->add_output(inference, {ISOBIT_FLOAT32, shape.size(), shape.data()});
  return nullptr;
}

const char* run_on_cpu(void* /*self*/, const isobit_invocation* call) {
  if (const char* mistake = check(*call)) return mistake;
  const Problem problem = problem_of(*call);
  for (int64_t i = 0; i < problem.count; ++i) problem.compute(i);
  return nullptr;
}

#ifdef __CUDACC__
__global__ void kernel(Problem problem) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < problem.count; i += threads) problem.compute(i);
}

const char* run_on_gpu(void* /*self*/, const isobit_invocation* call) {
  if (const char* mistake = check(*call)) return mistake;
  const Problem problem = problem_of(*call);
  if (problem.count == 0) return nullptr;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>((problem.count + 255) / 256, 1 << 16));
  kernel<<<blocks, 256, 0, static_cast<cudaStream_t>(call->stream)>>>(problem);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
#else
constexpr auto run_on_gpu = nullptr;
#endif

}  // namespace

const isobit_plugin* const* isobit_plugins() {
  static const isobit_plugin reglu{
      ISOBIT_PLUGIN_INTERFACE, "example::ReGLU", "1", nullptr, outputs, run_on_cpu, run_on_gpu};
  static const isobit_plugin* const list[] = {&reglu, nullptr};
  return list;
}
