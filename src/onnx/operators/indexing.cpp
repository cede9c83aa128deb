#include "ops/indexing.hpp"

#include "onnx/operators.hpp"
#include "ops/layout.hpp"
#include "ops/selection.hpp"

namespace isobit::onnx {
namespace {

Value scattered(const Call& c, const ops::Put& put) {
  const auto combine = c.choice<std::optional<Fn>>("reduction", {{"none", Fn::cast},
                                                                 {"add", Fn::add},
                                                                 {"mul", Fn::mul},
                                                                 {"min", Fn::min},
                                                                 {"max", Fn::max},
                                                                 {"mean", std::nullopt}});
  return combine ? put(c.input(0), c.input(2), *combine) : put_mean(c.input(0), c.input(2), put);
}

Value indices_along_axis(const Call& c) {
  check_indices(c.input(1), c.input(0).size(c.integer("axis", 0)));
  return c.input(1);
}

Value gather_nd(const Call& c) {
  check_coordinates(c.input(0), c.input(1), c.integer("batch_dims", 0));
  return take_at(c.input(0), c.input(1), c.integer("batch_dims", 0));
}

Value scatter_elements(const Call& c) {
  return scattered(c, [&](Value data, Value updates, Fn combine) {
    return put_along(data, indices_along_axis(c), updates, c.integer("axis", 0), combine);
  });
}

Value scatter_nd(const Call& c) {
  check_coordinates(c.input(0), c.input(1));
  return scattered(c,
                   [&](Value data, Value updates, Fn combine) { return put_at(data, c.input(1), updates, combine); });
}

/// Without an axis, Compress and Unique work on the flattened input.
Value along_axis_or_flat(const Call& c) { return c.has("axis") ? c.input() : reshape(c.input(), {-1}); }

Values unique(const Call& c) {
  const ops::Unique found = ops::unique(along_axis_or_flat(c), c.integer("axis", 0), c.flag("sorted", true));
  return {found.values, found.first, found.inverse, found.counts};
}

Value one_hot(const Call& c) {
  return select(ops::one_hot(c.input(0), c.size(1), c.integer("axis", -1)), pick(c.input(2), 0, 1),
                pick(c.input(2), 0, 0));
}

Value tensor_scatter(const Call& c) {
  const bool circular = c.choice<bool>("mode", {{"linear", false}, {"circular", true}});
  return write_cache(c.input(0), c.input(1), c.optional_input(2), c.integer("axis", -2), circular);
}

}  // namespace

void add_indexing(OperatorTable& table) {
  table.add("Gather", [](const Call& c) { return take(c.input(0), indices_along_axis(c), c.integer("axis", 0)); });
  table.add("GatherElements",
            [](const Call& c) { return take_along(c.input(0), indices_along_axis(c), c.integer("axis", 0)); });
  table.add("GatherND", gather_nd);
  table.add("OneHot", one_hot);
  table.add("ReverseSequence", [](const Call& c) {
    return reverse_prefixes(c.input(0), c.input(1), c.integer("batch_axis", 1), c.integer("time_axis", 0));
  });
  table.add("Scatter", scatter_elements);
  table.add("ScatterElements", scatter_elements);
  table.add("ScatterND", scatter_nd);
  table.add("TensorScatter", tensor_scatter);

  constexpr std::string_view kSplitsRun = "The size of the result depends on data, which splits the run.";
  table.add(
      "Compress", [](const Call& c) { return compress(along_axis_or_flat(c), c.input(1), c.integer("axis", 0)); },
      kSplitsRun);
  table.add("NonZero", [](const Call& c) { return nonzero(c.input()); }, kSplitsRun);
  table.add("Unique", unique, kSplitsRun);
}

}  // namespace isobit::onnx
