// Formatting and errors.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <type_traits>

#include "isobit/error.hpp"

namespace isobit {

std::string format_arguments(std::string_view pattern, fmt::format_args arguments);

/// fmt::format, with fmt's implementation compiled in one file instead of in all. As an object it keeps
/// argument-dependent lookup from finding std::format.
inline constexpr auto format = [](std::string_view pattern, const auto&... arguments) {
  return format_arguments(pattern, fmt::make_format_args(arguments...));
};

template <class... Args>
[[noreturn]] void fail(std::string_view pattern, const Args&... arguments) {
  throw Error(format(pattern, arguments...));
}

/// For conditions that no input can break.
inline void invariant(bool holds, std::string_view what) {
  if (!holds) fail("internal error: {}. Please report this with the model that caused it.", what);
}

template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, Show show) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += show(item);
    first = false;
  }
  return text;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return format("{}", item); });
}

/// `text` with every byte that is not part of a UTF-8 character replaced by a question mark.
std::string valid_utf8(std::string_view text);

}  // namespace isobit
