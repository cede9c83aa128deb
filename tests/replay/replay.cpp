// Runs a model for tests/python/support/replay_digests.py, on a processor that has no Python here.
//
// Usage: isobit_replay MODEL model|fp16|bf16. Standard input has the inputs of any number of runs, and standard output
// gets their outputs, in the engine's order. A tensor is its sizes as int64, and then its elements.
#include <cstdio>
#include <span>
#include <string_view>

#include "isobit/isobit.hpp"

namespace {

void read(void* data, std::size_t bytes) {
  if (std::fread(data, 1, bytes, stdin) != bytes) throw isobit::Error("the input ends within a tensor");
}

void write(const void* data, std::size_t bytes) {
  if (std::fwrite(data, 1, bytes, stdout) != bytes) throw isobit::Error("the output cannot be written");
}

void replay(const char* model, std::string_view precision) {
  isobit::BuildOptions options{.target = "cpu", .use_cache = false};
  if (precision != "model") {
    options.emulate = "sm_90";
    options.precision = precision == "fp16" ? isobit::Precision::fp16 : isobit::Precision::bf16;
  }
  const isobit::Engine engine = isobit::build(model, options);
  isobit::Context context = engine.create_context();
  while (std::ungetc(std::getchar(), stdin) != EOF) {
    for (isobit::TensorInfo input : engine.inputs()) {
      read(input.shape.data(), std::span(input.shape).size_bytes());
      const isobit::Tensor tensor = isobit::Tensor::allocate(input.dtype, input.shape);
      read(tensor.data, tensor.bytes());
      context.bind(input.name, tensor);
    }
    context.enqueue();
    for (const isobit::TensorInfo& output : engine.outputs()) {
      const isobit::Tensor tensor = context.output(output.name);
      write(tensor.shape.data(), std::span(tensor.shape).size_bytes());
      write(tensor.data, tensor.bytes());
    }
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw isobit::Error("usage: isobit_replay MODEL model|fp16|bf16");
  replay(arguments[1], arguments[2]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
