#include "onnx/operators.hpp"

#include "base/text.hpp"

namespace isobit::onnx {

Items Operator::translate(const Call& call) const {
  if (const auto* one = std::get_if<0>(&function)) return {(*one)(call)};
  if (const auto* any = std::get_if<2>(&function)) return (*any)(call);
  const Values values = std::get<1>(function)(call);
  return {values.begin(), values.end()};
}

void OperatorTable::add(std::string_view name, Function function, std::string_view remark) {
  invariant(operators_.emplace(name, Operator{function, remark}).second, "an operator is listed twice");
}

const Operator* OperatorTable::find(std::string_view domain, std::string_view type) const {
  const auto found = operators_.find(qualified_name(domain, type));
  return found == operators_.end() ? nullptr : &found->second;
}

std::string OperatorTable::to_markdown() const {
  std::string text = "| operator | remarks |\n|---|---|\n";
  for (const auto& [name, entry] : operators_)
    text += format("| {} | {}{}|\n", name, entry.remark, entry.remark.empty() ? "" : " ");
  return text;
}

const OperatorTable& operators() {
  static const OperatorTable kTable = [] {
    OperatorTable table;
    for (const auto add : {add_attention,
                           add_control,
                           add_detection,
                           add_elementwise,
                           add_group_query_attention,
                           add_indexing,
                           add_layers,
                           add_layout,
                           add_loop,
                           add_microsoft,
                           add_microsoft_decoders,
                           add_microsoft_layers,
                           add_microsoft_quantised,
                           add_paged_attention,
                           add_quantisation,
                           add_random,
                           add_recurrent,
                           add_reductions,
                           add_sampling,
                           add_sequences,
                           add_signal}) {
      add(table);
    }
    return table;
  }();
  return kTable;
}

std::string qualified_name(std::string_view domain, std::string_view type) {
  return domain.empty() ? std::string(type) : format("{}.{}", domain, type);
}

std::string_view reason_for_refusal(std::string_view domain, std::string_view type) {
  if (domain == "ai.onnx.ml") return "classical machine learning is out of scope";
  if (domain.ends_with(".training")) return "training is out of scope";
  if (domain == "com.microsoft.nchwc")
    return "ONNX Runtime saved it for one processor; use the file that it was made from";
  if (!domain.empty()) return "";
  if (type.starts_with("String") || type == "RegexFullMatch" || type == "TfIdfVectorizer")
    return "text processing is out of scope";
  if (type == "ImageDecoder") return "image decoding is out of scope; pass the pixels as an input";
  return "";
}

}  // namespace isobit::onnx
