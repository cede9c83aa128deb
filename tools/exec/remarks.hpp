// The flags of trtexec 8 to 11 that isobit does not act on, and why.
#pragma once

#include <span>
#include <string_view>

namespace isobit::exec {

struct Remark {
  /// With commas between them.
  std::string_view flags;
  std::string_view reason;
};

/// Each gets a warning.
std::span<const Remark> flags_without_effect();
/// Each is an error.
std::span<const Remark> refused_flags();

}  // namespace isobit::exec
