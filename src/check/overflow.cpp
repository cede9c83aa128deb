#include "check/overflow.hpp"

namespace isobit::check {
namespace {

using reference::Array;
using reference::Arrays;
using reference::Cell;

/// Rounding errors before it may carry a value this close to the largest one over the edge.
constexpr double kEdge = 0.995;

}  // namespace

void for_each_overflow(const ir::Node& node, const Format& format, const Array& value, const Arrays& operands,
                       const std::function<void(Cell&)>& visit) {
  const auto is_near = [edge = kEdge * format.largest](Cell cell) {
    const double magnitude = std::abs(reference::real_of(cell));
    return magnitude > edge && std::isfinite(magnitude);
  };
  const std::span cells(value.cells, value.elements());
  if (std::ranges::none_of(cells, is_near)) return;
  Arrays sources;
  for (const Array& operand : operands) {
    if (node.op == ir::Op::map && is_float(operand.dtype))
      sources.push_back(reference::dense(reference::broadcast(operand, value.shape)));
  }
  const double rounds_to_infinity =
      format.dtype == DType::f64 ? HUGE_VAL : format.largest + format.ulp(format.largest) / 2;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    if (!is_near(cells[i])) continue;
    // No error has brought a value there that starts there, as the lowest number in a mask does.
    const bool starts_near =
        operands.empty() || std::ranges::any_of(sources, [&](const Array& source) { return is_near(source.cells[i]); });
    if (!starts_near || std::abs(reference::real_of(cells[i])) >= rounds_to_infinity) visit(cells[i]);
  }
}

double overflow_peak(const ir::Node& node, const Format& format, const Array& value, const Arrays& operands) {
  double peak = 0;
  for_each_overflow(node, format, value, operands,
                    [&](const Cell& cell) { peak = std::max(peak, std::abs(reference::real_of(cell))); });
  return peak;
}

}  // namespace isobit::check
