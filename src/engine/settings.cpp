#include "engine/settings.hpp"

#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "engine/wire.hpp"

namespace isobit::engine {
namespace {

using wire::number_field;
using wire::text_field;

/// engine_file.cpp has the message's other fields.
enum Field : std::uint8_t {
  kPrecision = 3,
  kArithmetic = 4,
  kKeepFp32 = 9,
  kCalibrated = 10,
  kCheckIndices = 11,
  kOverridable = 12,
  kQuantize = 21,
  kStateInput = 30,
  kStateOutput = 31
};

}  // namespace

Settings settings_of(const BuildOptions& options) {
  return {.precision = options.precision,
          .keep_fp32 = options.keep_fp32,
          .calibrated = !options.calibrate.empty(),
          .check_indices = options.check_indices,
          .overridable = options.overridable,
          .quantize = options.quantize,
          .state = options.state};
}

BuildOptions options_for(const Settings& settings) {
  return {.precision = settings.precision,
          .arithmetic = settings.arithmetic,
          .keep_fp32 = settings.keep_fp32,
          .check_indices = settings.check_indices,
          .overridable = settings.overridable,
          .quantize = settings.quantize,
          .state = settings.state};
}

std::string encode_settings(const Settings& settings) {
  std::string message;
  protozero::pbf_writer writer(message);
  writer.add_uint32(kPrecision, static_cast<std::uint32_t>(settings.precision));
  writer.add_string(kArithmetic, settings.arithmetic);
  for (const std::string& name : settings.keep_fp32) writer.add_string(kKeepFp32, name);
  writer.add_bool(kCalibrated, settings.calibrated);
  writer.add_bool(kCheckIndices, settings.check_indices);
  for (const std::string& name : settings.overridable) writer.add_string(kOverridable, name);
  if (settings.quantize != Quantize::none) writer.add_uint32(kQuantize, static_cast<std::uint32_t>(settings.quantize));
  for (const auto& [input, output] : settings.state) {
    writer.add_string(kStateInput, input);
    writer.add_string(kStateOutput, output);
  }
  return message;
}

Settings decode_settings(std::string_view message, int numerics_version) {
  Settings settings{.numerics_version = numerics_version};
  std::string state_input;
  for (protozero::pbf_reader reader(message.data(), message.size()); reader.next();) {
    switch (reader.tag_and_type()) {
      case number_field(kPrecision): settings.precision = static_cast<Precision>(reader.get_uint32()); break;
      case text_field(kArithmetic): settings.arithmetic = reader.get_string(); break;
      case text_field(kKeepFp32): settings.keep_fp32.push_back(reader.get_string()); break;
      case number_field(kCalibrated): settings.calibrated = reader.get_uint64() != 0; break;
      case number_field(kCheckIndices): settings.check_indices = reader.get_uint64() != 0; break;
      case text_field(kOverridable): settings.overridable.push_back(reader.get_string()); break;
      case number_field(kQuantize): settings.quantize = static_cast<Quantize>(reader.get_uint32()); break;
      case text_field(kStateInput): state_input = reader.get_string(); break;
      case text_field(kStateOutput): settings.state[state_input] = reader.get_string(); break;
      default: reader.skip();
    }
  }
  if (settings.precision > Precision::tf32 || settings.quantize > Quantize::int4) fail("its settings are malformed");
  return settings;
}

}  // namespace isobit::engine
