#include "engine/graph_format.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "engine/plugin_format.hpp"
#include "engine/wire.hpp"
#include "ir/builder.hpp"
#include "ir/symbols.hpp"

namespace isobit::engine {
namespace {

using ir::Node;
using protozero::pbf_reader;
using protozero::pbf_writer;
using wire::bytes_of;
using wire::expect;
using wire::integer_of;

// Field numbers. A number, once released, keeps its meaning.
enum GraphField : std::uint8_t { kSymbol = 1, kOrigin, kNode, kInput, kOutput, kRequirement };
enum NodeField : std::uint8_t {
  kOp = 1,
  kType,
  kFn,
  kSize,
  kOperand,
  kInt,
  kExpr,
  kReal,
  kDataHash,
  kBody,
  kNodeOrigin,
  kPlugin,
  kKeepFp32,
  kNamed
};
enum PairField : std::uint8_t { kFirst = 1, kSecond };

constexpr int kDeepestExpression = 1024;

/// Operations and functions are stored by name, so that their enumerations may change.
template <class Enumeration>
Enumeration by_name(std::string_view name, int count) {
  for (int i = 0; i < count; ++i) {
    if (name_of(static_cast<Enumeration>(i)) == name) return static_cast<Enumeration>(i);
  }
  fail("it uses '{}', which this release does not know", valid_utf8(name));
}

/// In prefix order: the number of terms, and for each its coefficient, its number of factors and those.
void flatten(const Expr& expr, Ints& numbers) {
  numbers.push_back(std::ssize(expr.terms()));
  for (const Expr::Term& term : expr.terms()) {
    numbers.insert(numbers.end(), {term.coefficient, std::ssize(term.factors)});
    for (const AtomPtr& factor : term.factors) {
      numbers.push_back(static_cast<std::int64_t>(factor->kind));
      if (factor->kind == Atom::Kind::symbol) {
        numbers.insert(numbers.end(), {factor->id, factor->bounds.low, factor->bounds.high});
      } else {
        flatten(factor->a, numbers);
        flatten(factor->b, numbers);
      }
    }
  }
}

void add_expr(pbf_writer& writer, int field, const Expr& expr) {
  Ints numbers;
  flatten(expr, numbers);
  writer.add_packed_sint64(field, numbers.begin(), numbers.end());
}

class ExprReader {
 public:
  ExprReader(std::string_view packed, std::size_t symbols)
      : next_(packed.begin()), end_(packed.end()), symbols_(symbols) {}

  Expr read(int depth = 0) {
    expect(depth < kDeepestExpression);
    Expr sum;
    for (std::int64_t terms = number(); terms > 0; --terms) {
      Expr term = number();
      for (std::int64_t factors = number(); factors > 0; --factors) term = term * atom(depth);
      sum = sum + term;
    }
    return sum;
  }

 private:
  std::int64_t number() { return protozero::decode_zigzag64(protozero::decode_varint(&next_, end_)); }

  Expr atom(int depth) {
    const std::int64_t kind = number();
    if (kind == static_cast<std::int64_t>(Atom::Kind::symbol)) {
      const std::int64_t id = number();
      const Bounds bounds{number(), number()};
      expect(static_cast<std::size_t>(id) < symbols_ && bounds.low <= bounds.high);
      return Expr::symbol(static_cast<int>(id), bounds);
    }
    expect(kind >= static_cast<std::int64_t>(Atom::Kind::floordiv) &&
           kind <= static_cast<std::int64_t>(Atom::Kind::common));
    const Expr a = read(depth + 1);
    return apply(static_cast<Atom::Kind>(kind), a, read(depth + 1));
  }

  const char* next_;
  const char* end_;
  std::size_t symbols_;
};

void encode_node(pbf_writer writer, const Node& node, WeightWriter& weights) {
  writer.add_string(kOp, std::string(name_of(node.op)));
  writer.add_sint64(kType, static_cast<std::int64_t>(node.dtype));
  writer.add_string(kFn, std::string(name_of(node.fn)));
  for (const Expr& size : node.shape) add_expr(writer, kSize, size);
  for (const ir::Id input : node.inputs) writer.add_sint64(kOperand, input);
  const ir::FlatAttributes attributes = ir::flatten(node.attributes);
  for (const std::int64_t value : attributes.ints) writer.add_sint64(kInt, value);
  for (const Expr& expr : node.exprs) add_expr(writer, kExpr, expr);
  for (const double real : attributes.reals) writer.add_double(kReal, real);
  for (const auto& body : node.bodies) writer.add_message(kBody, encode_graph(*body, weights));
  writer.add_sint64(kNodeOrigin, node.origin);
  if (node.plugin) writer.add_message(kPlugin, encode_call(*node.plugin));
  if (node.keep_fp32) writer.add_sint64(kKeepFp32, 1);
  for (const auto& [name, value] : attributes.named) {
    pbf_writer pair(writer, kNamed);
    pair.add_string(kFirst, name);
    pair.add_sint64(kSecond, value);
  }
  if (node.op != ir::Op::constant) return;
  writer.add_bytes(kDataHash, reinterpret_cast<const char*>(&node.data_hash), sizeof node.data_hash);
  weights.add(node);
}

void take_weights(Node& node, std::string_view hash, WeightReader& weights) {
  const std::optional<Ints> sizes = static_sizes(node.shape);
  expect(sizes.has_value() && hash.size() == sizeof node.data_hash && node.op == ir::Op::constant);
  std::memcpy(&node.data_hash, hash.data(), hash.size());
  node.data = weights.next(node.dtype, sizes.value_or(Ints{}), node.data_hash);
}

/// Moves to the next field, which must be `field`.
pbf_reader& at(pbf_reader& message, int field) {
  expect(message.next() && static_cast<int>(message.tag()) == field);
  return message;
}

void add_named(std::string_view bytes, ir::FlatAttributes& attributes) {
  pbf_reader pair(bytes.data(), bytes.size());
  const std::string name(bytes_of(at(pair, kFirst)));
  attributes.named[name] = integer_of(at(pair, kSecond));
}

Node decode_node(pbf_reader message, const ir::Graph& graph, WeightReader& weights, int depth) {
  Node node;
  ir::FlatAttributes attributes;
  while (message.next()) {
    switch (message.tag()) {
      case kOp: node.op = by_name<ir::Op>(bytes_of(message), ir::kOpCount); break;
      case kType: node.dtype = static_cast<DType>(integer_of(message, 0, kInnerTypeCount)); break;
      case kFn: node.fn = by_name<ir::Fn>(bytes_of(message), ir::kFnCount); break;
      case kSize: node.shape.push_back(ExprReader(bytes_of(message), graph.symbols.size()).read()); break;
      case kOperand: node.inputs.push_back(integer_of(message, 0, graph.size())); break;
      case kInt: attributes.ints.push_back(integer_of(message)); break;
      case kExpr: node.exprs.push_back(ExprReader(bytes_of(message), graph.symbols.size()).read()); break;
      case kReal: attributes.reals.push_back(wire::real_of(message)); break;
      case kDataHash: take_weights(node, bytes_of(message), weights); break;
      case kBody:
        node.bodies.push_back(std::make_shared<const ir::Graph>(decode_graph(bytes_of(message), weights, depth + 1)));
        break;
      case kNodeOrigin: node.origin = integer_of(message, -1, std::ssize(graph.origins)); break;
      case kPlugin: node.plugin = std::make_shared<const ir::PluginCall>(decode_call(bytes_of(message))); break;
      case kKeepFp32: node.keep_fp32 = integer_of(message) != 0; break;
      case kNamed: add_named(bytes_of(message), attributes); break;
      default: expect(false);
    }
  }
  node.attributes = ir::traits_of(node.op).attributes;
  unflatten(attributes, node.attributes);
  for (const std::int64_t symbol : ir::symbols_defined_by(node))
    expect(static_cast<std::size_t>(symbol) < graph.symbols.size());
  return node;
}

}  // namespace

std::string_view padding_after(std::size_t size) {
  static constexpr std::array<char, 64> kZeros{};
  return {kZeros.data(), (kZeros.size() - size % kZeros.size()) % kZeros.size()};
}

void WeightWriter::add(const Node& constant) {
  if (hashes_.insert(constant.data_hash).second || !shares_)
    pieces_.emplace_back(constant.data.as<char>(), constant.data.bytes());
}

Tensor WeightReader::next(DType dtype, const Ints& shape, const Hash& hash) {
  if (const auto earlier = by_hash_.find(hash); shares_ && earlier != by_hash_.end()) {
    const Tensor shared{.data = earlier->second.data, .dtype = dtype, .shape = shape, .owner = earlier->second.owner};
    expect(shared.bytes() == earlier->second.bytes());
    return shared;
  }
  const std::string_view padding = padding_after(position_);
  const std::size_t bytes = Tensor{.dtype = dtype, .shape = shape}.bytes();
  const std::string_view rest = file_.substr(position_);
  if (padding.size() > rest.size() || bytes > rest.size() - padding.size()) fail("it ends before its weights do");
  if (!rest.starts_with(padding)) fail("it has stray bytes between its weights");
  constants_.push_back({Tensor::allocate(dtype, shape), rest.substr(padding.size(), bytes), hash});
  position_ += padding.size() + bytes;
  by_hash_.emplace(hash, constants_.back().tensor);
  return constants_.back().tensor;
}

void WeightReader::finish(ThreadPool* pool, const CopiedBytes& copied) const {
  if (position_ != file_.size()) fail("it has {} bytes after its end", file_.size() - position_);
  const auto take = [&](std::int64_t index, int /*worker*/) {
    const auto& [tensor, bytes, hash] = constants_[index];
    copy_out(tensor.data, bytes, copied);
    if (hash_bytes(tensor.data, bytes.size()) != hash) fail("its weights do not match their checksum");
  };
  if (pool != nullptr) return pool->run(std::ssize(constants_), take);
  for (std::int64_t index = 0; index < std::ssize(constants_); ++index) take(index, 0);
}

std::string encode_graph(const ir::Graph& graph, WeightWriter& weights) {
  ir::check_symbols(graph);  // What could not be read must not be written.
  std::string bytes;
  pbf_writer writer(bytes);
  for (const std::string& symbol : graph.symbols) writer.add_string(kSymbol, symbol);
  for (const ir::Origin& origin : graph.origins) {
    pbf_writer pair(writer, kOrigin);
    pair.add_string(kFirst, origin.name);
    pair.add_string(kSecond, origin.type);
  }
  for (const Node& node : graph.nodes) encode_node(pbf_writer(writer, kNode), node, weights);
  for (const auto& [field, ports] : {std::pair{kInput, &graph.inputs}, {kOutput, &graph.outputs}}) {
    for (const ir::Port& port : *ports) {
      pbf_writer pair(writer, field);
      pair.add_string(kFirst, port.name);
      pair.add_sint64(kSecond, port.id);
    }
  }
  for (const ir::Requirement& requirement : graph.requirements) {
    pbf_writer pair(writer, kRequirement);
    pair.add_string(kFirst, requirement.message);
    add_expr(pair, kSecond, requirement.nonnegative);
  }
  return bytes;
}

ir::Graph decode_graph(std::string_view message, WeightReader& weights, int depth) {
  expect(depth <= kNestingLimit.most);
  ir::Graph graph;
  for (pbf_reader reader(message.data(), message.size()); reader.next();) {
    const auto field = reader.tag();
    const std::string_view bytes = bytes_of(reader);
    pbf_reader inner(bytes.data(), bytes.size());
    if (field == kSymbol) {
      graph.symbols.emplace_back(bytes);
      continue;
    }
    if (field == kNode) {
      graph.nodes.push_back(decode_node(inner, graph, weights, depth));
      expect(graph.nodes.back().op != ir::Op::update);  // It would write to an input.
      continue;
    }
    std::string text(bytes_of(at(inner, kFirst)));
    at(inner, kSecond);
    if (field == kOrigin) {
      graph.origins.push_back({std::move(text), std::string(bytes_of(inner))});
    } else if (field == kRequirement) {
      graph.requirements.push_back({ExprReader(bytes_of(inner), graph.symbols.size()).read(), std::move(text)});
    } else {
      const std::int64_t id = integer_of(inner);
      expect((field == kInput || field == kOutput) && id >= 0 && id < graph.size());
      (field == kInput ? graph.inputs : graph.outputs).push_back({std::move(text), static_cast<ir::Id>(id)});
    }
  }
  // A loop's body may meet its inputs in another order than that of its ports.
  for (std::int64_t position = 0; position < std::ssize(graph.inputs); ++position) {
    const Node& input = graph[graph.inputs[position].id];
    expect(input.op == ir::Op::input && input.as<ir::attr::Position>().index == position);
  }
  expect(std::ranges::count(graph.nodes, ir::Op::input, &Node::op) == std::ssize(graph.inputs));
  ir::check_symbols(graph);
  return ir::rewrite(std::move(graph), [](ir::Builder& b, Node node, ir::Id) { return b.add(std::move(node)); });
}

}  // namespace isobit::engine
