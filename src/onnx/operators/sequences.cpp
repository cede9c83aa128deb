// Sequences and optionals. They exist only while the model is read: the graph holds their tensors.
#include "base/errors.hpp"
#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

constexpr std::int64_t kMostParts = 1 << 16;
constexpr std::int64_t kMostMeasuredParts = 1 << 12;

/// The position that an input names, from the front. It may be at most `last`.
std::int64_t position_in(const Call& c, std::size_t input, const Values& tensors, std::int64_t last) {
  const std::int64_t position =
      ops::in_range(c.constant_integer(input), -std::ssize(tensors), last, "the position in the sequence");
  return position < 0 ? position + std::ssize(tensors) : position;
}

Value element(const Call& c) {
  const Sequence& sequence = c.sequence();
  const std::optional<Shape> known = known_elements(c.input(1));
  if (!sequence.is_list() || !known || !static_sizes(*known)) {
    return sequence.is_ragged() ? tensor_at(sequence.as_ragged(), c.input(1))
                                : take(sequence.as_stack(), reshape(c.input(1), {}), 0);
  }
  return sequence.tensors[position_in(c, 1, sequence.tensors, std::ssize(sequence.tensors) - 1)];
}

Items insert(const Call& c) {
  Sequence sequence = c.sequence();
  const std::int64_t end = std::ssize(sequence.tensors);
  sequence.tensors.insert(
      sequence.tensors.begin() + (c.has_input(2) ? position_in(c, 2, sequence.as_list(), end) : end), c.input(1));
  ops::in_range(end, 0, kMostParts, "the length of the sequence");
  return {sequence};
}

Items erase(const Call& c) {
  Values tensors = c.sequence().as_list();
  if (tensors.empty()) reject("the sequence is empty");
  const std::int64_t last = std::ssize(tensors) - 1;
  tensors.erase(tensors.begin() + (c.has_input(1) ? position_in(c, 1, tensors, last) : last));
  return {Sequence{.tensors = tensors}};
}

Value length(const Call& c) {
  const Sequence& sequence = c.sequence();
  return ops::full(c.builder(), DType::i64, {},
                   sequence.is_list() ? std::ssize(sequence.tensors) : sequence.as_ragged().count());
}

Items split(const Call& c) {
  const Value x = c.input();
  const int axis = x.axis(c.integer("axis", 0));
  const bool drops_axis = !c.flag("keepdims", true) && !c.has_input(1);
  Expr each = 1;
  if (c.has_input(1) && c.input(1).rank() > 0) {
    const Value lengths = c.input(1);
    if (known_elements(lengths)) return {Sequence{.tensors = ops::split(x, axis, c.sizes(1))}};
    const double same = ir::uniform_value(c.builder(), lengths.id()).value_or(0);
    if (lengths.size(0).constant() && *lengths.size(0).constant() <= kMostMeasuredParts)
      return {Sequence{.tensors = ops::split(x, axis, c.sizes(1))}};
    if (!(same >= 1 && same <= kLargestSize)) return {Sequence{.ragged = split_ragged(x, axis, lengths)}};
    each = static_cast<std::int64_t>(same);
    c.builder().require_equal(each * lengths.size(0), x.size(axis), "the parts of a split do not add up to its axis");
  } else if (c.has_input(1)) {
    each = c.size(1);
  }
  c.builder().require_nonnegative(each - 1, "the parts of a split are empty");
  const std::optional<std::int64_t> count = ceildiv(x.size(axis), each).constant();
  if (!count || *count > kMostParts) {
    if (mod(x.size(axis), each) != 0 && !(c.has_input(1) && c.input(1).rank() > 0)) {
      const Value starts = ops::iota(c.builder(), ceildiv(x.size(axis), each)) * each;
      return {Sequence{.ragged = split_ragged(x, axis, minimum(x.size(axis) - starts, each))}};
    }
    const Value parts = drops_axis ? x : reshape_axes(x, axis, axis + 1, {floordiv(x.size(axis), each), each});
    return {Sequence{.stacked = move_axis(parts, axis, 0)}};
  }
  Values parts;
  for (std::int64_t i = 0; i < *count; ++i)
    parts.push_back(drops_axis ? pick(x, axis, i) : narrow(x, axis, each * i, min(each, x.size(axis) - each * i)));
  return {Sequence{.tensors = parts}};
}

Value join(const Call& c) {
  const Sequence& sequence = c.sequence();
  const std::int64_t axis = c.integer("axis");
  const bool new_axis = c.flag("new_axis");
  if (sequence.is_list()) return new_axis ? stack(sequence.tensors, axis) : concat(sequence.tensors, axis);
  if (sequence.is_ragged() && !new_axis) return concat(sequence.as_ragged(), axis);
  const Value all = sequence.as_stack();
  if (new_axis) return move_axis(all, 0, axis);
  const int along = ops::axis_among(axis, all.rank() - 1);
  return reshape_axes(move_axis(all, 0, along), along, along + 2, {-1});
}

Items map(const Call& c) {
  const proto::Graph& body = c.graph("body");
  const std::size_t count = c.sequence().as_list().size();
  Items results(body.outputs.size(), Sequence{});
  for (std::size_t i = 0; i < count; ++i) {
    Items arguments = c.items();
    for (Item& argument : arguments) {
      const auto* sequence = std::get_if<Sequence>(&argument);
      if (sequence != nullptr && sequence->as_list().size() != count) reject("the sequences differ in length");
      if (sequence != nullptr) argument = Value(sequence->tensors[i]);
    }
    const Items made = Scope(c.scope(), nullptr, ops::full(c.builder(), DType::i64, {}, i)).run(body, arguments);
    for (std::size_t k = 0; k < made.size(); ++k) std::get<Sequence>(results[k]).tensors.push_back(as_tensor(made[k]));
  }
  return results;
}

}  // namespace

void add_sequences(OperatorTable& table) {
  table.add("ConcatFromSequence", join);
  table.add("Optional", [](const Call& c) {
    c.ignore({"type"});
    return Items{c.item(0)};
  });
  table.add("OptionalGetElement", [](const Call& c) { return Items{c.item(0)}; });
  table.add("OptionalHasElement",
            [](const Call& c) { return ops::full(c.builder(), DType::boolean, {}, c.has_input(0) ? 1 : 0); });
  table.add("SequenceAt", element,
            "A position that is not constant needs tensors of one rank, and splits the run if their sizes differ.");
  table.add("SequenceConstruct", [](const Call& c) { return Items{Sequence{.tensors = c.inputs()}}; });
  table.add("SequenceEmpty", [](const Call& c) {
    c.ignore({"dtype"});
    return Items{Sequence{}};
  });
  table.add("SequenceErase", erase, "Constant `position`, in a sequence of fixed length.");
  table.add("SequenceInsert", insert, "At the end, or at a constant `position` in a sequence of fixed length.");
  table.add("SequenceLength", length);
  table.add("SequenceMap", map, "Sequences of fixed length.");
  table.add("SplitToSequence", split);
}

}  // namespace isobit::onnx
