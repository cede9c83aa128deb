// trtexec's command line, as isobit understands it.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.hpp"
#include "isobit/isobit.hpp"

namespace isobit::exec {

/// Here and in every other map of flags, a name may hold a `*`.
using Shapes = std::map<std::string, Ints>;
/// The least, the usual and the largest.
using ProfileFlags = std::array<Shapes, 3>;

/// A measurement goes on until it has both the runs and the time.
struct Schedule {
  int iterations = 10;
  double warm_up_ms = 200;
  double seconds = 3;
  bool includes_transfers = false;
};

struct Flags {
  /// Exactly one of the first two is set.
  std::string onnx, load_engine, save_engine;
  /// Of these, loading takes what LoadOptions has.
  BuildOptions build;
  /// The flag that asked for `build.quantize`.
  std::string quantize_flag;
  /// There is at least one.
  std::vector<ProfileFlags> profiles;
  std::vector<DType> input_types, output_types;
  std::map<std::string, std::string> layer_precisions, layer_output_types;
  /// For the runs.
  Shapes shapes;
  std::size_t profile = 0;
  int streams = 1;
  std::map<std::string, std::string> input_files;
  std::uint64_t seed = 0;
  Schedule schedule;
  bool skip_inference = false, dump_profile = false, dump_output = false, dump_layers = false;
  bool dump_shapes = false, verbose = false;
  std::string export_times, export_output, export_profile, export_layers;
  std::vector<std::string> warnings;
};

/// Nothing if the command line asked for the help or the version, which is then printed.
std::optional<Flags> parse_flags(int argc, const char* const* argv);

}  // namespace isobit::exec
