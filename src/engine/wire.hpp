// Strict reading of the protobuf messages in an engine file.
#pragma once

#include <protozero/pbf_reader.hpp>
#include <string_view>

#include "base/text.hpp"

namespace isobit::engine::wire {

/// Values of pbf_reader::tag_and_type().
constexpr std::uint32_t text_field(std::uint32_t field) {
  return protozero::tag_and_type(field, protozero::pbf_wire_type::length_delimited);
}
constexpr std::uint32_t number_field(std::uint32_t field) {
  return protozero::tag_and_type(field, protozero::pbf_wire_type::varint);
}

inline void expect(bool holds) {
  if (!holds) fail("its graph is malformed");
}

inline std::string_view bytes_of(protozero::pbf_reader& message) {
  expect(message.wire_type() == protozero::pbf_wire_type::length_delimited);
  const protozero::data_view view = message.get_view();
  return {view.data(), view.size()};
}

inline std::int64_t integer_of(protozero::pbf_reader& message) {
  expect(message.wire_type() == protozero::pbf_wire_type::varint);
  return message.get_sint64();
}

/// An integer from `least` up to, but not including, `end`.
inline int integer_of(protozero::pbf_reader& message, std::int64_t least, std::int64_t end) {
  const std::int64_t value = integer_of(message);
  expect(value >= least && value < end);
  return static_cast<int>(value);
}

inline double real_of(protozero::pbf_reader& message) {
  expect(message.wire_type() == protozero::pbf_wire_type::fixed64);
  return message.get_double();
}

}  // namespace isobit::engine::wire
