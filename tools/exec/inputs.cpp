#include "inputs.hpp"

#include <algorithm>
#include <random>

#include "base/file.hpp"
#include "base/text.hpp"
#include "engine/state.hpp"

namespace isobit::exec {
namespace {

template <class Map>
void check_names(const Engine& engine, const Map& by_name, std::string_view flag) {
  for (const auto& [name, value] : by_name) {
    if (std::ranges::count(engine.inputs(), name, &TensorInfo::name) != 0) continue;
    fail("{} names '{}', which is not an input. The inputs are: {}.", flag, name,
         join(engine.inputs(), ", ", [](const TensorInfo& input) { return input.name; }));
  }
}

Ints shape_of(const TensorInfo& input, const Engine& engine, const Flags& flags) {
  if (flags.shapes.contains(input.name)) return flags.shapes.at(input.name);
  const std::vector<Profile>& profiles = engine.state().module.profiles;
  if (!profiles.empty() && profiles[0].contains(input.name)) return profiles[0].at(input.name).opt;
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

std::vector<Tensor> make_inputs(const Engine& engine, const Flags& flags) {
  check_names(engine, flags.shapes, "--shapes");
  check_names(engine, flags.input_files, "--loadInputs");
  std::mt19937 random;
  std::vector<Tensor> tensors;
  for (const TensorInfo& input : engine.inputs()) {
    const Tensor& tensor = tensors.emplace_back(Tensor::allocate(input.dtype, shape_of(input, engine, flags)));
    if (flags.input_files.contains(input.name)) {
      read_into(tensor, input.name, flags.input_files.at(input.name));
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
