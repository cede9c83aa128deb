// One node, as the translation of its operator sees it. Whatever is missing or of the wrong kind throws Error.
#pragma once

#include <initializer_list>
#include <set>

#include "onnx/scope.hpp"

namespace isobit::onnx {

using ir::Fn;
using ops::OptionalValue;
using ops::Value;
using ops::Values;

class Call {
 public:
  Call(Scope& scope, const proto::Node& node, std::int64_t opset, Items inputs, Attributes attributes)
      : scope_(scope), node_(node), opset_(opset), inputs_(std::move(inputs)), attributes_(std::move(attributes)) {}

  [[nodiscard]] Scope& scope() const { return scope_; }
  [[nodiscard]] ir::Builder& builder() const { return scope_.builder(); }
  [[nodiscard]] std::int64_t opset() const { return opset_; }
  [[nodiscard]] std::size_t output_count() const { return node_.outputs.size(); }
  void note(const std::string& text) const { scope_.translation().notes.insert(text); }

  [[nodiscard]] const Items& items() const;
  [[nodiscard]] const Item& item(std::size_t position) const;
  [[nodiscard]] bool has_input(std::size_t position) const;
  [[nodiscard]] bool is_initializer(std::size_t position) const {
    return scope_.is_initializer(node_.inputs[position]);
  }
  [[nodiscard]] Value input(std::size_t position = 0) const;
  [[nodiscard]] OptionalValue optional_input(std::size_t position) const;
  /// The inputs from `first` on.
  [[nodiscard]] Values inputs(std::size_t first = 0) const;
  [[nodiscard]] const Sequence& sequence(std::size_t position = 0) const;

  /// An input that decides the graph's structure, so that it must not depend on the model's inputs.
  [[nodiscard]] Ints constant_integers(std::size_t position) const;
  [[nodiscard]] std::int64_t constant_integer(std::size_t position) const;
  [[nodiscard]] std::vector<double> constant_reals(std::size_t position) const;
  /// What a run does with a measured size outside its bounds.
  enum class Outside : std::uint8_t { fail, clamp };
  /// An input's elements as sizes. Those that depend on data are measured.
  [[nodiscard]] Shape sizes(std::size_t position, Bounds bounds = {0, kLargestSize}) const;
  [[nodiscard]] Shape sizes(Value x, Bounds bounds = {0, kLargestSize}, Outside outside = Outside::fail) const;
  [[nodiscard]] Expr size(std::size_t position) const;
  /// A list that was an attribute in earlier opsets, and is an input in later ones.
  [[nodiscard]] std::optional<Ints> integers_from(std::string_view attribute, std::size_t position) const;

  [[nodiscard]] bool has(std::string_view attribute) const { return attributes_.contains(attribute); }
  [[nodiscard]] std::int64_t integer(std::string_view attribute, std::optional<std::int64_t> otherwise = {}) const;
  [[nodiscard]] bool flag(std::string_view attribute, bool otherwise = false) const;
  [[nodiscard]] double real(std::string_view attribute, std::optional<double> otherwise = {}) const;
  [[nodiscard]] std::string_view text(std::string_view attribute, std::optional<std::string_view> otherwise = {}) const;
  [[nodiscard]] DType dtype(std::string_view attribute, std::optional<DType> otherwise = {}) const;
  [[nodiscard]] Ints integers(std::string_view attribute, const Ints& otherwise = {}) const;
  [[nodiscard]] std::vector<double> reals(std::string_view attribute) const;
  [[nodiscard]] proto::Names texts(std::string_view attribute) const;
  [[nodiscard]] Value tensor(std::string_view attribute) const;
  [[nodiscard]] const proto::Graph& graph(std::string_view attribute) const;

  /// What the attribute's text stands for. The first option is the default.
  template <class T>
  [[nodiscard]] T choice(std::string_view attribute,
                         std::initializer_list<std::pair<std::string_view, T>> options) const {
    const std::string_view chosen = text(attribute, options.begin()->first);
    for (const auto& [name, value] : options) {
      if (name == chosen) return value;
    }
    refuse(attribute, chosen);
  }

  /// Attributes that do not change the result here.
  void ignore(std::initializer_list<std::string_view> attributes) const { read_.insert(attributes); }
  /// An attribute that nothing has read might change the result, so it is an error.
  void expect_attributes_read() const;
  /// So is an input after the last that was asked for.
  void expect_inputs_read() const;

 private:
  [[nodiscard]] const proto::Attribute* find(std::string_view attribute) const;
  [[nodiscard]] Tensor constant(std::size_t position) const;
  [[noreturn]] static void refuse(std::string_view attribute, std::string_view value);

  Scope& scope_;
  const proto::Node& node_;
  std::int64_t opset_;
  Items inputs_;
  Attributes attributes_;
  mutable std::set<std::string_view> read_;
  mutable std::size_t inputs_asked_for_ = 0;
};

/// The elements of an integer tensor, if they follow from constants and sizes alone.
std::optional<Shape> known_elements(Value x);
/// The value of a tensor that depends on no input and is not huge.
std::optional<Tensor> evaluate_constant(Value x);

}  // namespace isobit::onnx
