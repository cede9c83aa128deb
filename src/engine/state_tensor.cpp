#include "engine/state_tensor.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "ir/variants.hpp"

namespace isobit::engine {
namespace {

std::size_t position_of(std::span<const ir::Port> ports, const std::string& name, std::string_view role) {
  const auto port = std::ranges::find(ports, name, &ir::Port::name);
  if (port == ports.end()) {
    fail("state names '{}', which is no {} of the model. Pass pairs of an input and an output; its {}s are: {}.", name,
         role, role, join(ports, ", ", [](const ir::Port& other) { return other.name; }));
  }
  return port - ports.begin();
}

bool may_replace(const ir::Node& before, const ir::Node& after) {
  const auto may_match = [](const Expr& a, const Expr& b) { return !a.constant() || !b.constant() || a == b; };
  return before.dtype == after.dtype && std::ranges::equal(before.shape, after.shape, may_match);
}

}  // namespace

std::vector<schedule::StatePair> find_state(const ir::Graph& graph, const std::map<std::string, std::string>& names) {
  std::vector<schedule::StatePair> pairs;
  for (const auto& [input, output] : names) {
    const schedule::StatePair pair{position_of(ir::visible_inputs(graph), input, "input"),
                                   position_of(graph.outputs, output, "output")};
    if (std::ranges::count(pairs, pair.output, &schedule::StatePair::output) != 0)
      fail("state names the output '{}' twice. Give each input an output of its own.", output);
    const ir::Node &before = graph[graph.inputs[pair.input].id], &after = graph[graph.outputs[pair.output].id];
    if (!may_replace(before, after)) {
      fail("state pairs the input '{}', {} {}, with the output '{}', {} {}. Pair tensors of one type and shape.", input,
           name_of(before.dtype), to_string(before.shape, graph.symbols), output, name_of(after.dtype),
           to_string(after.shape, graph.symbols));
    }
    pairs.push_back(pair);
  }
  std::ranges::sort(pairs, {}, &schedule::StatePair::input);
  return pairs;
}

void StateTensor::place(Tensor& tensor, Tensor& memory) const {
  const auto bytes = static_cast<std::int64_t>(tensor.bytes());
  const std::int64_t held = memory.data == nullptr ? 0 : memory.shape[0];
  // A state that grows with each run should allocate rarely.
  if (held < std::max<std::int64_t>(bytes, 1)) memory = backend_.allocate_lasting(std::max(bytes, held + held / 2 + 1));
  tensor.data = memory.data;
  tensor.owner = memory.owner;
  tensor.memory = backend_.memory();
}

const Tensor& StateTensor::fill_with_zeros(const Tensor& like, Stream stream) {
  static constexpr std::array<char, 4096> kZeros{};
  value_ = like;
  place(value_, memory_);
  const std::size_t bytes = value_.bytes();
  backend_.copy(value_.data, kZeros.data(), std::min(bytes, kZeros.size()), stream);
  for (std::size_t done = kZeros.size(); done < bytes; done *= 2)
    backend_.copy(value_.as<char>() + done, value_.data, std::min(done, bytes - done), stream);
  is_blank_ = false;
  return value_;
}

void StateTensor::place_next(Tensor& next) { place(next, spare_); }

void StateTensor::assign(const Tensor& source, Stream stream) {
  if (source.data != nullptr && source.data == spare_.data && source.shape != value_.shape) std::swap(memory_, spare_);
  value_.dtype = source.dtype;
  value_.shape = source.shape;
  place(value_, memory_);
  if (value_.data != source.data) backend_.copy(value_.data, source.data, source.bytes(), stream);
  is_blank_ = false;
}

}  // namespace isobit::engine
