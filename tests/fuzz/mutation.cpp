#include "mutation.hpp"

#include <algorithm>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/varint.hpp>
#include <random>
#include <vector>

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t room);

namespace isobit::fuzz {
namespace {

using Random = std::minstd_rand;
using Wire = protozero::pbf_wire_type;

struct Field {
  std::string_view whole, content;
  std::uint32_t key;
  Wire wire;
};

/// None if the bytes are no message.
std::vector<Field> fields_of(std::string_view message) {
  std::vector<Field> fields;
  try {
    protozero::pbf_reader reader(message.data(), message.size());
    for (std::string_view rest = message; reader.next(); rest.remove_prefix(fields.back().whole.size())) {
      Field field{{}, {}, reader.tag_and_type(), reader.wire_type()};
      if (field.wire == Wire::length_delimited) {
        const protozero::data_view view = reader.get_view();
        field.content = {view.data(), view.size()};
      } else {
        reader.skip();
      }
      field.whole = rest.substr(0, rest.size() - reader.length());
      fields.push_back(field);
    }
  } catch (const protozero::exception&) {
    return {};
  }
  return fields;
}

/// Small, or beside a power of two, and of either sign.
std::uint64_t awkward_number(Random& random) {
  const std::uint64_t size = random() % 2 == 0 ? random() % 9 : (std::uint64_t{1} << random() % 64) + random() % 3 - 1;
  return random() % 4 == 0 ? -size : size;
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  protozero::write_varint(std::back_inserter(bytes), number);
  return bytes;
}

std::string mutate_bytes(std::string bytes, Random& random) {
  const std::size_t size = bytes.size();
  if (size > 0 && size % 8 == 0 && random() % 2 == 0) {  // perhaps int64 elements
    const std::uint64_t number = awkward_number(random);
    std::memcpy(&bytes[random() % (size / 8) * 8], &number, sizeof number);
  } else if (size > 0 && random() % 2 == 0) {  // perhaps packed numbers
    bytes.replace(random() % size, 1, varint(awkward_number(random)));
  } else {
    bytes.resize(size + 16);
    bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
  }
  return bytes;
}

std::string mutate(std::string_view message, Random& random) {
  const std::vector<Field> fields = fields_of(message);
  if (fields.empty()) return mutate_bytes(std::string(message), random);
  // Half of the time a field's chance follows its length, which leads into the graph.
  const char* byte = &message[random() % message.size()];
  const Field& field =
      random() % 2 == 0
          ? fields[random() % fields.size()]
          : *std::ranges::find_if(fields, [&](const Field& candidate) { return byte <= &candidate.whole.back(); });
  std::string replacement(field.whole);
  if (random() % 10 == 0) {
    replacement = random() % 2 == 0 ? "" : replacement + replacement;
  } else if (field.wire == Wire::varint) {
    replacement = varint(field.key) + varint(awkward_number(random));
  } else if (field.wire == Wire::length_delimited) {
    const std::string content =
        random() % 8 == 0 ? mutate_bytes(std::string(field.content), random) : mutate(field.content, random);
    replacement = varint(field.key) + varint(content.size()) + content;
  } else {
    replacement.back() = static_cast<char>(random());  // a float's sign and exponent
  }
  return std::string(message).replace(field.whole.data() - message.data(), field.whole.size(), replacement);
}

}  // namespace

std::string mutate_message(std::string_view message, unsigned seed) {
  Random random(seed);
  return mutate(message, random);
}

std::size_t replace_input(char* data, std::size_t size, std::size_t room, unsigned seed, std::string_view mutated) {
  if (seed % 4 == 0 || mutated.size() > room) return LLVMFuzzerMutate(data, size, room);
  std::ranges::copy(mutated, data);
  return mutated.size();
}

}  // namespace isobit::fuzz
