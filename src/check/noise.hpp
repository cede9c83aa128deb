// One imagined honest implementation: the float64 reference, with random errors wherever a real one rounds.
#pragma once

#include "check/spread.hpp"

namespace isobit::check {

/// Values that fit their format stay exact, which keeps masks and counts intact.
class Noise {
 public:
  enum class Kind : std::uint8_t {
    /// An error is a function of the value that it falls on, as a real rounding's is, so equal values stay equal.
    random,
    /// Results really are rounded. That shows errors that do not average out, as when one bias is added to many values.
    nearest,
    /// Errors are too large by a gain, and part equal values, so that near ties fall either way.
    probe,
  };

  Noise(const Storage& storage, std::uint64_t seed, Kind kind, double gain)
      : storage_(storage), seed_(seed), kind_(kind), gain_(gain) {}

  [[nodiscard]] bool is_probe() const { return kind_ == Kind::probe; }
  [[nodiscard]] double gain() const { return gain_; }
  /// Changes the result in place. `spread` is that of `spread_of`.
  void perturb(const reference::Interpreter& interpreter, ir::Id id, const Array& result, const Array* spread) const;
  /// A copy of a given tensor, as its consumers may have read it. One that is not `exact` was rounded for showing.
  [[nodiscard]] Array read(const ir::Graph& graph, ir::Id id, const Array& given, bool exact) const;

 private:
  void round(const Array& x, const Format& format, std::uint64_t key) const;

  const Storage& storage_;
  std::uint64_t seed_;
  Kind kind_;
  double gain_;
};

Array copy_of(const Array& x);

}  // namespace isobit::check
