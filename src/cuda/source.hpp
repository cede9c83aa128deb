// The text that specialises a kernel template: a struct named Problem. No name from the model reaches it.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/variant.hpp"

namespace isobit::cuda {

/// "F16"
std::string_view element_name(DType dtype);
/// "float"
std::string_view value_name(DType dtype);
/// A scalar tensor as a C++ expression of its compute type.
std::string literal_text(const Tensor& value);

class Source {
 public:
  explicit Source(const Task& task);

  [[nodiscard]] const Task& task() const { return task_; }

  /// A C++ expression of type Index. Index variable n is named `in`, as in i0.
  std::string text(const Expr& expr);
  /// A C++ condition that all guards hold.
  std::string condition(const std::vector<Expr>& guards);
  /// Declares index variables 0, 1, … by taking `number` apart.
  std::string unflatten(const std::string& number, const Shape& extents);

  void add_constant(std::string_view name, std::int64_t value);
  /// `name()` returns the size.
  void add_size(std::string_view name, const Expr& size);
  void add_method(std::string_view signature, std::string_view body);
  void add_member(std::string_view text);
  /// NVRTC parses one kernel at a time, so each declares only what it needs: the transcendental functions, and the
  /// wgmma instructions with this many columns.
  void use_function(ir::Fn fn);
  void use_wgmma(std::int64_t columns);

  /// Completes `variant`, whose launch is filled in, with a kernel that runs the template in `header`.
  /// It adds kThreads and kSharedBytes, which the template checks against its own needs.
  /// The compiler leaves registers for `resident` blocks per multiprocessor.
  Variant finish(std::string_view header, Variant variant, int resident = 1);

 private:
  std::string atom_text(const Atom& atom);

  const Task& task_;
  std::string members_;
  std::set<std::string> directives_;
  std::vector<int> symbols_;
  bool wide_ = false;
};

}  // namespace isobit::cuda
