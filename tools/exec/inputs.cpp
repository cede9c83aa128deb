#include "inputs.hpp"

#include <algorithm>
#include <random>

#include "base/file.hpp"
#include "base/tensor.hpp"
#include "base/text.hpp"
#include "syntax.hpp"

namespace isobit::exec {
namespace {

template <class Value>
std::map<std::string, Value> by_input(std::string_view flag, const std::map<std::string, Value>& entries,
                                      std::span<const TensorInfo> inputs) {
  std::vector<std::string> names;
  for (const TensorInfo& input : inputs) names.push_back(input.name);
  std::map<std::string, Value> found = for_each_match(entries, names);
  for (const auto& [name, value] : found) {
    if (std::ranges::count(names, name) == 0)
      fail("{} names '{}', which is not an input. The inputs are: {}.", flag, name, join(names));
  }
  return found;
}

Ints shape_of(const TensorInfo& input, std::span<const Profile> profiles, const Flags& flags) {
  if (!profiles.empty() && profiles[flags.profile].contains(input.name))
    return profiles[flags.profile].at(input.name).opt;
  Ints shape = input.shape;
  std::ranges::replace(shape, -1, 1);
  if (shape != input.shape) {
    flags.build.observer.message(
        Severity::warning,
        format("Input '{}' has open sizes, and runs as {}. --shapes sets them.", input.name, to_string(shape)));
  }
  return shape;
}

void read_into(const Tensor& tensor, const std::string& name, const std::string& path) {
  const MappedFile file(path);
  if (file.bytes().size() != tensor.bytes()) {
    fail("'{}' has {} bytes, and input '{}', which is {} {}, needs {}. Write its raw elements, or set --shapes.", path,
         file.bytes().size(), name, name_of(tensor.dtype), to_string(tensor.shape), tensor.bytes());
  }
  std::ranges::copy(file.bytes(), tensor.as<char>());
}

}  // namespace

std::vector<Input> make_inputs(std::span<const TensorInfo> inputs, std::span<const Profile> profiles,
                               const Flags& flags) {
  if (flags.profile >= std::max<std::size_t>(profiles.size(), 1))
    fail("the engine has no profile {}. Pass a lower --useProfile.", flags.profile);
  const Shapes shapes = by_input("--shapes", flags.shapes, inputs);
  const std::map<std::string, std::string> files = by_input("--loadInputs", flags.input_files, inputs);
  std::mt19937 random;
  std::vector<Input> tensors;
  for (const TensorInfo& input : inputs) {
    const Tensor tensor = Tensor::allocate(
        input.dtype, shapes.contains(input.name) ? shapes.at(input.name) : shape_of(input, profiles, flags));
    tensors.push_back({tensor, files.contains(input.name) ? files.at(input.name) : ""});
    if (!tensors.back().file.empty()) {
      read_into(tensor, input.name, tensors.back().file);
      continue;
    }
    for (std::int64_t i = 0, count = tensor.elements(); i < count; ++i) {
      const auto bits = static_cast<std::int32_t>(random());
      set_real(tensor, i, is_float(input.dtype) ? bits * 0x1p-31 : bits & 1);
    }
  }
  return tensors;
}

}  // namespace isobit::exec
