#include "engine/engine_file.hpp"

#include <bit>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/text.hpp"
#include "canonical/canonical.hpp"
#include "engine/graph_format.hpp"

namespace isobit::engine {
namespace {

using protozero::pbf_reader;
using protozero::pbf_wire_type;
using protozero::pbf_writer;
using protozero::tag_and_type;

constexpr std::string_view kMagic = "\x89isobit\n";
constexpr std::uint32_t kFormatVersion = 1;

/// Follows the magic bytes, little-endian.
struct Header {
  std::uint32_t format_version, numerics_version;
  std::uint64_t message_bytes;
  Hash message_hash;
};

static_assert(std::endian::native == std::endian::little && sizeof(Header) == 32);

enum ModuleField : std::uint8_t {
  kGraph = 1,
  kOwnOutputs,
  kPrecision,
  kArithmetic,
  kProfile,
  kSeed,
  kWorkspace,
  kArtifact,
  kKeepFp32,
  kCalibrated
};
enum RangeField : std::uint8_t { kName = 1, kMin, kOpt, kMax };
enum ArtifactField : std::uint8_t { kHigh = 1, kLow, kValue };

constexpr std::uint32_t text_field(std::uint32_t field) { return tag_and_type(field, pbf_wire_type::length_delimited); }
constexpr std::uint32_t number_field(std::uint32_t field) { return tag_and_type(field, pbf_wire_type::varint); }

std::string encode_profile(const Profile& profile) {
  std::string bytes;
  pbf_writer writer(bytes);
  for (const auto& [name, range] : profile) {
    writer.add_string(kName, name);
    for (const auto& [field, sizes] : {std::pair{kMin, &range.min}, {kOpt, &range.opt}, {kMax, &range.max}}) {
      for (const std::int64_t size : *sizes) writer.add_int64(field, size);
    }
  }
  return bytes;
}

Profile decode_profile(pbf_reader message) {
  Profile profile;
  for (std::string name; message.next();) {
    switch (message.tag_and_type()) {
      case text_field(kName): profile[name = message.get_string()] = {}; break;
      case number_field(kMin): profile[name].min.push_back(message.get_int64()); break;
      case number_field(kOpt): profile[name].opt.push_back(message.get_int64()); break;
      case number_field(kMax): profile[name].max.push_back(message.get_int64()); break;
      default: message.skip();
    }
  }
  return profile;
}

void decode_artifact(pbf_reader message, Module& module) {
  for (Hash key; message.next();) {
    switch (message.tag_and_type()) {
      case number_field(kHigh): key.high = message.get_uint64(); break;
      case number_field(kLow): key.low = message.get_uint64(); break;
      case text_field(kValue): module.artifacts[key] = message.get_string(); break;
      default: message.skip();
    }
  }
}

Module decode_module(pbf_reader message, WeightReader& weights) {
  Module module;
  while (message.next()) {
    switch (message.tag_and_type()) {
      case text_field(kGraph): module.graph = decode_graph(message.get_string(), weights); break;
      case number_field(kOwnOutputs): module.own_outputs = message.get_uint64(); break;
      case number_field(kPrecision): module.precision = static_cast<Precision>(message.get_uint32()); break;
      case text_field(kArithmetic): module.arithmetic = message.get_string(); break;
      case text_field(kProfile): module.profiles.push_back(decode_profile(message.get_message())); break;
      case number_field(kSeed): module.seed = message.get_uint64(); break;
      case number_field(kWorkspace): module.workspace = message.get_uint64(); break;
      case text_field(kKeepFp32): module.keep_fp32.push_back(message.get_string()); break;
      case number_field(kCalibrated): module.calibrated = message.get_uint64() != 0; break;
      case text_field(kArtifact): decode_artifact(message.get_message(), module); break;
      default: message.skip();
    }
  }
  if (module.own_outputs > module.graph.outputs.size() || module.precision > Precision::bf16)
    fail("its settings are malformed");
  return module;
}

}  // namespace

Encoded::Encoded(const Module& module, const ir::Graph& graph) {
  std::vector<std::string_view> weights;
  std::string message;
  pbf_writer writer(message);
  writer.add_message(kGraph, encode_graph(graph, weights));
  writer.add_uint64(kOwnOutputs, module.own_outputs);
  writer.add_uint32(kPrecision, static_cast<std::uint32_t>(module.precision));
  writer.add_string(kArithmetic, module.arithmetic);
  for (const Profile& profile : module.profiles) writer.add_message(kProfile, encode_profile(profile));
  if (module.seed) writer.add_uint64(kSeed, *module.seed);
  writer.add_uint64(kWorkspace, module.workspace);
  for (const auto& [key, value] : module.artifacts) {
    pbf_writer artifact(writer, kArtifact);
    artifact.add_uint64(kHigh, key.high);
    artifact.add_uint64(kLow, key.low);
    artifact.add_bytes(kValue, value);
  }
  for (const std::string& name : module.keep_fp32) writer.add_string(kKeepFp32, name);
  writer.add_bool(kCalibrated, module.calibrated);
  const Header header{kFormatVersion, canonical::kNumericsVersion, message.size(), hash_text(message)};
  head_.append(kMagic).append(reinterpret_cast<const char*>(&header), sizeof header).append(message);
  const auto append = [this](std::string_view piece) {
    if (!piece.empty()) pieces_.push_back(piece);
    size_ += piece.size();
  };
  append(head_);
  for (const std::string_view constant : weights) {
    append(padding_after(size_));
    append(constant);
  }
}

Module decode(std::string_view bytes, std::string_view name, ThreadPool* pool, const CopiedBytes& copied) {
  const std::string_view file = bytes;
  if (bytes.starts_with("ptrt") || bytes.starts_with("ftrt")) {
    fail(
        "{} is TensorRT's own, and only TensorRT can read it. Build an isobit engine from the ONNX model that it came "
        "from.",
        name);
  }
  if (!bytes.starts_with(kMagic))
    fail("{} is not an isobit engine. To compile a model, use build; load takes what Engine.save wrote.", name);
  bytes.remove_prefix(kMagic.size());
  const auto damaged = [&](std::string_view reason) {
    fail("{} is damaged: {}. Copy it again, or build it again from the model.", name, reason);
  };
  Header header{};
  if (bytes.size() < sizeof header) damaged("it ends within its header");
  std::memcpy(&header, bytes.data(), sizeof header);
  bytes.remove_prefix(sizeof header);
  if (header.format_version != kFormatVersion || header.numerics_version != canonical::kNumericsVersion) {
    fail(
        "{} has format version {} and numerics version {}, and this release reads {} and {}. It is damaged, or from a "
        "later release: upgrade isobit, or build it again.",
        name, header.format_version, header.numerics_version, kFormatVersion, canonical::kNumericsVersion);
  }
  const std::string_view message = bytes.substr(0, header.message_bytes);
  if (message.size() != header.message_bytes) damaged("it is cut short");
  if (hash_text(message) != header.message_hash) damaged("it does not match its checksum");
  try {
    WeightReader weights(file, kMagic.size() + sizeof header + message.size());
    Module module = decode_module(pbf_reader(message.data(), message.size()), weights);
    weights.finish(pool, copied);
    return module;
  } catch (const Error& error) {
    damaged(error.what());
  } catch (const protozero::exception&) {
    damaged("it is malformed");
  }
  return {};
}

}  // namespace isobit::engine
