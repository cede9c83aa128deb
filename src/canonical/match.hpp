// Small matchers that the patterns share. None depends on the order of a commutative operation's operands.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "canonical/canonical.hpp"
#include "canonical/input_free.hpp"
#include "ir/builder.hpp"

namespace isobit::canonical {

/// Whether `id` is the number `value`, as near as the constant's type can hold it.
bool is_number(const ir::Builder& b, ir::Id id, double value);
bool is_close(double found, double wanted, DType dtype);

struct Scaled {
  ir::Id x;
  double factor;
};
/// x * c or x / c for a constant number c.
std::optional<Scaled> match_scaled(const ir::Builder& b, ir::Id id);

/// A single number by which a tensor is multiplied or divided.
struct Factor {
  ir::Id x, number;
  bool divides;
  /// The number or its reciprocal, unless it depends on an open size.
  std::optional<double> value;
};

/// Finds numbers that may be computed from sizes, as exporters write 1 / sqrt(size). Folding leaves those alone until
/// precision is assigned.
class Factors {
 public:
  explicit Factors(const Evaluator& evaluate) : evaluate_(evaluate) {}

  std::optional<Factor> match(const ir::Builder& b, ir::Id id);
  /// Nothing unless `id` is a single number that is known.
  std::optional<double> number(const ir::Builder& b, ir::Id id) { return find(b, id).value; }

 private:
  struct Found {
    bool is_number = false;
    std::optional<double> value{};
  };
  Found find(const ir::Builder& b, ir::Id id);

  const Evaluator& evaluate_;
  InputFree input_free_;
  std::map<ir::Id, Found> known_;
};

inline ir::Id before_broadcast(const ir::Builder& b, ir::Id id) {
  return b[id].op == ir::Op::broadcast ? b[id].inputs[0] : id;
}

inline ir::Id before_widening(const ir::Builder& b, ir::Id id) {
  const bool widens = b[id].is(ir::Fn::cast) && b.dtype(id) == DType::f32 && is_half(b.dtype(b[id].inputs[0]));
  return widens ? b[id].inputs[0] : id;
}

/// If `id` is the commutative `fn` and `accept` holds for exactly one operand: that operand, then the other.
template <class Accept>
std::optional<std::pair<ir::Id, ir::Id>> match_either(const ir::Builder& b, ir::Id id, ir::Fn fn, Accept accept) {
  if (!b[id].is(fn)) return std::nullopt;
  const ir::Id first = b[id].inputs[0];
  const ir::Id second = b[id].inputs[1];
  const bool takes_first = accept(first);
  if (takes_first == static_cast<bool>(accept(second))) return std::nullopt;
  return takes_first ? std::pair{first, second} : std::pair{second, first};
}

/// Each takes a node that was just added, and returns the single operation that it spells, if any.
std::optional<ir::Id> recognise_activation(ir::Builder& b, ir::Id id);
std::optional<ir::Id> recognise_layer_norm(ir::Builder& b, ir::Id id, InputFree& input_free);
std::optional<ir::Id> recognise_softmax(ir::Builder& b, ir::Id id);
std::optional<ir::Id> recognise_attention(ir::Builder& b, ir::Id id, Factors& factors);

}  // namespace isobit::canonical
