// The settings of a build that decide what an engine computes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/numerics.hpp"
#include "isobit/isobit.hpp"

namespace isobit::engine {

/// The engine file, the cache's key and refit take this value whole, so a new member is added only here and in
/// settings.cpp.
struct Settings {
  int numerics_version = ir::kNumericsVersion;
  Precision precision = Precision::model;
  /// Empty until a processor is known. The canonical graph does not depend on it, and holds the effect of all others.
  std::string arithmetic{};
  std::vector<std::string> keep_fp32{};
  bool calibrated = false;
  bool check_indices = false;
  std::vector<std::string> overridable{};
  Quantize quantize = Quantize::none;
  std::map<std::string, std::string> state{};
};

/// All but the arithmetic.
Settings settings_of(const BuildOptions& options);
/// The inverse, but for the samples. The numerics are always the newest.
BuildOptions options_for(const Settings& settings);

/// Fields of the engine file's message, among which decode_settings finds them again. The header holds the version.
std::string encode_settings(const Settings& settings);
/// Throws Error or protozero::exception on a message that is malformed.
Settings decode_settings(std::string_view message, int numerics_version);

}  // namespace isobit::engine
