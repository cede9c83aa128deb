#include "ir/attributes.hpp"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace isobit::ir {
namespace {

/// A member of an attribute, whatever its type.
using Member = std::variant<std::int64_t*, bool*, Summation*, TermOrder*, double*, Ints*>;

struct Field {
  std::string_view name;
  Member member;
  /// Format 1 had no such field. It is stored by name, unless it has its default.
  bool is_named = false;
};
using Fields = std::vector<Field>;

Field named(std::string_view name, Member member) { return {name, member, true}; }

// A field that is added must be named. The others keep their order, with the lists last.
Fields fields_of(std::monostate& /*none*/) { return {}; }
Fields fields_of(attr::Position& a) { return {{"position", &a.index}}; }
Fields fields_of(attr::Permute& a) { return {{"order", &a.order}}; }
Fields fields_of(attr::Slice& a) { return {{"steps", &a.steps}}; }
Fields fields_of(attr::Window& a) { return {{"axis", &a.axis}, {"stride", &a.stride}, {"dilation", &a.dilation}}; }
Fields fields_of(attr::Concat& a) { return {{"axis", &a.axis}}; }
Fields fields_of(attr::Copy& a) { return {{"row_alignment", &a.row_alignment}}; }
Fields fields_of(attr::Reduce& a) { return {{"axes", &a.axes}}; }
Fields fields_of(attr::Scan& a) { return {named("group", &a.order.group), named("from_end", &a.order.from_end)}; }
Fields fields_of(attr::Sort& a) { return {{"descending", &a.descending}}; }
Fields fields_of(attr::Fft& a) { return {{"inverse", &a.inverse}}; }
Fields fields_of(attr::Matmul& a) {
  return {{"summation", &a.order.summation},
          named("chain_length", &a.order.chain_length),
          named("allows_tf32", &a.order.allows_tf32),
          named("architecture", &a.order.architecture)};
}
Fields fields_of(attr::Conv& a) {
  return {{"summation", &a.order.summation},
          {"groups", &a.groups},
          {"strides", &a.strides},
          {"dilations", &a.dilations},
          named("chain_length", &a.order.chain_length),
          named("terms", &a.terms),
          named("allows_tf32", &a.order.allows_tf32),
          named("architecture", &a.order.architecture)};
}
Fields fields_of(attr::Attention& a) {
  return {{"scale", &a.scale},
          {"nan_guard", &a.nan_guard},
          named("empty_guard", &a.empty_guard),
          named("cap", &a.cap),
          named("summation", &a.order.summation),
          named("architecture", &a.order.architecture),
          named("hides_masked_keys", &a.order.hides_masked_keys),
          named("key_block", &a.order.key_block),
          named("segment", &a.order.segment),
          named("binary_weights", &a.order.binary_weights),
          named("totals_by_product", &a.order.totals_by_product),
          named("chain_length", &a.order.chain_length)};
}
Fields fields_of(attr::Measure& a) { return {{"symbol", &a.symbol}}; }
Fields fields_of(attr::Control& a) {
  return {{"is_loop", &a.is_loop},
          {"symbols", &a.symbols},
          named("is_counted", &a.is_counted),
          named("stacked", &a.stacked)};
}
Fields fields_of(attr::LayerNorm& a) { return {{"epsilon", &a.epsilon}, {"axes", &a.axes}}; }
Fields fields_of(attr::BatchNorm& a) { return {{"epsilon", &a.epsilon}}; }

Fields all_fields(OpAttributes& attributes) {
  return std::visit([](auto& alternative) { return fields_of(alternative); }, attributes);
}

/// The names of an enumeration's values, in their order.
std::vector<std::string_view> names_for(const bool* /*type*/) { return {"false", "true"}; }
std::vector<std::string_view> names_for(const Summation* /*type*/) { return {"fma", "tensor_core", "exact"}; }
std::vector<std::string_view> names_for(const TermOrder* /*type*/) {
  return {"undecided", "taps", "thin_groups", "filter_rows", "patches"};
}

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

void expect(bool holds) {
  if (!holds) reject("the attributes of a node are malformed");
}

/// Of any member but a list.
std::int64_t number_of(Member member) {
  return std::visit(Overloaded{[](Ints* list) { return std::ssize(*list); },
                               [](double* real) { return std::bit_cast<std::int64_t>(*real); },
                               [](auto* value) { return static_cast<std::int64_t>(*value); }},
                    member);
}

void set_number(Member member, std::int64_t number) {
  std::visit(Overloaded{[](Ints*) { expect(false); }, [&](double* real) { *real = std::bit_cast<double>(number); },
                        [&](std::int64_t* integer) { *integer = number; },
                        [&]<class Enumeration>(Enumeration* value) {
                          expect(number >= 0 && number < std::ssize(names_for(value)));
                          *value = static_cast<Enumeration>(number);
                        }},
             member);
}

/// Calls `visit` with each field, but not with a named one that has its default.
template <class Visit>
void for_each_stored(OpAttributes attributes, const Visit& visit) {
  OpAttributes initial = std::visit([]<class Type>(const Type&) { return OpAttributes(Type{}); }, attributes);
  const Fields defaults = all_fields(initial);
  const Fields fields = all_fields(attributes);
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (!fields[i].is_named || number_of(fields[i].member) != number_of(defaults[i].member)) visit(fields[i]);
  }
}

}  // namespace

bool FlatAttributes::operator==(const FlatAttributes& other) const {
  const auto bits = [](double real) { return std::bit_cast<std::uint64_t>(real); };
  return ints == other.ints && std::ranges::equal(reals, other.reals, {}, bits, bits) && named == other.named;
}

FlatAttributes flatten(const OpAttributes& attributes) {
  FlatAttributes flat;
  for_each_stored(attributes, [&](const Field& field) {
    if (field.is_named) {
      flat.named.emplace(field.name, number_of(field.member));
    } else if (const auto* list = std::get_if<Ints*>(&field.member)) {
      flat.ints.insert(flat.ints.end(), (*list)->begin(), (*list)->end());
    } else if (const auto* real = std::get_if<double*>(&field.member)) {
      flat.reals.push_back(**real);
    } else {
      flat.ints.push_back(number_of(field.member));
    }
  });
  return flat;
}

void unflatten(const FlatAttributes& flat, OpAttributes& attributes) {
  const Fields fields = all_fields(attributes);
  std::span ints(flat.ints);
  std::span reals(flat.reals);
  // The lists share the integers that remain equally.
  auto lists = std::ranges::count_if(fields, [](const Field& f) { return std::holds_alternative<Ints*>(f.member); });
  const auto take = [](auto& rest, std::size_t count) {
    expect(count <= rest.size());
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  for (const Field& field : fields) {
    if (field.is_named) {
      if (const auto found = flat.named.find(std::string(field.name)); found != flat.named.end())
        set_number(field.member, found->second);
    } else if (const auto* list = std::get_if<Ints*>(&field.member)) {
      const std::span part = take(ints, ints.size() / lists--);
      (*list)->assign(part.begin(), part.end());
    } else if (const auto* real = std::get_if<double*>(&field.member)) {
      **real = take(reals, 1)[0];
    } else {
      set_number(field.member, take(ints, 1)[0]);
    }
  }
  expect(flatten(attributes) == flat);
}

std::string to_string(const OpAttributes& attributes) {
  const Overloaded show{[](Ints* list) { return isobit::to_string(*list); },
                        [](double* real) { return format("{}", *real); },
                        [](std::int64_t* integer) { return std::to_string(*integer); },
                        [](auto* value) { return std::string(names_for(value)[static_cast<std::size_t>(*value)]); }};
  std::string text;
  for_each_stored(attributes,
                  [&](const Field& field) { text += format(" {}={}", field.name, std::visit(show, field.member)); });
  return text;
}

}  // namespace isobit::ir
