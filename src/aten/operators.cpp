#include "aten/operators.hpp"

#include "base/text.hpp"

namespace isobit::aten {

void OperatorTable::add(std::string_view overloads, Function function) {
  for (std::size_t start = 0, end = 0; start < overloads.size(); start = end + 1) {
    end = std::min(overloads.find(' ', start), overloads.size());
    std::string name(overloads.substr(start, end - start));
    if (name.find('.') == std::string::npos) name += ".default";
    invariant(functions_.emplace(name, function).second, "an operator is defined twice");
  }
}

Values OperatorTable::translate(const Call& call) const {
  const auto found = functions_.find(call.op());
  if (found == functions_.end()) fail("isobit does not have this operator");
  Values results = std::visit([&](auto function) { return Values{function(call)}; }, found->second);
  call.expect_options_read();
  return results;
}

std::vector<std::string> OperatorTable::names() const {
  std::vector<std::string> names;
  names.reserve(functions_.size());
  for (const auto& [name, function] : functions_) names.push_back(name);
  return names;
}

const OperatorTable& operators() {
  static const OperatorTable kTable = [] {
    OperatorTable table;
    for (const auto add : {add_arithmetic, add_functions, add_indexing, add_layers, add_layout, add_random,
                           add_recurrent, add_reductions, add_sampling})
      add(table);
    return table;
  }();
  return kTable;
}

}  // namespace isobit::aten
