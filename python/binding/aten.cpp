#include "aten.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "aten/reader.hpp"
#include "base/text.hpp"
#include "engine/build.hpp"
#include "engine/state.hpp"
#include "gil.hpp"
#include "observer.hpp"

namespace isobit::python {
namespace {

namespace nb = nanobind;
using aten::Term;

/// A tuple is ("tensor", key), ("number", key), ("variable", position), (operation, a, b) or ("float", operation, a,
/// b).
Term to_term(nb::handle given) {
  using enum Term::Kind;
  if (given.is_none()) return {};
  if (nb::isinstance<nb::bool_>(given)) return {.kind = flag, .integer = nb::cast<bool>(given) ? 1 : 0};
  if (nb::isinstance<nb::int_>(given)) return {.kind = integer, .integer = nb::cast<std::int64_t>(given)};
  if (nb::isinstance<nb::float_>(given)) return {.kind = real, .real = nb::cast<double>(given)};
  if (nb::isinstance<nb::str>(given)) return {.kind = text, .text = nb::cast<std::string>(given)};
  if (nb::isinstance<nb::list>(given)) {
    Term term{.kind = list};
    for (const nb::handle item : given) term.items.push_back(to_term(item));
    return term;
  }
  auto tag = nb::cast<std::string>(given[0]);
  if (tag == "float")
    return {
        .kind = real_formula, .text = nb::cast<std::string>(given[1]), .items = {to_term(given[2]), to_term(given[3])}};
  if (nb::len(given) == 2)
    return {.kind = tag == "tensor" ? tensor : tag == "number" ? number : variable, .integer = nb::cast<int>(given[1])};
  return {.kind = formula, .text = std::move(tag), .items = {to_term(given[1]), to_term(given[2])}};
}

DType dtype_named(const std::string& name) {
  for (int number = 0; number < kDTypeCount; ++number) {
    if (name_of(static_cast<DType>(number)) == name) return static_cast<DType>(number);
  }
  fail("isobit does not have the type {}", name);
}

void add_step(aten::Program& program, std::string name, std::string op, const nb::list& arguments,
              std::vector<int> results, std::optional<std::string> plugin_call, bool keep_fp32) {
  aten::Step step{std::move(name), std::move(op), {}, std::move(results), std::move(plugin_call), keep_fp32};
  for (const nb::handle argument : arguments)
    step.arguments.push_back({nb::cast<std::string>(argument[0]), to_term(argument[1]), nb::cast<bool>(argument[2])});
  program.steps.push_back(std::move(step));
}

engine::Reader reader_of(ir::Graph& graph) {
  return [&graph](const ir::ReadOptions&) {
    const std::size_t outputs = graph.outputs.size();
    return ir::Model{std::move(graph), outputs};
  };
}

Engine build_program(const aten::Program& program, const BuildOptions& options, nb::handle message,
                     nb::handle progress) {
  BuildOptions watched = observed(options, message, progress);
  const ReleasedGil released;
  aten::Model model = aten::read(program, options.check_indices);
  if (!model.profile.empty()) watched.shapes = {std::move(model.profile)};
  return engine::build(reader_of(model.graph), watched);
}

Engine refit_program(const aten::Program& program, const Engine& old, std::vector<Sample> calibrate,
                     nb::handle message) {
  const RefitOptions watched = observed(RefitOptions{.calibrate = std::move(calibrate)}, message, nb::none());
  const ReleasedGil released;
  aten::Model model = aten::read(program, old.state().module.settings.check_indices);
  return engine::refit(old, reader_of(model.graph), watched);
}

/// A context for dense tensors that are given by their addresses. Its shapes are described once, and then chosen by
/// their number. Inputs and outputs include the pairs of state, whose outputs are their inputs' memory.
class AddressCall {
 public:
  explicit AddressCall(const Engine& engine)
      : engine_(engine),
        context_(engine.create_context()),
        memory_(engine.target() == "cpu" ? Memory::host : Memory::cuda),
        inputs_(engine.state().inputs) {}

  /// The inputs' types; and for each output its type, and the position of the input that it replaces, if any.
  static nb::tuple ports_of(const Engine& engine) {
    const Engine::State& state = engine.state();
    nb::list inputs, outputs;
    for (const TensorInfo& input : state.inputs) inputs.append(std::string(name_of(input.dtype)));
    for (std::size_t i = 0; i < state.outputs.size(); ++i)
      outputs.append(nb::make_tuple(std::string(name_of(state.outputs[i].dtype)), replaced_by(state, i)));
    return nb::make_tuple(inputs, outputs);
  }

  /// Checks the inputs' shapes, and returns those of the outputs that are no state. Its number is the count of earlier
  /// ones.
  std::vector<Ints> add_shapes(const std::vector<Ints>& shapes, const std::vector<std::uintptr_t>& addresses) {
    invariant(shapes.size() == inputs_.size() && addresses.size() == shapes.size(), "inputs are missing");
    std::vector<Tensor> tensors;
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      const TensorInfo& input = inputs_[i];
      tensors.push_back({reinterpret_cast<void*>(addresses[i]), input.dtype, shapes[i], memory_});
      context_.bind(input.name, tensors.back());
    }
    std::vector<Ints> results;
    for (const TensorInfo& output : engine_.outputs())
      tensors.push_back({nullptr, output.dtype, results.emplace_back(context_.output_shape(output.name)), memory_});
    tensors_.push_back(std::move(tensors));
    return results;
  }

  void forget_shapes() { tensors_.clear(); }

  /// The addresses of the inputs, and then of those outputs. Several `times` show the engine's own cost of a call.
  void run(std::size_t shapes, const nb::list& addresses, std::uintptr_t stream, int times) {
    std::vector<Tensor>& tensors = tensors_.at(shapes);
    invariant(addresses.size() == tensors.size(), "addresses are missing");
    const std::size_t inputs = inputs_.size();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      tensors[i].data = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(addresses[i]));
      context_.bind((i < inputs ? inputs_[i] : engine_.outputs()[i - inputs]).name, tensors[i]);
    }
    const ReleasedGil released;
    for (int run = 0; run < times; ++run) context_.enqueue(reinterpret_cast<Stream>(stream), memory_);
  }

 private:
  static std::optional<std::size_t> replaced_by(const Engine::State& state, std::size_t output) {
    const auto pair = std::ranges::find(state.state_pairs, output, &schedule::StatePair::output);
    return pair == state.state_pairs.end() ? std::nullopt : std::optional(pair->input);
  }

  Engine engine_;
  Context context_;
  Memory memory_;
  const std::vector<TensorInfo>& inputs_;
  std::vector<std::vector<Tensor>> tensors_;
};

}  // namespace

void bind_aten(nb::module_& module) {
  using aten::Program;
  using nb::arg;
  nb::class_<Program>(module, "AtenProgram")
      .def(nb::init<>())
      .def_rw("inputs", &Program::inputs)
      .def_rw("outputs", &Program::outputs)
      .def("add_variable", [](Program& self, std::string name, std::int64_t least, std::int64_t typical,
                              std::int64_t most) { self.variables.push_back({std::move(name), least, typical, most}); })
      .def("add_tensor",
           [](Program& self, int key, const std::string& dtype, const nb::list& shape) {
             self.tensors.insert_or_assign(key, aten::Type{dtype_named(dtype), to_term(shape).items});
           })
      .def("add_weight", [](Program& self, int key, const Tensor& data) { self.weights[key] = data; })
      .def("add_step", &add_step, arg(), arg(), arg(), arg(), arg().none(), arg())
      .def("refusals", &aten::refusals)
      .def("build", &build_program, arg(), arg(), arg().none())
      .def("refit", &refit_program)
      .def_static("operators", &aten::operator_names);
  nb::class_<AddressCall>(module, "AddressCall")
      .def(nb::init<const Engine&>())
      .def_static("ports_of", &AddressCall::ports_of)
      .def("add_shapes", &AddressCall::add_shapes)
      .def("forget_shapes", &AddressCall::forget_shapes)
      .def("run", &AddressCall::run, arg(), arg(), arg(), arg() = 1);
}

}  // namespace isobit::python
