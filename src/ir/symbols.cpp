#include "ir/symbols.hpp"

#include <optional>
#include <vector>

#include "base/errors.hpp"
#include "base/text.hpp"

namespace isobit::ir {

void check_symbols(const Graph& graph) {
  std::vector<bool> is_known(graph.symbols.size());
  std::vector<std::optional<Bounds>> bounds(graph.symbols.size());
  const auto expect = [&](bool holds, std::int64_t symbol, std::string_view problem) {
    if (!holds) reject("the size '{}' {}", valid_utf8(graph.symbols[symbol]), problem);
  };
  const auto use = [&](const Expr& size) {
    size.for_each_variable([&](const Atom& symbol) {
      expect(is_known[symbol.id], symbol.id, "is used before anything gives it");
      std::optional<Bounds>& first = bounds[symbol.id];
      if (!first) first = symbol.bounds;
      expect(first->low == symbol.bounds.low && first->high == symbol.bounds.high, symbol.id, "has two ranges");
    });
  };
  for (const Port& input : graph.inputs) {
    for (const Expr& size : graph[input.id].shape) {
      if (const Atom* symbol = size.variable()) is_known[symbol->id] = true;
      if (size.variable() == nullptr && !size.constant()) reject("a size of an input is a formula");
    }
  }
  for (const Node& node : graph.nodes) {
    for (const std::int64_t symbol : symbols_defined_by(node)) {
      expect(!is_known[symbol], symbol, "is given twice");
      is_known[symbol] = true;
    }
    for (const Expr& size : node.shape) use(size);
    for (const Expr& size : node.exprs) use(size);
  }
  for (const Requirement& requirement : graph.requirements) use(requirement.nonnegative);
}

}  // namespace isobit::ir
