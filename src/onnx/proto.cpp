// Each case label is a field's number in onnx.proto, with its wire type. A field of another wire type is skipped.
#include "onnx/proto.hpp"

#include <protozero/pbf_reader.hpp>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "ir/graph.hpp"
#include "onnx/node_order.hpp"

namespace isobit::onnx::proto {
namespace {

using Reader = protozero::pbf_reader;
using Wire = protozero::pbf_wire_type;

/// Two bytes of a file can stand for hundreds in memory, so its parts are counted as they are read.
class Tally {
 public:
  void node() { kNodeLimit.check(++nodes_); }
  void tensor() { kTensorLimit.check(++tensors_); }
  void entry() { kEntryLimit.check(++entries_); }

 private:
  double nodes_ = 0, tensors_ = 0, entries_ = 0;
};

void check_rank(std::size_t rank) {
  if (rank > ir::kHighestRank) reject("a tensor has more axes than the limit of {}", ir::kHighestRank);
}

constexpr std::uint32_t varint(std::uint32_t field) { return protozero::tag_and_type(field, Wire::varint); }
constexpr std::uint32_t bytes(std::uint32_t field) { return protozero::tag_and_type(field, Wire::length_delimited); }
constexpr std::uint32_t fixed32(std::uint32_t field) { return protozero::tag_and_type(field, Wire::fixed32); }
constexpr std::uint32_t fixed64(std::uint32_t field) { return protozero::tag_and_type(field, Wire::fixed64); }

[[noreturn]] void damaged(std::string_view reason) {
  fail("this is not an ONNX model, or it is damaged: {}. Download or export it again.", reason);
}

std::string_view text(Reader& reader) {
  const protozero::data_view view = reader.get_view();
  return {view.data(), view.size()};
}

std::string_view domain(Reader& reader) {
  const std::string_view name = text(reader);
  return name == "ai.onnx" ? "" : name;
}

template <class List, class Packed>
void append(List& list, const Packed& packed) {
  for (const auto element : packed) list.push_back(element);
}

void read_pair(Reader reader, std::map<std::string_view, std::string_view>& pairs) {
  std::string_view key;
  std::string_view value;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case bytes(1): key = text(reader); break;
      case bytes(2): value = text(reader); break;
      default: reader.skip();
    }
  }
  pairs[key] = value;
}

void read_opset(Reader reader, Opsets& opsets) {
  std::string_view name;
  std::int64_t version = 0;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case bytes(1): name = domain(reader); break;
      case varint(2): version = reader.get_int64(); break;
      default: reader.skip();
    }
  }
  opsets[name] = version;
}

Tensor read_tensor(Reader reader, Tally& tally) {
  tally.tensor();
  Tensor tensor;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case varint(1): tensor.shape.push_back(reader.get_int64()); break;
      case bytes(1): append(tensor.shape, reader.get_packed_int64()); break;
      case varint(2): tensor.type = reader.get_int64(); break;
      case fixed32(4): tensor.reals.push_back(reader.get_float()); break;
      case bytes(4): append(tensor.reals, reader.get_packed_float()); break;
      case varint(5):
      case varint(7):
      case varint(11): tensor.integers.push_back(reader.get_int64()); break;
      case bytes(5):
      case bytes(7):
      case bytes(11): append(tensor.integers, reader.get_packed_int64()); break;
      case bytes(8): tensor.name = text(reader); break;
      case bytes(9): tensor.raw = text(reader); break;
      case fixed64(10): tensor.reals.push_back(reader.get_double()); break;
      case bytes(10): append(tensor.reals, reader.get_packed_double()); break;
      case bytes(13): read_pair(reader.get_message(), tensor.external); break;
      case varint(14): tensor.is_external = reader.get_int64() == 1; break;
      default: reader.skip();
    }
    check_rank(tensor.shape.size());
  }
  return tensor;
}

Tensor read_sparse_tensor(Reader reader, Tally& tally) {
  Tensor tensor;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case bytes(1): tensor.values = std::make_shared<const Tensor>(read_tensor(reader.get_message(), tally)); break;
      case bytes(2): tensor.indices = std::make_shared<const Tensor>(read_tensor(reader.get_message(), tally)); break;
      case varint(3): tensor.shape.push_back(reader.get_int64()); break;
      case bytes(3): append(tensor.shape, reader.get_packed_int64()); break;
      default: reader.skip();
    }
  }
  if (!tensor.values || !tensor.indices) damaged("a sparse tensor lacks its values or indices");
  tensor.name = tensor.values->name;
  return tensor;
}

std::vector<Dimension> read_shape(Reader reader) {
  std::vector<Dimension> shape;
  while (reader.next(1, Wire::length_delimited)) {
    Dimension& dimension = shape.emplace_back();
    check_rank(shape.size());
    for (Reader field = reader.get_message(); field.next();) {
      switch (field.tag_and_type()) {
        case varint(1): dimension.size = field.get_int64(); break;
        case bytes(2): dimension.name = text(field); break;
        default: field.skip();
      }
    }
  }
  return shape;
}

void read_type(Reader reader, ValueInfo& info) {
  if (!reader) return;
  info.is_tensor = reader.next(1, Wire::length_delimited);
  if (!info.is_tensor) return;
  for (Reader field = reader.get_message(); field.next();) {
    switch (field.tag_and_type()) {
      case varint(1): info.type = field.get_int64(); break;
      case bytes(2): info.shape = read_shape(field.get_message()); break;
      default: field.skip();
    }
  }
}

ValueInfo read_value_info(Reader reader) {
  ValueInfo info;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case bytes(1): info.name = text(reader); break;
      case bytes(2): read_type(reader.get_message(), info); break;
      default: reader.skip();
    }
  }
  return info;
}

Graph read_graph(Reader reader, Tally& tally, int depth);

Attribute read_attribute(Reader reader, Tally& tally, int depth) {
  constexpr std::int64_t kFloats = 6;
  constexpr std::int64_t kStrings = 8;
  constexpr std::int64_t kFloat = 1;
  constexpr std::int64_t kInt = 2;
  constexpr std::int64_t kString = 3;
  Attribute attribute;
  std::int64_t type = 0;
  while (reader.next()) {
    switch (reader.tag_and_type()) {
      case bytes(1): attribute.name = text(reader); break;
      case fixed32(2):
      case fixed32(7): attribute.reals.push_back(reader.get_float()); break;
      case bytes(7): append(attribute.reals, reader.get_packed_float()); break;
      case varint(3):
      case varint(8): attribute.integers.push_back(reader.get_int64()); break;
      case bytes(8): append(attribute.integers, reader.get_packed_int64()); break;
      case bytes(4):
      case bytes(9): attribute.strings.push_back(text(reader)); break;
      case bytes(5): attribute.tensor = std::make_shared<const Tensor>(read_tensor(reader.get_message(), tally)); break;
      case bytes(6):
        attribute.graph = std::make_shared<const Graph>(read_graph(reader.get_message(), tally, depth + 1));
        break;
      case varint(20): type = reader.get_int64(); break;
      case bytes(21): attribute.reference = text(reader); break;
      case bytes(22):
        attribute.tensor = std::make_shared<const Tensor>(read_sparse_tensor(reader.get_message(), tally));
        break;
      default: reader.skip();
    }
  }
  attribute.is_list = type >= kFloats && type <= kStrings;
  // A proto3 writer leaves out a zero.
  if (type == kFloat) attribute.reals.resize(1);
  if (type == kInt) attribute.integers.resize(1);
  if (type == kString) attribute.strings.resize(1);
  return attribute;
}

Node read_node(Reader reader, Tally& tally, int depth) {
  tally.node();
  Node node;
  while (reader.next()) {
    tally.entry();
    switch (reader.tag_and_type()) {
      case bytes(1): node.inputs.push_back(text(reader)); break;
      case bytes(2): node.outputs.push_back(text(reader)); break;
      case bytes(3): node.name = text(reader); break;
      case bytes(4): node.type = text(reader); break;
      case bytes(5): node.attributes.push_back(read_attribute(reader.get_message(), tally, depth)); break;
      case bytes(7): node.domain = domain(reader); break;
      case bytes(8): node.overload = text(reader); break;
      default: reader.skip();
    }
  }
  if (node.type.empty()) damaged("a node has no operator");
  return node;
}

Graph read_graph(Reader reader, Tally& tally, int depth) {
  kNestingLimit.check(depth);
  Graph graph;
  while (reader.next()) {
    tally.entry();
    switch (reader.tag_and_type()) {
      case bytes(1): graph.nodes.push_back(read_node(reader.get_message(), tally, depth)); break;
      case bytes(5): graph.initializers.push_back(read_tensor(reader.get_message(), tally)); break;
      case bytes(11): graph.inputs.push_back(read_value_info(reader.get_message())); break;
      case bytes(12): graph.outputs.push_back(read_value_info(reader.get_message())); break;
      case bytes(15): graph.initializers.push_back(read_sparse_tensor(reader.get_message(), tally)); break;
      default: reader.skip();
    }
  }
  sort_nodes(graph.nodes);
  return graph;
}

Function read_function(Reader reader, Tally& tally) {
  tally.node();
  Function function;
  while (reader.next()) {
    tally.entry();
    switch (reader.tag_and_type()) {
      case bytes(1): function.name = text(reader); break;
      case bytes(4): function.inputs.push_back(text(reader)); break;
      case bytes(5): function.outputs.push_back(text(reader)); break;
      case bytes(7): function.nodes.push_back(read_node(reader.get_message(), tally, 0)); break;
      case bytes(9): read_opset(reader.get_message(), function.opsets); break;
      case bytes(10): function.domain = domain(reader); break;
      case bytes(11): function.defaults.push_back(read_attribute(reader.get_message(), tally, 0)); break;
      case bytes(13): function.overload = text(reader); break;
      default: reader.skip();
    }
  }
  sort_nodes(function.nodes);
  return function;
}

Model read_model(Reader reader) {
  Model model;
  Tally tally;
  while (reader.next()) {
    tally.entry();
    switch (reader.tag_and_type()) {
      case bytes(7): model.graph = read_graph(reader.get_message(), tally, 0); break;
      case bytes(8): read_opset(reader.get_message(), model.opsets); break;
      case bytes(25): model.functions.push_back(read_function(reader.get_message(), tally)); break;
      default: reader.skip();
    }
  }
  if (model.graph.outputs.empty()) damaged("it has no graph with an output");
  if (model.opsets.empty()) damaged("it names no opset");
  return model;
}

}  // namespace

Model parse(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs"))
    fail("this is a Git LFS pointer, not a model. Run `git lfs pull` to fetch the model.");
  try {
    return read_model(Reader(bytes.data(), bytes.size()));
  } catch (const protozero::exception& error) {
    damaged(format("its encoding is broken ({})", error.what()));
  }
}

}  // namespace isobit::onnx::proto
