// The table of operators. Each entry maps a step's arguments to functions of src/ops.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "aten/call.hpp"

namespace isobit::aten {

class OperatorTable {
 public:
  /// It may leave out results at the end, and then the step is refused if they are used.
  using Function = std::variant<Value (*)(const Call&), Values (*)(const Call&)>;

  /// `overloads` are separated by spaces. A name without a dot is the default overload.
  void add(std::string_view overloads, Function function);
  [[nodiscard]] Values translate(const Call& call) const;
  [[nodiscard]] std::vector<std::string> names() const;

 private:
  std::map<std::string, Function, std::less<>> functions_;
};

const OperatorTable& operators();

// One for each file in operators/.
void add_arithmetic(OperatorTable& table);
void add_functions(OperatorTable& table);
void add_indexing(OperatorTable& table);
void add_layers(OperatorTable& table);
void add_layout(OperatorTable& table);
void add_random(OperatorTable& table);
void add_recurrent(OperatorTable& table);
void add_reductions(OperatorTable& table);
void add_sampling(OperatorTable& table);

}  // namespace isobit::aten
