#include "exercise.hpp"
#include "mutation.hpp"
#include "onnx/reader.hpp"

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t room, unsigned seed) {
  using namespace isobit::fuzz;
  return replace_input(data, size, room, seed, mutate_message({data, size}, seed));
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace isobit;
  try {
    if (fuzz::is_small(onnx::read({data, size}, {}).graph))
      fuzz::run_once(build(std::as_bytes(std::span(data, size)), {.target = "cpu", .use_cache = false, .threads = 1}));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
