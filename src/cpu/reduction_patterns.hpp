// The terms of reductions that the CPU need not write out.
#pragma once

#include <optional>

#include "cpu/isa.hpp"
#include "schedule/plan.hpp"

namespace isobit::cpu {

/// The terms of a sum, as a function of `x - centre`. Both are instructions.
struct CentredTerms {
  CentredSums::Term term;
  int x, centre;
};

/// If the instruction `sum` of a reduction has such terms, and their centre is the same along a row.
std::optional<CentredTerms> centred_terms(const schedule::Kernel& kernel, int sum);

/// Whether the reduction `count` is the number of terms that `sum` leaves out, as in a log-softmax.
bool counts_zeros_of(const schedule::Kernel& kernel, int count, int sum);

/// The terms of an argmax: a position where `x` is `best` or NaN, and one value elsewhere. Both are instructions.
struct WinningTerms {
  int x, best;
};

/// If the instruction `extreme` of a reduction has such terms, and `best` is an earlier reduction.
std::optional<WinningTerms> winning_terms(const schedule::Kernel& kernel, int extreme);

}  // namespace isobit::cpu
