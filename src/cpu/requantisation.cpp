#include "cpu/requantisation.hpp"

namespace isobit::cpu {
namespace {

using schedule::Instruction;
using schedule::kColumnIndex;
using schedule::kRowIndex;
using Kind = Instruction::Kind;

constexpr TileAxes kAxes{kRowIndex, kColumnIndex};

bool is_fma(const Instruction& x) { return x.kind == Kind::map && x.fn == ir::Fn::fma; }

bool has_adjacent_columns(const Instruction& access) {
  return access.guards.empty() && access.operands.size() == (access.kind == Kind::store ? 1U : 0U) &&
         access.offset.stride_of(kColumnIndex) == Expr(1) && Grid(access.offset, kAxes).is_affine();
}

bool is_by_column(const Instruction& x) {
  return x.kind == Kind::load && x.dtype == DType::f32 && has_adjacent_columns(x) && !x.offset.uses_index(kRowIndex);
}

bool is_skip(const Instruction& x) {
  return x.kind == Kind::load && is_quantised_integer(x.dtype) && has_adjacent_columns(x);
}

bool is_number(const Instruction& x) { return x.kind == Kind::literal && x.dtype == DType::f32; }

}  // namespace

std::optional<Requantisation> Requantisation::find(const schedule::Kernel& kernel, std::int64_t width) {
  const schedule::Program& program = kernel.program;
  const std::vector<int> stores = schedule::stores_of(kernel);
  if (stores.size() != 1 || mod(kernel.extents[kColumnIndex], width) != 0) return std::nullopt;
  const auto operand = [&](const Instruction& x, int which) -> const Instruction& {
    return program[x.operands[which]];
  };
  const auto number = [&](const Instruction& x, int which) { return *operand(x, which).value.as<float>(); };
  // fma(x, a number, y), in float32.
  const auto adds_term = [&](const Instruction& x) {
    return is_fma(x) && x.dtype == DType::f32 && is_number(operand(x, 1));
  };
  const Instruction &store = program[stores[0]], &last = operand(store, 0);
  if (!is_quantised_integer(store.dtype) || !has_adjacent_columns(store) || !is_fma(last) || last.dtype != store.dtype)
    return std::nullopt;

  Requantisation found;
  Requantising& steps = found.constants_;
  const Instruction *scaled = &last, *skip = nullptr;
  const Instruction& rest = operand(last, 2);
  if (adds_term(rest) && is_number(operand(last, 1)) && is_number(operand(rest, 2))) {
    const bool skip_is_outer = is_skip(operand(last, 0));
    steps.form = skip_is_outer ? Requantising::Form::skip_after_codes : Requantising::Form::codes_after_skip;
    skip = &operand(skip_is_outer ? last : rest, 0);
    scaled = &operand(skip_is_outer ? rest : last, 0);
    steps.skip_scale = number(skip_is_outer ? last : rest, 1);
    steps.rounded_scale = number(skip_is_outer ? rest : last, 1);
    steps.last_shift = number(rest, 2);
  }
  if (!is_fma(*scaled) || !is_quantised_integer(scaled->dtype)) return std::nullopt;
  const Instruction *sum = &operand(*scaled, 0), *scale = &operand(*scaled, 1), *shift = &operand(*scaled, 2);
  if (skip == nullptr && adds_term(*shift)) {
    steps.form = Requantising::Form::skip_in_shift;
    steps.skip_scale = number(*shift, 1);
    skip = &operand(*shift, 0);
    shift = &operand(*shift, 2);
  }
  if (sum->kind != Kind::accumulator || sum->dtype != DType::f32 || !is_by_column(*shift) ||
      !(is_by_column(*scale) || is_number(*scale)) || (skip != nullptr && !is_skip(*skip)))
    return std::nullopt;

  const auto memory = [](const Instruction& access) { return Operand{access.slot, Grid(access.offset, kAxes)}; };
  if (is_number(*scale)) steps.one_scale = number(*scaled, 1);
  if (!is_number(*scale)) found.scale_ = memory(*scale);
  if (skip != nullptr) found.skip_ = memory(*skip);
  found.shift_ = memory(*shift);
  found.codes_ = memory(store);
  steps.is_signed = store.dtype == kQInt8;
  steps.has_signed_skip = skip != nullptr && skip->dtype == kQInt8;
  steps.is_rounded_signed = scaled->dtype == kQInt8;
  return found;
}

Requantising Requantisation::at(const Tile& panel, const Invocation& invocation) const {
  Requantising steps = constants_;
  const auto locate = [&]<class T>(const std::optional<Operand>& operand, T*& first) -> std::int64_t {
    if (!operand) return 0;
    const Grid::Plane plane = operand->offset.plane(panel, invocation.symbols);
    first = static_cast<T*>(invocation.slots[operand->slot]) + plane.first;
    return plane.steps.row;
  };
  locate(scale_, steps.scale);
  locate(shift_, steps.shift);
  steps.skip_stride = locate(skip_, steps.skip);
  steps.stride = locate(codes_, steps.codes);
  return steps;
}

}  // namespace isobit::cpu
