#include "cpu/reduction_patterns.hpp"

namespace isobit::cpu {
namespace {

using ir::Fn;
using schedule::Instruction;
using Term = CentredSums::Term;

class Matcher {
 public:
  explicit Matcher(const schedule::Program& program) : program_(program) {}

  [[nodiscard]] bool is_map(int i, Fn fn, DType dtype = DType::f32) const {
    return program_[i].kind == Instruction::Kind::map && program_[i].fn == fn && program_[i].dtype == dtype;
  }
  [[nodiscard]] int operand(int i, int position) const { return program_[i].operands[position]; }

  /// The function, and the instruction that it is a function of.
  [[nodiscard]] std::optional<std::pair<Term, int>> function_at(int i) const {
    if (is_map(i, Fn::mul) && operand(i, 0) == operand(i, 1)) return std::pair(Term::square, operand(i, 0));
    if (is_map(i, Fn::exp)) return std::pair(Term::exp, operand(i, 0));
    if (!is_map(i, Fn::select)) return std::nullopt;
    const int argument = compared_with_zero(operand(i, 0));
    if (!is_plus_zero(operand(i, 1)) || function_at(operand(i, 2)) != std::pair(Term::exp, argument))
      return std::nullopt;
    return std::pair(Term::exp_unless_zero, argument);
  }

  /// What the instruction compares with zero, or -1.
  [[nodiscard]] int compared_with_zero(int i) const {
    return is_map(i, Fn::equal, DType::boolean) && is_plus_zero(operand(i, 1)) ? operand(i, 0) : -1;
  }

 private:
  [[nodiscard]] bool is_plus_zero(int i) const {
    const Instruction& literal = program_[i];
    return literal.kind == Instruction::Kind::literal && literal.dtype == DType::f32 &&
           *literal.value.as<std::uint32_t>() == 0;
  }

  const schedule::Program& program_;
};

}  // namespace

std::optional<CentredTerms> centred_terms(const schedule::Kernel& kernel, int sum) {
  const Matcher matcher(kernel.program);
  const int terms = matcher.operand(sum, 0);
  if (kernel.program[sum].fn != Fn::add || kernel.program[sum].dtype != kernel.program[terms].dtype)
    return std::nullopt;
  const std::optional<std::pair<Term, int>> function = matcher.function_at(terms);
  if (!function || !matcher.is_map(function->second, Fn::sub)) return std::nullopt;
  const int centre = matcher.operand(function->second, 1);
  if (schedule::index_masks(kernel)[centre] >> (kernel.extents.size() - 1) != 0) return std::nullopt;
  return CentredTerms{function->first, matcher.operand(function->second, 0), centre};
}

bool counts_zeros_of(const schedule::Kernel& kernel, int count, int sum) {
  const Matcher matcher(kernel.program);
  const int flags = matcher.operand(count, 0);
  return kernel.program[count].fn == Fn::add && kernel.program[count].dtype == DType::i64 &&
         matcher.is_map(flags, Fn::cast, DType::i64) &&
         matcher.function_at(matcher.operand(sum, 0)) ==
             std::pair(Term::exp_unless_zero, matcher.compared_with_zero(matcher.operand(flags, 0)));
}

std::optional<WinningTerms> winning_terms(const schedule::Kernel& kernel, int extreme) {
  const Matcher matcher(kernel.program);
  const Instruction& reduction = kernel.program[extreme];
  const int terms = reduction.operands[0];
  if ((reduction.fn != Fn::min && reduction.fn != Fn::max) || reduction.dtype != DType::i64 ||
      !matcher.is_map(terms, Fn::select, DType::i64))
    return std::nullopt;
  const int wins = matcher.operand(terms, 0);
  if (!matcher.is_map(wins, Fn::bit_or, DType::boolean)) return std::nullopt;
  const int equals = matcher.operand(wins, 0), is_nan = matcher.operand(wins, 1);
  if (!matcher.is_map(equals, Fn::equal, DType::boolean) || !matcher.is_map(is_nan, Fn::is_nan, DType::boolean))
    return std::nullopt;
  const WinningTerms found{matcher.operand(equals, 0), matcher.operand(equals, 1)};
  const bool matches = matcher.operand(is_nan, 0) == found.x &&
                       compute_type(kernel.program[found.x].dtype) == DType::f32 &&
                       kernel.program[found.best].kind == Instruction::Kind::reduce &&
                       schedule::index_masks(kernel)[matcher.operand(terms, 2)] == 0;
  return matches ? std::optional(found) : std::nullopt;
}

}  // namespace isobit::cpu
