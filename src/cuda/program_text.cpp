#include "cuda/program_text.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "schedule/indexing.hpp"

namespace isobit::cuda {

using ir::Fn;
using schedule::Instruction;
using Kind = Instruction::Kind;

namespace {

/// Whether a gather's offset is certainly a multiple of `factor`.
bool is_multiple(const schedule::Program& program, int position, int factor) {
  const Instruction& instruction = program[position];
  if (instruction.kind == Kind::position) return schedule::is_multiple(instruction.offset, factor);
  return instruction.kind == Kind::map && instruction.fn == Fn::fma &&
         is_multiple(program, instruction.operands[1], factor) && is_multiple(program, instruction.operands[2], factor);
}

}  // namespace

ProgramText::ProgramText(Source& source, const schedule::Kernel& kernel, std::vector<int> roots, int vector_index,
                         int lanes)
    : source_(source),
      program_(kernel.program),
      vector_index_(vector_index),
      lanes_(lanes),
      lane_index_(static_cast<int>(kernel.extents.size())),
      extent_(kernel.extents[vector_index]),
      index_masks_(schedule::index_masks(kernel)),
      has_unrounded_(program_.size()),
      is_uniform_(program_.size()) {
  const std::vector<bool> needed = schedule::needed_for(program_, roots);
  for (int i = 0; i < std::ssize(program_); ++i) {
    const Instruction& instruction = program_[i];
    if (!needed[i]) continue;
    is_uniform_[i] = (index_masks_[i] >> vector_index_ & 1U) == 0 || has_equal_lanes(instruction);
    if (instruction.kind == Kind::store) {
      store(i);
    } else if (instruction.kind == Kind::reduce && roots[0] == i) {
      const bool overhangs = vector_index_ == lane_index_ - 1 && !schedule::is_multiple(extent_, lanes_);
      const std::string inside = overhangs ? source_.condition({extent_ - 1 - lane_position()}) : "true";
      body_ += format("terms[i{}] = {} ? v{} : {};\n", lane_index_, inside, instruction.operands[0],
                      literal_text(instruction.value));
    } else {
      const std::string text = value(i);
      body_ += format("const {} v{} = {};\n", value_name(instruction.dtype), i, text);
    }
  }
  finish_ = declarations_ + each_lane(body_) + stores_;
}

std::string ProgramText::whole() const { return format("struct {{\n{}}} fetched;\n{}{}", members_, fetch(), finish_); }

std::string ProgramText::fetch() const {
  return join(fetched_, "", [](const Fetch& load) { return load.text; });
}

std::string ProgramText::fetch_without(int index) const {
  return join(fetched_, "", [&](const Fetch& load) { return (load.mask >> index & 1U) == 0 ? load.text : ""; });
}

int ProgramText::fetched_registers(int index, bool uses) const {
  int registers = 0;
  for (const Fetch& load : fetched_) registers += ((load.mask >> index & 1U) != 0) == uses ? load.registers : 0;
  return registers;
}

Expr ProgramText::lane_position() const {
  return Expr::index(vector_index_, ceildiv(extent_, lanes_)) * lanes_ + Expr::index(lane_index_, lanes_);
}

Expr ProgramText::in_lanes(const Expr& expr) const { return expr.with_index(vector_index_, lane_position()); }

std::string ProgramText::each_lane(const std::string& body) const {
  return format("#pragma unroll\nfor (Index i{0} = 0; i{0} < {1}; ++i{0}) {{\n{2}}}\n", lane_index_, lanes_, body);
}

ProgramText::Access ProgramText::access_of(const Instruction& instruction) const {
  Access access{.offset = in_lanes(instruction.offset), .guards = {}, .packed = false, .uniform = false};
  for (const Expr& guard : instruction.guards) access.guards.push_back(in_lanes(guard));
  // The last vector may hang over the end. The lanes beyond must touch nothing.
  const bool varies =
      instruction.kind != Kind::choose && (access.offset.uses_index(lane_index_) || !instruction.operands.empty());
  if (varies && !schedule::is_multiple(extent_, lanes_)) access.guards.push_back(extent_ - 1 - lane_position());
  bool guarded_alike = true;
  for (Expr& guard : access.guards) {
    // A value and its rounded-down quotient are negative together.
    const Expr lane = Expr::index(lane_index_, lanes_);
    for (const Expr& coarse :
         {floordiv(guard, lanes_), floordiv(guard.with_index(lane_index_, lanes_ - 1 - lane), lanes_)}) {
      if (guard.uses_index(lane_index_) && !coarse.uses_index(lane_index_)) guard = coarse;
    }
    guarded_alike = guarded_alike && !guard.uses_index(lane_index_);
  }
  const Expr first = access.offset - Expr::index(lane_index_, lanes_);
  access.uniform = guarded_alike && !access.offset.uses_index(lane_index_);
  access.packed =
      guarded_alike && !access.uniform && !first.uses_index(lane_index_) && schedule::is_multiple(first, lanes_);
  if (access.packed) access.offset = first;
  return access;
}

bool ProgramText::has_equal_lanes(const Instruction& instruction) const {
  if (!std::ranges::all_of(instruction.operands, [&](int operand) { return is_uniform_[operand]; })) return false;
  return instruction.kind == Kind::map || (instruction.kind == Kind::load && access_of(instruction).uniform);
}

int ProgramText::sharing_lanes(const Access& access) const {
  if (std::ranges::any_of(access.guards, [&](const Expr& guard) { return guard.uses_index(lane_index_); })) return 1;
  for (int run = lanes_ / 2; run > 1; run /= 2) {
    const Expr lane = Expr::index(lane_index_, lanes_ / run) * run + Expr::index(lane_index_ + 1, run);
    if (!access.offset.with_index(lane_index_, lane).uses_index(lane_index_ + 1)) return run;
  }
  return 1;
}

std::string ProgramText::arguments(const Instruction& instruction, const Access& access, const std::string& extra) {
  return format("buffers[{}], {}{}, {}", instruction.slot, source_.text(access.offset), extra,
                source_.condition(access.guards));
}

std::string ProgramText::value(int position) {
  const Instruction& instruction = program_[position];
  switch (instruction.kind) {
    case Kind::literal: return literal_text(instruction.value);
    case Kind::position: return source_.text(in_lanes(instruction.offset));
    case Kind::accumulator: return format("sums[i{}]", lane_index_);
    case Kind::reduce:
      return vector_index_ == lane_index_ - 1 ? format("total{}[0]", position)
                                              : format("total{}[i{}]", position, lane_index_);
    case Kind::load: return load(position);
    case Kind::map: return map(position);
    default:
      return format("{} ? v{} : v{}", source_.condition(access_of(instruction).guards), instruction.operands[0],
                    instruction.operands[1]);
  }
}

std::string ProgramText::load(int position) {
  const Instruction& instruction = program_[position];
  Access access = access_of(instruction);
  const std::string single = format("Packed<{}, 1>", element_name(instruction.dtype));
  if (!instruction.operands.empty()) {
    const int gathered = instruction.operands[0];
    const std::string extra = format(" + Index(v{})", gathered);
    // The first lane then loads the vector for all.
    if (access.packed && is_uniform_[gathered] && is_multiple(program_, gathered, lanes_)) {
      const std::string type = format("Packed<{}, {}>", element_name(instruction.dtype), lanes_);
      declarations_ += format("{} g{};\n", type, position);
      body_ += format("if (i{} == 0) g{} = {}::load({});\n", lane_index_, position, type,
                      arguments(instruction, access, extra));
      return format("g{}[i{}]", position, lane_index_);
    }
    if (access.packed) access.offset = access.offset + Expr::index(lane_index_, lanes_);
    return format("{}::load({})[0]", single, arguments(instruction, access, extra));
  }
  const int words = static_cast<int>(
      ceil_div(static_cast<std::int64_t>(size_of(instruction.dtype)) * (access.packed ? lanes_ : 1), 4));
  fetched_.push_back({index_masks_[position], access.packed || access.uniform ? words : words * lanes_, ""});
  if (access.packed || access.uniform) {
    const std::string type = format("Packed<{}, {}>", element_name(instruction.dtype), access.packed ? lanes_ : 1);
    members_ += format("{} r{};\n", type, position);
    fetched_.back().text = format("fetched.r{} = {}::load({});\n", position, type, arguments(instruction, access));
    return access.packed ? format("fetched.r{}[i{}]", position, lane_index_) : format("fetched.r{}[0]", position);
  }
  const int run = sharing_lanes(access);
  members_ += format("{} r{}[{}];\n", single, position, lanes_ / run);
  fetched_.back().text = each_lane(format("if (i{0} % {1} == 0) fetched.r{2}[i{0} / {1}] = {3}::load({4});\n",
                                          lane_index_, run, position, single, arguments(instruction, access)));
  return format("fetched.r{}[i{} / {}][0]", position, lane_index_, run);
}

std::string ProgramText::map(int position) {
  const Instruction& instruction = program_[position];
  const Fn fn = instruction.fn;
  const std::vector<int>& operands = instruction.operands;
  const std::string_view element = element_name(instruction.dtype);
  const DType from = program_[operands.back()].dtype;
  if (fn == Fn::bitcast) return format("reinterpret<{}, {}>(v{})", element, element_name(from), operands[0]);

  source_.use_function(fn);

  // Rounding keeps order, so it can wait until after a min, a max or a selection, and a store does it for free.
  // But a quantised integer has no NaN for them to pass on.
  const bool defers =
      (is_half(instruction.dtype) || is_quantised(instruction.dtype)) && compute_type(from) == DType::f32;
  const bool keeps_order = defers && is_half(instruction.dtype) && (fn == Fn::min || fn == Fn::max || fn == Fn::select);
  std::vector<std::string> names;
  names.reserve(operands.size());
  for (const int operand : operands) {
    names.push_back(format(
        "{}{}", keeps_order && has_unrounded_[operand] && program_[operand].dtype == instruction.dtype ? 'u' : 'v',
        operand));
  }
  std::string exact = format("math::{}{}({})", is_half(instruction.dtype) && ir::has_coarse_form(fn) ? "coarse::" : "",
                             name_of(fn), join(names));
  if (fn == Fn::cast) exact = names[0];
  if (fn == Fn::select) exact = format("({} != 0 ? {} : {})", names[0], names[1], names[2]);
  if (!defers) return format("{}::from({})", element, exact);
  has_unrounded_[position] = true;
  body_ += format("const float u{} = {};\n", position, exact);
  return format("{}::from(u{})", element, position);
}

void ProgramText::store(int position) {
  const Instruction& instruction = program_[position];
  Access access = access_of(instruction);
  const std::string value =
      format("{}{}", has_unrounded_[instruction.operands[0]] ? 'u' : 'v', instruction.operands[0]);
  std::string extra, condition;
  if (instruction.operands.size() > 1) {
    const int computed = instruction.operands[1];
    declarations_ += format("Index o{};\n", position);
    body_ += format("o{} = Index(v{});\n", position, computed);
    extra = format(" + o{}", position);
    condition = format(" && o{} >= 0", position);
    if (access.packed && (!is_uniform_[computed] || !is_multiple(program_, computed, lanes_))) {
      access.packed = false;
      access.offset = access.offset + Expr::index(lane_index_, lanes_);
    }
  }
  const std::string place = arguments(instruction, access, extra) + condition;
  if (!access.packed) {
    body_ += format("Packed<{}, 1>::store({}, &{});\n", element_name(instruction.dtype), place, value);
    return;
  }
  declarations_ += format("{} s{}[{}];\n", value_name(instruction.dtype), position, lanes_);
  body_ += format("s{}[i{}] = {};\n", position, lane_index_, value);
  stores_ += format("Packed<{}, {}>::store({}, s{});\n", element_name(instruction.dtype), lanes_, place, position);
}

}  // namespace isobit::cuda
