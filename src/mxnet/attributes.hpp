// A node's attributes, which MXNet stores as Python prints them: "True", "(3, 3)", "None".
#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <utility>

#include "base/tensor.hpp"
#include "mxnet/symbol.hpp"

namespace isobit::mxnet {

/// "None" counts as absent. Each getter throws on a malformed value, and on an absent one that has no default.
class Attributes {
 public:
  explicit Attributes(const Node& node) : node_(node) {}

  [[nodiscard]] bool has(std::string_view name) const { return find(name).has_value(); }
  [[nodiscard]] bool flag(std::string_view name, bool otherwise = false) const;
  [[nodiscard]] std::int64_t integer(std::string_view name, std::optional<std::int64_t> otherwise = {}) const;
  [[nodiscard]] double real(std::string_view name, std::optional<double> otherwise = {}) const;
  /// These two are empty if absent.
  [[nodiscard]] Ints integers(std::string_view name) const;
  [[nodiscard]] std::vector<std::optional<std::int64_t>> optional_integers(std::string_view name) const;
  [[nodiscard]] DType dtype(std::string_view name, DType otherwise) const;

  /// The first choice is the default.
  template <class T>
  [[nodiscard]] T choice(std::string_view name, std::initializer_list<std::pair<std::string_view, T>> choices) const {
    const std::string_view text = find(name).value_or(choices.begin()->first);
    for (const auto& [spelling, value] : choices) {
      if (spelling == text) return value;
    }
    refuse(name);
  }

  /// For those that change nothing in inference.
  void ignore(std::initializer_list<std::string_view> names) const;
  [[noreturn]] void refuse(std::string_view name) const;
  /// Throws if an attribute that could change the result was never asked for.
  void expect_all_read() const;

 private:
  [[nodiscard]] std::optional<std::string_view> find(std::string_view name) const;
  template <class Number>
  [[nodiscard]] Number parse(std::string_view name, std::string_view text) const;
  template <class Number>
  [[nodiscard]] Number number(std::string_view name, std::optional<Number> otherwise) const;

  const Node& node_;
  mutable std::set<std::string_view> read_;
};

}  // namespace isobit::mxnet
