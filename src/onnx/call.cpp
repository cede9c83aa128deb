#include "onnx/call.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "ops/layout.hpp"
#include "ops/sizes.hpp"
#include "reference/interpreter.hpp"

namespace isobit::onnx {
namespace {

constexpr double kMostEvaluatedElements = 1 << 24;
constexpr std::int64_t kMostMeasuredSizes = 1 << 12;

bool is_small_constant(Value x) {
  std::unordered_set<ir::Id> seen{x.id()};
  double total = 0;
  for (std::vector<ir::Id> pending{x.id()}; !pending.empty();) {
    const ir::Node& node = x.builder()[pending.back()];
    pending.pop_back();
    const std::optional<Ints> shape = static_sizes(node.shape);
    if (node.op == ir::Op::input || ir::has_results(node.op) || !shape || !static_sizes(node.exprs)) return false;
    double elements = 1;
    for (const std::int64_t size : *shape) elements *= std::max(static_cast<double>(size), 1.0);
    total += elements;
    if (total > kMostEvaluatedElements) return false;
    for (const ir::Id input : node.inputs) {
      if (seen.insert(input).second) pending.push_back(input);
    }
  }
  return true;
}

template <class T>
T single(const std::vector<T>* list, std::string_view attribute, const std::optional<T>& otherwise) {
  if (list == nullptr && otherwise) return *otherwise;
  if (list == nullptr || list->size() != 1) reject("the attribute '{}' is missing or has the wrong type", attribute);
  return list->front();
}

/// One of an attribute's lists. It must not pass for empty because the values are in another.
template <class List>
List listed(const List& list, const proto::Attribute& found, std::string_view attribute) {
  if (found.tensor || found.graph || list.size() != found.integers.size() + found.reals.size() + found.strings.size())
    reject("the attribute '{}' has the wrong type", attribute);
  return list;
}

}  // namespace

std::optional<Tensor> evaluate_constant(Value x) {
  if (x.node().op == ir::Op::constant) return x.node().data;
  if (!is_small_constant(x)) return std::nullopt;
  return reference::run(x.builder().extract({x.id()}), {}, reference::Rounding::to_type)[0];
}

std::optional<Shape> known_elements(Value x) { return known_integers(x, evaluate_constant); }

const Items& Call::items() const {
  inputs_asked_for_ = inputs_.size();
  return inputs_;
}

const Item& Call::item(std::size_t position) const {
  static const Item kAbsent;
  inputs_asked_for_ = std::max(inputs_asked_for_, position + 1);
  return position < inputs_.size() ? inputs_[position] : kAbsent;
}

bool Call::has_input(std::size_t position) const { return !std::holds_alternative<std::monostate>(item(position)); }

Value Call::input(std::size_t position) const {
  if (!has_input(position)) reject("input {} is missing", position);
  return as_tensor(item(position));
}

OptionalValue Call::optional_input(std::size_t position) const {
  return has_input(position) ? OptionalValue(input(position)) : std::nullopt;
}

Values Call::inputs(std::size_t first) const {
  Values values;
  for (std::size_t position = first; position < inputs_.size(); ++position) values.push_back(input(position));
  return values;
}

const Sequence& Call::sequence(std::size_t position) const {
  const auto* sequence = std::get_if<Sequence>(&item(position));
  if (sequence == nullptr) reject("input {} is not a sequence", position);
  return *sequence;
}

Tensor Call::constant(std::size_t position) const {
  if (std::optional<Tensor> tensor = evaluate_constant(input(position))) return *tensor;
  const std::string problem = format("'{}' decides the graph's structure, so it must be known when the engine is built",
                                     node_.inputs[position]);
  const ir::Graph upstream = builder().extract({input(position).id()});
  if (upstream.inputs.empty())
    fail("{}, but it depends on a dynamic size. Build with shapes that fix that size.", problem);
  std::vector<std::string> names;
  names.reserve(upstream.inputs.size());
  for (const ir::Port& port : upstream.inputs) names.push_back(port.name);
  throw StructuralInputs(format("{}, but it depends on the inputs '{}'. Use isobit.onnx_backend, which builds when "
                                "their values arrive, or store them as initializers.",
                                problem, join(names, "', '")),
                         names);
}

Ints Call::constant_integers(std::size_t position) const {
  if (const std::optional<Shape> known = known_elements(input(position))) {
    if (std::optional<Ints> fixed = static_sizes(*known)) return *fixed;
  }
  const Tensor tensor = constant(position);
  Ints values(tensor.elements());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = integer_at(tensor, i);
  return values;
}

std::int64_t Call::constant_integer(std::size_t position) const {
  const Ints values = constant_integers(position);
  if (values.size() != 1) reject("input {} should have one element, but has {}", position, values.size());
  return values[0];
}

std::vector<double> Call::constant_reals(std::size_t position) const {
  const Tensor tensor = constant(position);
  std::vector<double> values(tensor.elements());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = real_at(tensor, i);
  return values;
}

Shape Call::sizes(std::size_t position, Bounds bounds) const { return sizes(input(position), bounds); }

Shape Call::sizes(Value x, Bounds bounds, Outside outside) const {
  x = reshape(cast(x, DType::i64), {-1});
  if (std::optional<Shape> known = known_elements(x)) return *known;
  // Only part of a joined list may depend on data.
  const Value whole = x.node().op == ir::Op::reshape ? x.sibling(x.node().inputs[0]) : x;
  Shape sizes;
  if (whole.node().op == ir::Op::concat && whole.node().as<ir::attr::Concat>().axis == 0 &&
      whole.node().inputs.size() > 1 &&
      std::ranges::none_of(whole.node().inputs, [&](ir::Id part) { return builder()[part].op == ir::Op::concat; })) {
    for (const ir::Id part : whole.node().inputs)
      sizes = ops::joined(sizes, this->sizes(x.sibling(part), bounds, outside));
    return sizes;
  }
  if (outside == Outside::clamp) x = clamp(x, bounds.low, bounds.high);
  const std::int64_t count = ops::in_range(x.fixed_size(0), 0, kMostMeasuredSizes, "the number of sizes");
  const std::string name = valid_utf8(node_.outputs.empty() ? node_.name : node_.outputs[0]);
  for (std::int64_t i = 0; i < count; ++i)
    sizes.push_back(to_size(pick(x, 0, i), format("{}.{}", name, builder().symbols().size()), bounds));
  return sizes;
}

Expr Call::size(std::size_t position) const { return sizes(reshape(input(position), {})).at(0); }

std::optional<Ints> Call::integers_from(std::string_view attribute, std::size_t position) const {
  if (has(attribute)) return integers(attribute);
  return has_input(position) ? std::optional(constant_integers(position)) : std::nullopt;
}

const proto::Attribute* Call::find(std::string_view attribute) const {
  const auto found = attributes_.find(attribute);
  if (found == attributes_.end()) return nullptr;
  read_.insert(found->first);
  return found->second;
}

std::int64_t Call::integer(std::string_view attribute, std::optional<std::int64_t> otherwise) const {
  return single(has(attribute) ? &find(attribute)->integers : nullptr, attribute, otherwise);
}

bool Call::flag(std::string_view attribute, bool otherwise) const { return integer(attribute, otherwise ? 1 : 0) != 0; }

double Call::real(std::string_view attribute, std::optional<double> otherwise) const {
  return single(has(attribute) ? &find(attribute)->reals : nullptr, attribute, otherwise);
}

std::string_view Call::text(std::string_view attribute, std::optional<std::string_view> otherwise) const {
  return single(has(attribute) ? &find(attribute)->strings : nullptr, attribute, otherwise);
}

DType Call::dtype(std::string_view attribute, std::optional<DType> otherwise) const {
  const std::int64_t type = integer(attribute, 0);
  return type == 0 && otherwise ? *otherwise : to_dtype(type);
}

Ints Call::integers(std::string_view attribute, const Ints& otherwise) const {
  return has(attribute) ? listed(find(attribute)->integers, *find(attribute), attribute) : otherwise;
}
std::vector<double> Call::reals(std::string_view attribute) const {
  return has(attribute) ? listed(find(attribute)->reals, *find(attribute), attribute) : std::vector<double>();
}
proto::Names Call::texts(std::string_view attribute) const {
  return has(attribute) ? listed(find(attribute)->strings, *find(attribute), attribute) : proto::Names();
}

Value Call::tensor(std::string_view attribute) const {
  const proto::Attribute* found = find(attribute);
  if (found == nullptr || !found->tensor) reject("the attribute '{}' is missing or is no tensor", attribute);
  if (has_four_bits(found->tensor->type)) to_dtype(found->tensor->type);
  return scope_.translation().tensors.load(builder(), *found->tensor);
}

const proto::Graph& Call::graph(std::string_view attribute) const {
  const proto::Attribute* found = find(attribute);
  if (found == nullptr || !found->graph) reject("the attribute '{}' is missing or is no graph", attribute);
  return *found->graph;
}

void Call::refuse(std::string_view attribute, std::string_view value) {
  reject("the attribute '{}' has the unknown value '{}'", attribute, value);
}

void Call::expect_attributes_read() const {
  for (const auto& [name, attribute] : attributes_) {
    // Tools mark nodes with attributes whose names start with an underscore.
    if (read_.contains(name) || name.starts_with('_')) continue;
    fail("the attribute '{}' is not supported in opset {}. Convert the model to opset 17 with onnx.version_converter.",
         name, opset_);
  }
}

void Call::expect_inputs_read() const {
  for (std::size_t position = inputs_asked_for_; position < inputs_.size(); ++position) {
    if (!has_input(position)) continue;
    fail("its input {}, '{}', is not supported in opset {}. Use a file of this model without it.", position,
         node_.inputs[position], opset_);
  }
}

}  // namespace isobit::onnx
