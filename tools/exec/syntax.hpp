// The values of trtexec's flags. Each function names `flag` in its errors.
#pragma once

#include <span>
#include <string_view>

#include "flags.hpp"

namespace isobit::exec {

/// "a:a.bin,'b:0':12:30/b.bin" gives {a: a.bin, b:0: 12:30/b.bin}: a file is the longest ending that exists.
std::map<std::string, std::string> parse_files(std::string_view flag, std::string_view text);
/// "x:1x3x224x224,n:scalar"
Shapes parse_shapes(std::string_view flag, std::string_view text);
/// "conv1:fp32,head:fp16+fp32"
std::map<std::string, std::string> parse_layer_types(std::string_view flag, std::string_view text);
/// "fp16:chw,int32:chw". It throws if a tensor may not be row-major.
std::vector<DType> parse_formats(std::string_view flag, std::string_view text);
/// Throws unless the text is like "workspace:2G".
void check_pool_sizes(std::string_view flag, std::string_view text);

/// Whether `name` is `pattern` with any text in place of its `*`.
bool matches(std::string_view pattern, std::string_view name);

/// Replaces each pattern by the names that it matches. A name's own entry wins, and then the longest pattern.
/// A pattern that matches nothing stays, for the caller to report.
template <class Value>
std::map<std::string, Value> for_each_match(const std::map<std::string, Value>& entries,
                                            std::span<const std::string> names) {
  std::map<std::string, Value> found;
  std::map<std::string, std::size_t> strength;
  for (const auto& [pattern, value] : entries) {
    bool is_used = false;
    for (const std::string& name : names) {
      if (pattern != name && !matches(pattern, name)) continue;
      is_used = true;
      const std::size_t own = pattern == name ? std::string::npos : pattern.size();
      if (own <= strength[name]) continue;
      strength[name] = own;
      found[name] = value;
    }
    if (!is_used) found[pattern] = value;
  }
  return found;
}

/// At each `separator` that is not within single quotes.
std::vector<std::string_view> split(std::string_view text, char separator);

/// The name that takes the fewest edits to reach from `word`, whatever the case.
std::string nearest(std::string_view word, std::span<const std::string> names);

}  // namespace isobit::exec
