#define FMT_HEADER_ONLY
#include "base/text.hpp"

#include <fmt/format.h>
#include <utf8.h>

namespace isobit {

std::string format_arguments(std::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string valid_utf8(std::string_view text) {
  std::string valid(text);
  // One mark for each byte, where utf8::replace_invalid writes one for several: fingerprints hash these names.
  for (auto at = valid.begin(); (at = utf8::find_invalid(at, valid.end())) != valid.end();) *at = '?';
  return valid;
}

}  // namespace isobit
