#include "reference/interpreter.hpp"

#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "base/thread_pool.hpp"
#include "reference/primitives.hpp"
#include "reference/scalar.hpp"

namespace isobit::reference {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;

Array round(const Array& array) {
  std::for_each_n(array.cells, array.elements(),
                  [&](Cell& cell) { cell = cell_of(rounded(real_of(cell), array.dtype)); });
  return array;
}

Array window(Array x, const ir::attr::Window& window, const Ints& shape) {
  const std::int64_t axis = window.axis;
  x.strides.insert(x.strides.begin() + axis, x.strides[axis] * window.stride);
  x.strides[axis + 1] *= window.dilation;
  x.shape = shape;
  return x;
}

/// An int64 rounded to float64 and then to a narrower float could be rounded twice.
Array cast_from_integer(const Array& x, DType dtype) {
  Array result = Array::allocate(dtype, x.shape);
  assign(result, x);
  std::for_each_n(result.cells, result.elements(), [&](Cell& cell) {
    constexpr Cell kExact = Cell{1} << 53;
    constexpr Cell kLowBits = 0x7ff;
    const bool large = cell >= kExact || cell <= (x.dtype == DType::u64 ? -1 : -kExact);
    if (large && (cell & kLowBits) != 0) cell = (cell & ~kLowBits) | (kLowBits + 1);
    cell = evaluate(ir::Fn::cast, x.dtype, dtype, cell);
  });
  return result;
}

/// Products are summed in float64, which is exact for integers.
Array sums_as(DType dtype, Array sums) {
  sums.dtype = is_float(dtype) ? dtype : DType::f64;
  return is_float(dtype) ? sums : map(ir::Fn::cast, {map(ir::Fn::cast, {sums}, DType::i64)}, dtype);
}

/// The weights of a matmul that has them in blocks.
Array expanded_weights(const Arrays& in, bool rounds) {
  const std::int64_t terms = in[0].shape.back(), columns = in[1].shape.back();
  const Array codes = dense(in[1]), scales = dense(in[2]), zeros = dense(in[3]);
  Array weights = Array::allocate(scales.dtype, {terms, columns});
  const std::int64_t per_byte = terms / in[1].shape[0], length = terms / in[2].shape[0];
  for (std::int64_t i = 0; i < terms * columns; ++i) {
    const std::int64_t term = i / columns, column = i % columns, block = term / length * columns + column;
    const Cell byte = codes.cells[term / per_byte * columns + column];
    const auto code = static_cast<double>(per_byte == 1 ? byte : byte >> (term % 2 * 4) & 15);
    weights.cells[i] = cell_of((code - real_of(zeros.cells[block])) * real_of(scales.cells[block]));
  }
  if (rounds) round(weights);
  return weights;
}

Array stack(Arrays slices) {
  Ints shape = slices[0].shape;
  if (std::ranges::count(slices, shape, &Array::shape) != std::ssize(slices))
    fail("the tensors that a loop collects differ in shape. Pad them, or join them with Concat in a carried tensor.");
  shape.insert(shape.begin(), 1);
  for (Array& slice : slices) slice = reshaped(slice, shape);
  shape[0] = std::ssize(slices);
  return concat(slices, 0, shape);
}

}  // namespace

Interpreter::Interpreter(const ir::Graph& graph, Rounding rounding, Step step)
    : graph_(&graph),
      rounding_(rounding),
      step_(std::move(step)),
      symbols_(graph.symbols.size()),
      known_(graph.symbols.size()) {
  for (const ir::Requirement& requirement : graph.requirements) unchecked_.push_back(&requirement);
}

void Interpreter::bind(const Arrays& inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) bind(graph_->inputs[i], inputs[i]);
  check_requirements();
}

void Interpreter::forget_sizes(Id id) {
  for (const std::int64_t symbol : ir::symbols_defined_by(graph()[id])) known_[symbol] = false;
}

Arrays Interpreter::run(const Arrays& inputs) && {
  bind(inputs);

  std::vector<Id> last_use(graph_->nodes.size());
  for (Id id = 0; id < graph_->size(); ++id) {
    for (const Id input : graph()[id].inputs) last_use[input] = id;
  }
  for (const ir::Port& port : graph_->outputs) last_use[port.id] = graph_->size();

  Arrays values(graph_->nodes.size());
  for (Id id = 0; id < graph_->size(); ++id) {
    const Node& node = graph()[id];
    Arrays operands;
    for (const Id input : node.inputs) operands.push_back(values[input]);
    values[id] = node.op == Op::input ? inputs[node.as<ir::attr::Position>().index]
                 : step_              ? step_(*this, id, operands)
                                      : compute(id, operands);
    values[id].dtype = node.dtype;
    if (rounding_ == Rounding::to_type && is_float(node.dtype) && ir::computes(node.op)) round(values[id]);
    for (const Id input : node.inputs) {
      if (last_use[input] != id) continue;
      values[input] = {};
      results_.erase(input);
    }
  }
  Arrays outputs;
  for (const ir::Port& port : graph_->outputs) outputs.push_back(values[port.id]);
  return outputs;
}

bool Interpreter::define(const Shape& shape, const Ints& sizes) {
  if (shape.size() != sizes.size()) return false;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const Atom* symbol = shape[axis].variable();
    if (symbol != nullptr && !known_[symbol->id]) {
      symbols_[symbol->id] = sizes[axis];
      known_[symbol->id] = true;
    }
    const Bounds bounds = shape[axis].bounds();
    if (shape[axis].evaluate(symbols_) != sizes[axis] || sizes[axis] < bounds.low || sizes[axis] > bounds.high)
      return false;
  }
  return true;
}

void Interpreter::bind(const ir::Port& port, const Array& value) {
  const Node& node = graph()[port.id];
  const bool same_kind = value.dtype == node.dtype || (is_float(value.dtype) && is_float(node.dtype));
  if (same_kind && define(node.shape, value.shape)) return;
  fail("input '{}' is {} {}, which does not fit {} {}. Pass inputs of the model's types and shapes.", port.name,
       name_of(value.dtype), to_string(value.shape), name_of(node.dtype), to_string(node.shape, graph_->symbols));
}

void Interpreter::check_requirements() {
  std::erase_if(unchecked_, [&](const ir::Requirement* requirement) {
    bool ready = true;
    requirement->nonnegative.for_each_variable([&](const Atom& symbol) { ready = ready && known_[symbol.id]; });
    if (ready && requirement->nonnegative.evaluate(symbols_) < 0) {
      fail("{}. Pass inputs whose sizes fit the model.", requirement->message);
    }
    return ready;
  });
}

void Interpreter::measure(const Node& node, std::int64_t value) {
  const std::int64_t symbol = node.as<ir::attr::Measure>().symbol;
  const Ints bounds = isobit::evaluate(node.exprs, symbols_);
  if (value < bounds[0] || value > bounds[1]) {
    fail("the size '{}' is {}, outside [{}, {}]. Check the inputs from which the model computes it.",
         graph_->symbols[symbol], value, bounds[0], bounds[1]);
  }
  symbols_[symbol] = value;
  known_[symbol] = true;
  check_requirements();
}

Arrays Interpreter::loop(const Node& node, Arrays arguments) const {
  const auto& control = node.as<ir::attr::Control>();
  const ir::Graph& body = *node.bodies[0];
  const std::int64_t count = control.is_counted ? node.exprs[0].evaluate(symbols_) : 0;
  if (control.is_counted) arguments.emplace_back();
  std::vector<Arrays> slices(control.stacked);
  for (std::int64_t turn = 0; control.is_counted ? turn < count : *arguments[0].cells != 0; ++turn) {
    if (control.is_counted) arguments.back() = Array::filled(DType::i64, {}, turn);
    const Arrays outputs = Interpreter(body, rounding_, step_).run(arguments);
    for (std::int64_t i = 0; i < control.stacked; ++i) slices[i].push_back(outputs[i]);
    std::copy(outputs.begin() + control.stacked, outputs.end(), arguments.begin());
  }
  Arrays results;
  for (std::int64_t i = 0; i < control.stacked; ++i) {
    Ints sizes;
    for (const Expr& size : result_shape(node, i))
      sizes.push_back(control.is_counted ? size.evaluate(symbols_) : size.constant().value_or(0));
    results.push_back(slices[i].empty() ? Array::allocate(body[body.outputs[i].id].dtype, sizes) : stack(slices[i]));
  }
  results.insert(results.end(), arguments.begin(), arguments.begin() + (std::ssize(body.outputs) - control.stacked));
  return results;
}

Arrays Interpreter::control(const Node& node, Arrays arguments) {
  Arrays results;
  if (!node.as<ir::attr::Control>().is_loop) {
    const ir::Graph& body = *node.bodies[*arguments[0].cells != 0 ? 0 : 1];
    results = Interpreter(body, rounding_, step_).run({arguments.begin() + 1, arguments.end()});
  } else {
    results = loop(node, std::move(arguments));
  }
  for (std::int64_t i = 0; i < std::ssize(results); ++i) {
    invariant(define(result_shape(node, i), results[i].shape), "a body's result has another shape than its node's");
  }
  check_requirements();
  return results;
}

Array Interpreter::compute(Id id, const Arrays& in) {
  const Node& node = graph()[id];
  if (node.op == Op::control) {
    results_[id] = control(node, in);
    return {};
  }
  const Ints shape = isobit::evaluate(node.shape, symbols_);
  const Ints values = isobit::evaluate(node.exprs, symbols_);
  const bool rounds = rounding_ == Rounding::to_type;
  switch (node.op) {
    case Op::constant: return to_array(node.data);
    case Op::sizes:
    case Op::iota: {
      Array result = Array::allocate(DType::i64, shape);
      std::iota(result.cells, result.cells + result.elements(), 0);
      std::ranges::copy(values, result.cells);
      return result;
    }
    case Op::map:
      if (rounds && node.is(ir::Fn::cast) && is_integer(in[0].dtype) && compute_type(node.dtype) == DType::f32) {
        return cast_from_integer(in[0], node.dtype);
      }
      // To quantise is what the model means, and no error of rounding.
      return is_quantised(node.dtype) ? round(map(node.fn, in, node.dtype)) : map(node.fn, in, node.dtype);
    case Op::reshape: return reshaped(in[0], shape);
    case Op::permute: return permuted(in[0], node.as<ir::attr::Permute>().order);
    case Op::broadcast: return broadcast(in[0], shape);
    case Op::slice: {
      Array result = in[0];
      for (std::size_t axis = 0; axis < shape.size(); ++axis)
        result = sliced(result, axis, values[axis], shape[axis], node.as<ir::attr::Slice>().steps[axis]);
      return result;
    }
    case Op::window: return window(in[0], node.as<ir::attr::Window>(), shape);
    case Op::pad: return pad(in[0], values, shape, *in[1].cells);
    case Op::concat: return concat(in, node.as<ir::attr::Concat>().axis, shape);
    case Op::gather: return gather(in[0], std::span(in).subspan(1), shape);
    case Op::copy: return in[0];
    case Op::scatter: return scatter(in[0], in[1], std::span(in).subspan(2), node.fn, rounds);
    case Op::reduce: return reduce(node.fn, in[0], node.as<ir::attr::Reduce>().axes, node.dtype);
    case Op::scan: return scan(node.fn, in[0]);
    case Op::sort:
      return dense(sliced(sort(in[0], node.as<ir::attr::Sort>().descending), shape.size() - 1, 0, shape.back()));
    case Op::suppress: return suppress(in, shape, rounds);
    case Op::pool_bins: return pool_bins(node.fn, in, shape);
    case Op::fft: return fft(in[0], node.as<ir::attr::Fft>().inverse);
    case Op::matmul: return sums_as(node.dtype, matmul(in[0], in.size() > 2 ? expanded_weights(in, rounds) : in[1]));
    case Op::conv: return sums_as(node.dtype, conv(in[0], in[1], geometry_of(node), values, shape));
    case Op::attention: return attention(in, node.as<ir::attr::Attention>());
    case Op::paged_attention: return paged_attention(in, node.as<ir::attr::Attention>(), values[0]);
    case Op::measure: measure(node, *in[0].cells); return in[0];
    case Op::result: return results_.at(node.inputs[0])[node.as<ir::attr::Position>().index];
    case Op::softmax: return softmax(in[0]);
    case Op::layer_norm:
      return layer_norm(in, node.as<ir::attr::LayerNorm>().axes, node.as<ir::attr::LayerNorm>().epsilon);
    case Op::batch_norm: return batch_norm(in, node.as<ir::attr::BatchNorm>().epsilon);
    default: fail("internal error: the reference cannot compute {}.", name_of(node.op));
  }
}

std::vector<Tensor> run(const ir::Graph& graph, std::span<const Tensor> inputs, Rounding rounding) {
  if (inputs.size() != graph.inputs.size()) {
    fail("got {} inputs for a model with {}. Pass each input once.", inputs.size(), graph.inputs.size());
  }
  const IeeeMode ieee;
  Arrays arrays;
  for (const Tensor& input : inputs) arrays.push_back(to_array(input));
  std::vector<Tensor> outputs;
  for (const Array& output : Interpreter(graph, rounding).run(arrays)) {
    outputs.push_back(
        to_tensor(output, rounding == Rounding::none && is_float(output.dtype) ? DType::f64 : output.dtype));
  }
  return outputs;
}

}  // namespace isobit::reference
