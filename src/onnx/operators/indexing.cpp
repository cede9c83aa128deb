#include "ops/indexing.hpp"

#include "onnx/operators.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

Fn combination(const Call& c) {
  return c.choice<Fn>("reduction", {{"none", Fn::cast}, {"add", Fn::add}, {"mul", Fn::mul}, {"min", Fn::min}, {"max", Fn::max}});
}

Value scatter_elements(const Call& c) { return put_along(c.input(0), c.input(1), c.input(2), c.integer("axis", 0), combination(c)); }

Value one_hot(const Call& c) {
  return select(ops::one_hot(c.input(0), c.size(1), c.integer("axis", -1)), pick(c.input(2), 0, 1), pick(c.input(2), 0, 0));
}

Value tensor_scatter(const Call& c) {
  const bool circular = c.choice<bool>("mode", {{"linear", false}, {"circular", true}});
  return write_cache(c.input(0), c.input(1), c.optional_input(2), c.integer("axis", -2), circular);
}

}  // namespace

void add_indexing(OperatorTable& table) {
  table.add("Gather", [](const Call& c) { return take(c.input(0), c.input(1), c.integer("axis", 0)); });
  table.add("GatherElements", [](const Call& c) { return take_along(c.input(0), c.input(1), c.integer("axis", 0)); });
  table.add("GatherND", [](const Call& c) { return take_at(c.input(0), c.input(1), c.integer("batch_dims", 0)); });
  table.add("OneHot", one_hot);
  table.add("ReverseSequence", [](const Call& c) { return reverse_prefixes(c.input(0), c.input(1), c.integer("batch_axis", 1), c.integer("time_axis", 0)); });
  table.add("Scatter", scatter_elements);
  table.add("ScatterElements", scatter_elements);
  table.add("ScatterND", [](const Call& c) { return put_at(c.input(0), c.input(1), c.input(2), combination(c)); });
  table.add("TensorScatter", tensor_scatter);
}

}  // namespace isobit::onnx
