#include "aten/reader.hpp"

#include <algorithm>
#include <cstring>

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "base/thread_pool.hpp"
#include "ir/plugin.hpp"

namespace isobit::aten {
namespace {

Values call_plugin(Scope& scope, const Step& step) {
  std::vector<ir::Id> arguments;
  arguments.reserve(step.arguments.size());
  for (const Argument& argument : step.arguments)
    arguments.push_back(scope.value(static_cast<int>(argument.value.integer)).id());
  std::vector<ir::TensorType> types;
  types.reserve(step.results.size());
  for (const int tensor : step.results)
    types.push_back({scope.type(tensor).dtype, scope.shape(scope.type(tensor).shape)});
  Values results;
  for (const ir::Id id : scope.builder().plugin({step.op, "1", {{"call", *step.plugin_call}}}, arguments, types))
    results.emplace_back(scope.builder(), id);
  return results;
}

void translate(Scope& scope, const Step& step) {
  const Values results = step.plugin_call ? call_plugin(scope, step) : operators().translate(Call(scope, step));
  for (std::size_t i = 0; i < step.results.size(); ++i) {
    if (step.results[i] == kUnused) continue;
    if (i >= results.size()) fail("its result number {} is not supported", i);
    scope.define(step.results[i], results[i]);
  }
}

/// Makes an input of each tensor in `term`, and a symbol of each variable.
void assume(Scope& scope, const Term& term) {
  scope.declare_variables(term);
  for (const Term& item : term.items) assume(scope, item);
  if (term.kind != Term::Kind::tensor && term.kind != Term::Kind::number) return;
  const auto tensor = static_cast<int>(term.integer);
  for (const Term& size : scope.type(tensor).shape) scope.declare_variables(size);
  scope.define_input(tensor, "operand");
}

Tensor owned_copy(const Tensor& view) {
  Tensor copy = Tensor::allocate(view.dtype, view.shape);
  if (view.bytes() != 0) std::memcpy(copy.data, view.data, view.bytes());
  return copy;
}

std::string input_name(std::size_t position) { return format("input{}", position); }

/// Defines the inputs, and returns their ranges.
Profile define_inputs(Scope& scope, const Program& program) {
  Ints typical;
  for (const int tensor : program.inputs) {
    for (const Term& size : scope.type(tensor).shape) {
      if (size.kind != Term::Kind::variable) continue;
      scope.declare_variables(size);
      typical.resize(scope.builder().symbols().size(), program.variables.at(size.integer).typical);
    }
  }
  Profile profile;
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    scope.define_input(program.inputs[i], input_name(i));
    const Shape shape = scope.shape(scope.type(program.inputs[i]).shape);
    if (static_sizes(shape)) continue;
    ShapeRange& range = profile[input_name(i)];
    for (const Expr& size : shape) {
      const std::int64_t least = range.min.emplace_back(std::max<std::int64_t>(size.bounds().low, 0));
      const std::int64_t most = range.max.emplace_back(std::min(size.bounds().high, kLargestSize));
      range.opt.push_back(std::clamp(size.evaluate(typical), least, most));
    }
  }
  return profile;
}

}  // namespace

void read_steps(Scope& scope, const Program& program, const OwnOperators& own, bool borrows) {
  constexpr std::size_t kLeastBorrowedBytes = 1 << 20;
  ir::Builder& builder = scope.builder();
  for (const auto& [tensor, data] : program.weights) {
    const bool is_borrowed = borrows && data.bytes() >= kLeastBorrowedBytes;
    scope.define(tensor, {builder, builder.constant(is_borrowed ? Tensor{data.data, data.dtype, data.shape}
                                                                : owned_copy(data))});
  }
  for (const Step& step : program.steps) {
    builder.begin_origin({step.name, step.op}, step.keep_fp32);
    try {
      const std::optional<Value> result = own ? own(Call(scope, step)) : std::nullopt;
      result ? scope.define(step.results.at(0), *result) : translate(scope, step);
    } catch (const Error& error) {
      fail("node '{}' ({}): {}.{}", step.name, step.op, error.what(),
           own ? "" : " Name the operator in torch_executed_ops.");
    }
  }
}

Model read(const Program& program, bool check_indices) {
  const IeeeMode ieee;
  Scope scope(program);
  ir::Builder& builder = scope.builder();
  builder.check_indices(check_indices);
  Profile profile = define_inputs(scope, program);
  read_steps(scope, program);
  for (std::size_t i = 0; i < program.outputs.size(); ++i)
    builder.output(format("output{}", i), scope.value(program.outputs[i]).id());
  return {std::move(builder).finish(), std::move(profile)};
}

std::vector<std::string> refusals(const Program& program) {
  const IeeeMode ieee;
  std::vector<std::string> reasons;
  for (const Step& step : program.steps) {
    std::string& reason = reasons.emplace_back();
    try {
      Scope scope(program);
      for (const Argument& argument : step.arguments) assume(scope, argument.value);
      translate(scope, step);
    } catch (const Error& error) {
      reason = error.what();
    }
  }
  return reasons;
}

std::vector<std::string> operator_names() { return operators().names(); }

}  // namespace isobit::aten
