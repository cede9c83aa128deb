#include "cuda/target.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/text.hpp"

namespace isobit::cuda {
namespace {

int parse_architecture(std::string_view name) {
  const std::string_view digits =
      name.starts_with("sm_") ? name.substr(3, name.size() - (name.ends_with('a') ? 4 : 3)) : "";
  int number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  if (error != std::errc() || end != digits.end() || number < kOldestArchitecture) {
    fail(R"('{}' is not a target that isobit supports. Use "auto", "cpu", "cuda", or an architecture from "sm_75" on.)",
         name);
  }
  return number;
}

}  // namespace

Target target_named(std::string_view name) {
  const int architecture = parse_architecture(name);
  const char* forced =
      std::getenv("ISOBIT_FORCE_GPU_PATH");  // NOLINT(concurrency-mt-unsafe): nothing here sets variables
  const int features =
      forced == nullptr || *forced == '\0' ? architecture : std::min(architecture, parse_architecture(forced));
  const bool large = features == 90 || features / 10 == 10;
  const int kibibytes = features < 80 ? 64 : large ? 227 : features == 80 ? 163 : 99;
  return {.architecture = architecture,
          .features = features,
          .shared_bytes = kibibytes << 10,
          .multiprocessors = large ? 132 : 80};
}

}  // namespace isobit::cuda
