#include "engine/plugin_format.hpp"

#include <cstring>
#include <protozero/pbf_writer.hpp>

#include "engine/wire.hpp"

namespace isobit::engine {
namespace {

using protozero::pbf_reader;
using protozero::pbf_writer;
using wire::bytes_of;
using wire::expect;
using wire::integer_of;

enum CallField : std::uint8_t { kName = 1, kVersion, kAttribute, kType, kRank };
enum AttributeField : std::uint8_t { kKey = 1, kKind, kInteger, kReal, kString, kElementType };
/// The positions in ir::Attribute.
enum Kind : std::uint8_t { kOneInteger, kOneReal, kOneString, kIntegers, kReals, kStrings, kTensor };

void add(pbf_writer& writer, std::int64_t value) { writer.add_sint64(kInteger, value); }
void add(pbf_writer& writer, double value) { writer.add_double(kReal, value); }
void add(pbf_writer& writer, const std::string& value) { writer.add_bytes(kString, value); }

template <class Element>
void add(pbf_writer& writer, const std::vector<Element>& list) {
  for (const Element& element : list) add(writer, element);
}

void add(pbf_writer& writer, const Tensor& tensor) {
  add(writer, tensor.shape);
  writer.add_bytes(kString, tensor.as<char>(), tensor.bytes());
  writer.add_sint64(kElementType, static_cast<std::int64_t>(tensor.dtype));
}

template <class Element>
Element only(const std::vector<Element>& list) {
  expect(list.size() == 1);
  return list[0];
}

Tensor tensor_of(DType dtype, const Ints& shape, const std::string& elements) {
  expect(shape.size() <= ir::kHighestRank && Tensor{.dtype = dtype, .shape = shape}.bytes() == elements.size());
  Tensor tensor = Tensor::allocate(dtype, shape);
  std::memcpy(tensor.data, elements.data(), elements.size());
  return tensor;
}

void decode_attribute(std::string_view bytes, ir::Attributes& attributes) {
  std::string key;
  int kind = kOneInteger;
  Ints integers;
  std::vector<double> reals;
  std::vector<std::string> strings;
  DType dtype = DType::f32;
  for (pbf_reader message(bytes.data(), bytes.size()); message.next();) {
    switch (message.tag()) {
      case kKey: key = bytes_of(message); break;
      case kKind: kind = integer_of(message, kOneInteger, kTensor + 1); break;
      case kInteger: integers.push_back(integer_of(message)); break;
      case kReal: reals.push_back(wire::real_of(message)); break;
      case kString: strings.emplace_back(bytes_of(message)); break;
      case kElementType: dtype = static_cast<DType>(integer_of(message, 0, kDTypeCount)); break;
      default: expect(false);
    }
  }
  ir::Attribute& value = attributes[key];
  switch (kind) {
    case kOneInteger: value = only(integers); break;
    case kOneReal: value = only(reals); break;
    case kOneString: value = only(strings); break;
    case kIntegers: value = std::move(integers); break;
    case kReals: value = std::move(reals); break;
    case kStrings: value = std::move(strings); break;
    default: value = tensor_of(dtype, integers, only(strings));
  }
}

}  // namespace

std::string encode_call(const ir::PluginCall& call) {
  std::string bytes;
  pbf_writer writer(bytes);
  writer.add_string(kName, call.name);
  writer.add_string(kVersion, call.version);
  for (const auto& [key, value] : call.attributes) {
    pbf_writer attribute(writer, kAttribute);
    attribute.add_string(kKey, key);
    attribute.add_sint64(kKind, static_cast<std::int64_t>(value.index()));
    std::visit([&](const auto& content) { add(attribute, content); }, value);
  }
  for (const DType type : call.types) writer.add_sint64(kType, static_cast<std::int64_t>(type));
  for (const std::int64_t rank : call.ranks) writer.add_sint64(kRank, rank);
  return bytes;
}

ir::PluginCall decode_call(std::string_view bytes) {
  ir::PluginCall call;
  for (pbf_reader message(bytes.data(), bytes.size()); message.next();) {
    switch (message.tag()) {
      case kName: call.name = bytes_of(message); break;
      case kVersion: call.version = bytes_of(message); break;
      case kAttribute: decode_attribute(bytes_of(message), call.attributes); break;
      case kType: call.types.push_back(static_cast<DType>(integer_of(message, 0, kDTypeCount))); break;
      case kRank: call.ranks.push_back(integer_of(message, 0, ir::kHighestRank + 1)); break;
      default: expect(false);
    }
  }
  call.identity = ir::identity_of(call);
  return call;
}

}  // namespace isobit::engine
