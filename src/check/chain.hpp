// The error of a sum or product whose terms are known one by one, as those of a scan or a scatter are.
#pragma once

#include <unordered_map>

#include "check/numerics.hpp"

namespace isobit::check {

/// Takes terms in order, as if each partial result were rounded to a format.
class Chain {
 public:
  /// `fn` is add or mul.
  Chain(ir::Fn fn, const Format& format, double first)
      : multiplies_(fn == ir::Fn::mul), format_(format), value_(first) {}

  void take(double term);
  /// The standard deviation of the result so far.
  [[nodiscard]] double spread() const;

 private:
  bool multiplies_;
  Format format_;
  double value_;
  /// In units of one rounding's relative variance, and for a product relative to its value.
  double variance_ = 0;
  /// For each term, the error that it and its equals have made together.
  std::unordered_map<double, double> drifts_;
};

}  // namespace isobit::check
