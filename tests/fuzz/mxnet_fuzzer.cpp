// An input is the symbol, a zero byte, and the weights.
#include <algorithm>

#include "engine/build.hpp"
#include "exercise.hpp"
#include "mxnet/reader.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace isobit;
  const std::string_view bytes(data, size);
  const std::string json(bytes.substr(0, bytes.find('\0')));
  try {
    ir::Model model = mxnet::read(json, bytes.substr(std::min(json.size() + 1, size)), {});
    if (fuzz::is_small(model.graph))
      fuzz::run_once(engine::build([&](const ir::ReadOptions&) { return model; },
                                   {.target = "cpu", .use_cache = false, .threads = 1}));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
