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
/// Throws unless the text is like "workspace:2G".
void check_pool_sizes(std::string_view flag, std::string_view text);

/// The name that takes the fewest edits to reach from `word`, whatever the case.
std::string nearest(std::string_view word, std::span<const std::string> names);

}  // namespace isobit::exec
