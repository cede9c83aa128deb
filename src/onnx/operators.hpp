// The table of operators. Each entry maps a node's inputs, attributes and opset to functions of src/ops.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "onnx/call.hpp"

namespace isobit::onnx {

constexpr std::int64_t kNewestOpset = 29;

struct Operator {
  std::variant<Value (*)(const Call&), Values (*)(const Call&), Items (*)(const Call&)> function;
  /// Its limits, for docs/operators.md.
  std::string_view remark;

  [[nodiscard]] Items translate(const Call& call) const;
};

class OperatorTable {
 public:
  using Function = decltype(Operator::function);

  /// Outside the default domain, `name` is "domain.Type".
  void add(std::string_view name, Function function, std::string_view remark = "");
  /// Null if the operator is unknown.
  [[nodiscard]] const Operator* find(std::string_view domain, std::string_view type) const;
  [[nodiscard]] std::string to_markdown() const;

 private:
  std::map<std::string, Operator> operators_;
};

const OperatorTable& operators();

std::string qualified_name(std::string_view domain, std::string_view type);
/// Why an unknown operator is left out on purpose, or nothing.
std::string_view reason_for_refusal(std::string_view domain, std::string_view type);

/// Whether a node of this type may draw random numbers.
bool is_random(const proto::Node& node);

// One for each file in operators/.
void add_attention(OperatorTable& table);
void add_control(OperatorTable& table);
void add_detection(OperatorTable& table);
void add_elementwise(OperatorTable& table);
void add_group_query_attention(OperatorTable& table);
void add_indexing(OperatorTable& table);
void add_layers(OperatorTable& table);
void add_layout(OperatorTable& table);
void add_loop(OperatorTable& table);
void add_microsoft(OperatorTable& table);
void add_microsoft_decoders(OperatorTable& table);
void add_microsoft_layers(OperatorTable& table);
void add_microsoft_quantised(OperatorTable& table);
void add_paged_attention(OperatorTable& table);
void add_quantisation(OperatorTable& table);
void add_random(OperatorTable& table);
void add_recurrent(OperatorTable& table);
void add_reductions(OperatorTable& table);
void add_sampling(OperatorTable& table);
void add_sequences(OperatorTable& table);
void add_signal(OperatorTable& table);

}  // namespace isobit::onnx
