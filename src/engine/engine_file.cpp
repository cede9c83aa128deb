#include "engine/engine_file.hpp"

#include <bit>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/text.hpp"
#include "engine/graph_format.hpp"
#include "engine/wire.hpp"
#include "ir/variants.hpp"

namespace isobit::engine {
namespace {

using protozero::pbf_reader;
using protozero::pbf_writer;
using wire::number_field;
using wire::text_field;

constexpr std::string_view kMagic = "\x89isobit\n";
constexpr std::uint32_t kFormatVersion = 2;

/// Follows the magic bytes, little-endian.
struct Header {
  std::uint32_t format_version, numerics_version;
  std::uint64_t message_bytes;
  Hash message_hash;
};

static_assert(std::endian::native == std::endian::little && sizeof(Header) == 32);

/// settings.cpp has the message's other fields.
enum ModuleField : std::uint8_t { kGraph = 1, kOwnOutputs, kProfile = 5, kSeed, kWorkspace, kArtifact, kVariant = 13 };
enum RangeField : std::uint8_t { kName = 1, kMin, kOpt, kMax };
enum ArtifactField : std::uint8_t { kHigh = 1, kLow, kValue };

/// From format 2 on it covers the versions too, as either could be damaged into another that is known.
Hash checksum_of(std::string_view message, std::uint32_t format_version, std::uint32_t numerics_version) {
  Hash hash = hash_text(message);
  if (format_version > 1 || numerics_version > 1) hash.low ^= std::uint64_t{numerics_version} << 32U | format_version;
  return hash;
}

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
      case text_field(kVariant):
        weights.share_repeats();
        module.variants.push_back(decode_graph(message.get_string(), weights));
        break;
      case number_field(kOwnOutputs): module.own_outputs = message.get_uint64(); break;
      case text_field(kProfile): module.profiles.push_back(decode_profile(message.get_message())); break;
      case number_field(kSeed): module.seed = message.get_uint64(); break;
      case number_field(kWorkspace): module.workspace = message.get_uint64(); break;
      case text_field(kArtifact): decode_artifact(message.get_message(), module); break;
      default: message.skip();
    }
  }
  if (module.own_outputs > module.graph.outputs.size()) fail("its settings are malformed");
  for (const ir::Graph* graph : ir::graphs_of(module)) {
    if (!ir::fits_among_variants(*graph, module.graph)) fail("its inputs or outputs are malformed");
  }
  return module;
}

}  // namespace

Encoded::Encoded(const Module& module, std::span<const ir::Graph> graphs) {
  WeightWriter weights;
  std::string message;
  pbf_writer writer(message);
  writer.add_message(kGraph, encode_graph(graphs[0], weights));
  weights.share_repeats();
  for (const ir::Graph& variant : graphs.subspan(1)) writer.add_message(kVariant, encode_graph(variant, weights));
  writer.add_uint64(kOwnOutputs, module.own_outputs);
  for (const Profile& profile : module.profiles) writer.add_message(kProfile, encode_profile(profile));
  if (module.seed) writer.add_uint64(kSeed, *module.seed);
  writer.add_uint64(kWorkspace, module.workspace);
  for (const auto& [key, value] : module.artifacts) {
    pbf_writer artifact(writer, kArtifact);
    artifact.add_uint64(kHigh, key.high);
    artifact.add_uint64(kLow, key.low);
    artifact.add_bytes(kValue, value);
  }
  message += encode_settings(module.settings);
  const Header header{kFormatVersion, static_cast<std::uint32_t>(module.settings.numerics_version), message.size(),
                      checksum_of(message, kFormatVersion, module.settings.numerics_version)};
  head_.append(kMagic).append(reinterpret_cast<const char*>(&header), sizeof header).append(message);
  const auto append = [this](std::string_view piece) {
    if (!piece.empty()) pieces_.push_back(piece);
    size_ += piece.size();
  };
  append(head_);
  for (const std::string_view constant : weights.pieces()) {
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
  const auto is_known = [](std::uint32_t version, std::uint32_t newest) { return version >= 1 && version <= newest; };
  if (!is_known(header.format_version, kFormatVersion) || !is_known(header.numerics_version, ir::kNumericsVersion)) {
    fail(
        "{} has format version {} and numerics version {}, and this release reads up to {} and {}. It is damaged, or "
        "from a "
        "later release: upgrade isobit, or build it again.",
        name, header.format_version, header.numerics_version, kFormatVersion, ir::kNumericsVersion);
  }
  const std::string_view message = bytes.substr(0, header.message_bytes);
  if (message.size() != header.message_bytes) damaged("it is cut short");
  if (checksum_of(message, header.format_version, header.numerics_version) != header.message_hash)
    damaged("it does not match its checksum");
  try {
    WeightReader weights(file, kMagic.size() + sizeof header + message.size());
    Module module = decode_module(pbf_reader(message.data(), message.size()), weights);
    module.settings = decode_settings(message, static_cast<int>(header.numerics_version));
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
