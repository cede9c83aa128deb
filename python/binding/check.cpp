#include "check.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "check/checker.hpp"
#include "check/difference.hpp"
#include "check/shrink.hpp"
#include "gil.hpp"

namespace isobit::python {
namespace {

namespace nb = nanobind;
using check::Checker;
using check::Model;

template <class T>
nb::object to_python(const T& value) {
  return nb::cast(value);
}
template <class T>
nb::object to_python(const std::optional<T>& value);
template <class T>
nb::object to_python(const std::vector<T>& values);

nb::dict record(std::initializer_list<std::pair<const char*, nb::object>> fields) {
  nb::dict result;
  for (const auto& [key, value] : fields) result[key] = value;
  return result;
}

#define FIELD(name) {#name, to_python(x.name)}

nb::object to_python(check::Verdict verdict) {
  return nb::str(std::array{"rounding", "overflow", "wrong"}.at(static_cast<std::size_t>(verdict)));
}
nb::object to_python(const ir::Origin& x) { return record({FIELD(name), FIELD(type)}); }
nb::object to_python(const check::Numerics& x) { return record({FIELD(precision), FIELD(accumulation)}); }
nb::object to_python(const check::Judgement& x) {
  return record({FIELD(verdict), FIELD(score), FIELD(error), FIELD(expected_error), FIELD(detectable_everywhere),
                 FIELD(detectable_once), FIELD(possible_near_ties), FIELD(detectable_beside_near_ties),
                 FIELD(mismatches), FIELD(overflows), FIELD(near_ties), FIELD(dropped), FIELD(added),
                 FIELD(expected_shape)});
}
nb::object to_python(const check::TensorFinding& x) {
  return record({FIELD(name), FIELD(node), FIELD(judgement), FIELD(accumulated_error),
                 FIELD(accumulated_expected_error), FIELD(nodes)});
}
nb::object to_python(const check::Cause& x) {
  return record({FIELD(node), FIELD(share), FIELD(cancellation), FIELD(peak)});
}
nb::object to_python(const check::Picture& x) {
  return record({FIELD(tensor), FIELD(shape), FIELD(split), FIELD(map), FIELD(histogram), FIELD(worst_index)});
}
nb::object to_python(const check::Findings& x) {
  return record({FIELD(verdict), FIELD(outputs), FIELD(tensors), FIELD(culprit), FIELD(showing_changes_result),
                 FIELD(explanation), FIELD(causes), FIELD(remedies), FIELD(picture)});
}
nb::object to_python(const check::Summary& x) {
  return record({FIELD(least), FIELD(greatest), FIELD(mean), FIELD(deviation), FIELD(nans), FIELD(infinities)});
}
nb::object to_python(const check::Distances& x) {
  return record({FIELD(largest), FIELD(largest_at), FIELD(mean), FIELD(median), FIELD(quantile)});
}
nb::object to_python(const check::Difference& x) {
  return record({FIELD(elements), FIELD(unequal), FIELD(actual), FIELD(expected), FIELD(absolute), FIELD(relative),
                 FIELD(relative_l2), FIELD(cosine), FIELD(smallest_tolerance), FIELD(histogram),
                 FIELD(beyond_tolerance), FIELD(within_tolerance)});
}

#undef FIELD

template <class T>
nb::object to_python(const std::optional<T>& value) {
  return value ? to_python(*value) : nb::none();
}
template <class T>
nb::object to_python(const std::vector<T>& values) {
  nb::list list;
  for (const T& value : values) list.append(to_python(value));
  return list;
}

std::vector<std::string> names_of(std::span<const ir::Port> ports) {
  std::vector<std::string> names;
  for (const ir::Port& port : ports) names.push_back(port.name);
  return names;
}

/// A size that varies is given by its name.
nb::list describe_inputs(const Model& model) {
  const ir::Graph& graph = model.graph();
  nb::list inputs;
  for (const ir::Port& port : graph.inputs) {
    nb::list shape;
    for (const Expr& size : graph[port.id].shape)
      shape.append(size.constant() ? nb::cast(*size.constant()) : nb::cast(graph.symbols[size.variable()->id]));
    inputs.append(nb::make_tuple(port.name, name_of(graph[port.id].dtype), shape, model.index_limit(port)));
  }
  return inputs;
}

nb::object run_check(Checker& checker, check::Tensors outputs, check::Tensors shown, Precision precision,
                     check::Accumulation accumulation, bool brief, nb::handle progress) {
  const check::Candidate candidate{std::move(outputs), std::move(shown), {precision, accumulation}};
  const check::Progress report = [progress](std::string_view stage, int done, int total) {
    with_gil([&] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (!progress.is_none()) progress(stage, done, total);
    });
  };
  check::Findings findings;
  {
    const ReleasedGil released;
    findings = brief ? checker.check_briefly(candidate, report) : checker.check(candidate, report);
  }
  return to_python(findings);
}

}  // namespace

void bind_check(nb::module_& module) {
  using check::Accumulation;
  using Statistic = check::Tolerance::Statistic;
  using nb::arg;
  nb::enum_<Accumulation>(module, "Accumulation")
      .value("fp32", Accumulation::fp32)
      .value("tf32", Accumulation::tf32)
      .value("fp16", Accumulation::fp16)
      .value("int8", Accumulation::int8)
      .value("fp8", Accumulation::fp8)
      .value("int4", Accumulation::int4);
  nb::enum_<Statistic>(module, "Statistic")
      .value("elemwise", Statistic::elementwise)
      .value("max", Statistic::max)
      .value("mean", Statistic::mean)
      .value("median", Statistic::median)
      .value("quantile", Statistic::quantile);
  nb::class_<Model>(module, "CheckedModel")
      .def_static("from_file", &Model::from_file, WithoutGil())
      .def_static("from_bytes", [](const nb::bytes& bytes) { return Model::from_bytes({bytes.c_str(), bytes.size()}); })
      .def_prop_ro("inputs", &describe_inputs)
      .def_prop_ro("outputs", [](const Model& self) { return names_of(self.own_outputs()); })
      .def_prop_ro("tensors", [](const Model& self) { return names_of(self.tensors()); });
  nb::class_<Checker>(module, "Checker")
      .def("__init__",
           [](Checker* self, const Model& model, const check::Tensors& inputs, int threads) {
             new (self) Checker(std::make_shared<const Model>(model.for_inputs(inputs)), inputs, threads);
           })
      .def("check", &run_check, arg("outputs"), arg("shown"), arg("precision"), arg("accumulation"), arg("brief"),
           arg("progress").none())
      .def(
          "truth",
          [](Checker& self, Precision precision, Accumulation accumulation) {
            return self.truth({precision, accumulation});
          },
          WithoutGil());
  module.def("difference", [](const Tensor& actual, const Tensor& expected, double absolute, double relative,
                              Statistic statistic, double quantile) {
    return to_python(check::difference_of(actual, expected, {absolute, relative, statistic, quantile}));
  });
  module.def(
      "shrink",
      [](const std::vector<check::Nodes>& producers, std::optional<int> suspect, const nb::callable& fails) {
        return check::shrink(producers, suspect,
                             [&](const check::Nodes& nodes) { return nb::cast<bool>(fails(nodes)); });
      },
      arg("producers"), arg("suspect").none(), arg("fails"));
}

}  // namespace isobit::python
