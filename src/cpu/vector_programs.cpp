// Groups a tile's steps into vector programs, and writes their code.
#include <algorithm>
#include <map>
#include <numeric>

#include "cpu/tile_step.hpp"

namespace isobit::cpu {
namespace {

using ir::Fn;
using Kind = TileStep::Kind;
using Op = VectorInstruction::Op;
using Source = VectorOperand::Kind;

/// The operation whose accumulator is the operand at `position`, or `call`.
Op operation_for(const TileStep& step, std::size_t position) {
  const auto by_position = [&](auto... ops) { return std::array{ops...}.at(position); };
  switch (step.fn) {
    case Fn::add: return Op::add;
    case Fn::sub: return by_position(Op::sub, Op::sub_from);
    case Fn::bit_and:
    case Fn::mul: return Op::mul;
    case Fn::div: return by_position(Op::div, Op::div_into);
    case Fn::min: return Op::min;
    case Fn::bit_or:
    case Fn::max: return Op::max;
    case Fn::equal: return Op::equal;
    case Fn::is_nan:
    case Fn::bit_xor: return Op::unequal;
    case Fn::less: return by_position(Op::less, Op::greater);
    case Fn::less_equal: return by_position(Op::less_equal, Op::greater_equal);
    case Fn::fma: return by_position(Op::fma, Op::fma, Op::add_product);
    case Fn::select: return by_position(Op::choose, Op::keep_if, Op::keep_unless);
    case Fn::round: return Op::round;
    case Fn::cast:
      if (is_quantised_integer(step.dtype)) return step.dtype == kQInt8 ? Op::round_to_qint8 : Op::round_to_quint8;
      return step.dtype == DType::f16 ? Op::round_to_f16 : step.dtype == DType::bf16 ? Op::round_to_bf16 : Op::call;
    default: return Op::call;
  }
}

/// Writes the program of the members from `first` on, which are the last steps so far.
class CodeWriter {
 public:
  CodeWriter(const std::vector<TileStep>& steps, int first, const std::vector<bool>& is_exported)
      : steps_(steps), first_(first), is_exported_(is_exported) {
    for (int i = first; i < std::ssize(steps); ++i) {
      for (const int operand : steps[i].operands) ++reads_left_[operand];
    }
  }

  TileStep write(int& most_slots, bool fetches) && {
    for (int i = first_; i < std::ssize(steps_); ++i) {
      const TileStep& step = steps_[i];
      if (step.kind == Kind::vector_map) compute(i);
      if (step.kind == Kind::vector_store) {
        hold(step.operands[0]);
        code_.push_back({.op = step.dtype == DType::f32 ? Op::write : Op::encode,
                         .x = port(Source::dense, i, true),
                         .store = step.store,
                         .dtype = step.dtype,
                         .element_bytes = static_cast<int>(size_of(step.dtype))});
        release(step.operands[0]);
      }
      if (!is_exported_[i]) continue;
      hold(i);
      code_.push_back({.op = Op::write, .x = port(Source::dense, i, false)});
    }
    for (std::size_t i = 0; fetches && i < ports_.size(); ++i) {
      const TileStep& step = steps_[ports_[i].step];
      if (step.kind == Kind::view && step.by_row && step.by_column)
        code_.push_back({.op = Op::fetch, .x = {Source::dense, static_cast<int>(i)}});
    }
    most_slots = std::max(most_slots, slots_);
    return {.kind = Kind::vectors,
            .dtype = DType::f32,
            .by_row = steps_[first_].by_row,
            .by_column = true,
            .code = std::move(code_),
            .ports = std::move(ports_)};
  }

 private:
  VectorOperand port(Source kind, int step, bool is_access) {
    const auto found = std::ranges::find_if(
        ports_, [=](TileStep::Port known) { return known.step == step && known.is_access == is_access; });
    const auto index = static_cast<int>(found - ports_.begin());
    if (found == ports_.end()) ports_.push_back({step, is_access});
    return {kind, index, is_access ? float_of(steps_[step]) : 0};
  }

  VectorOperand new_slot(int step) {
    if (free_.empty()) free_.push_back(slots_++);
    slot_of_[step] = free_.back();
    free_.pop_back();
    return {Source::slot, slot_of_[step]};
  }

  void release(int step) {
    if (--reads_left_[step] == 0 && slot_of_.contains(step)) free_.push_back(slot_of_.extract(step).mapped());
  }

  VectorOperand operand(int id, bool may_clip) {
    const TileStep& step = steps_[id];
    if (id == held_) return {Source::accumulator};
    if (slot_of_.contains(id)) return {Source::slot, slot_of_[id]};
    if (step.kind == Kind::literal) return {Source::literal, 0, float_of(step)};
    if (id < first_) return port(step.by_column ? Source::dense : Source::scalar, id, false);
    const std::optional<std::int64_t> stride = step.stride.constant();
    if (may_clip && step.dtype == DType::f32 && (stride == 1 || stride == 2))
      return port(stride == 1 ? Source::clipped : Source::evens, id, true);
    code_.push_back({.op = Op::decode,
                     .x = port(Source::clipped, id, true),
                     .y = new_slot(id),
                     .load = step.load,
                     .dtype = step.dtype,
                     .element_bytes = static_cast<int>(size_of(step.dtype))});
    return code_.back().y;
  }

  /// Keeps the accumulator's value if more than `reads` of it are to come.
  void save(int reads) {
    if (held_ >= first_ && steps_[held_].kind == Kind::vector_map && reads_left_[held_] > reads &&
        !slot_of_.contains(held_))
      code_.push_back({.op = Op::write, .x = new_slot(held_)});
  }

  void hold(int id) {
    if (id == held_) return;
    save(0);
    const VectorOperand x = operand(id, true);
    code_.push_back({.op = Op::read, .x = x});
    held_ = id;
  }

  void compute(int id) {
    const TileStep& step = steps_[id];
    std::vector<int> others = step.operands;
    auto own = std::ranges::find(others, held_);
    if (own == others.end()) own = std::ranges::find_if(others, [&](int other) { return other >= first_; });
    if (own == others.end()) own = others.begin();
    hold(*own);
    save(static_cast<int>(std::ranges::count(others, held_)));
    VectorInstruction instruction{.op = operation_for(step, own - others.begin()), .loop = step.loop};
    others.erase(own);
    if (!others.empty()) instruction.x = operand(others[0], true);
    if (others.size() > 1) instruction.y = operand(others[1], false);
    if (instruction.op == Op::max && instruction.x.kind == Source::literal &&
        std::bit_cast<std::uint32_t>(instruction.x.value) == 0)
      instruction = {.op = Op::rectify};
    // A flag is already a number.
    const bool is_flag_cast = step.fn == Fn::cast && steps_[held_].dtype == DType::boolean;
    if (!is_flag_cast) code_.push_back(instruction);
    for (const int read : step.operands) release(read);
    held_ = id;
  }

  const std::vector<TileStep>& steps_;
  int first_;
  const std::vector<bool>& is_exported_;
  std::vector<VectorInstruction> code_;
  std::vector<TileStep::Port> ports_;
  std::map<int, int> reads_left_, slot_of_;
  std::vector<int> free_;
  int slots_ = 0, held_ = -1;
};

/// For each step, how many vector programs of its kind of rows must run before it.
std::vector<int> levels_of(const std::vector<TileStep>& steps) {
  std::vector<int> levels(steps.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    for (const int operand : steps[i].operands) {
      if (steps[operand].by_row != steps[i].by_row) continue;
      levels[i] = std::max(levels[i], levels[operand] + (steps[operand].is_member() && !steps[i].is_member() ? 1 : 0));
    }
  }
  // A load waits for its first reader, which can then take it from memory.
  for (std::size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].kind != Kind::vector_load) continue;
    std::optional<int> latest;
    for (std::size_t reader = i + 1; reader < steps.size(); ++reader) {
      if (std::ranges::count(steps[reader].operands, i) == 0) continue;
      const bool shares = steps[reader].kind == Kind::vector_map && steps[reader].by_row == steps[i].by_row;
      latest = std::min(latest.value_or(levels[reader]), shares ? levels[reader] : levels[i]);
    }
    levels[i] = latest.value_or(levels[i]);
  }
  return levels;
}

/// A function of whole tiles is faster by itself, where it takes more vectors at once.
void ungroup_lone_calls(std::vector<TileStep>& steps) {
  std::vector<bool> has_company(steps.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    for (const int operand : steps[i].operands) {
      if (steps[i].kind == Kind::vector_map && steps[operand].is_member()) has_company[i] = has_company[operand] = true;
    }
  }
  for (std::size_t i = 0; i < steps.size(); ++i) {
    TileStep& step = steps[i];
    if (step.kind == Kind::vector_map && !has_company[i] && operation_for(step, 0) == Op::call &&
        steps[step.operands[0]].dtype != DType::boolean)
      step.kind = Kind::loop;
    if (step.kind == Kind::vector_store && !steps[step.operands[0]].is_member()) step.kind = Kind::store;
  }
}

}  // namespace

void group_into_vector_programs(TileSteps& steps) {
  ungroup_lone_calls(steps.list);
  const std::vector<int> levels = levels_of(steps.list);
  const auto place = [&](int i) { return std::tuple(steps.list[i].by_row, levels[i], steps.list[i].is_member()); };
  std::vector<int> order(steps.list.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, place);
  std::vector<bool> is_read_elsewhere(order.size());
  if (steps.result >= 0) is_read_elsewhere[steps.result] = true;
  for (const int i : order) {
    for (const int operand : steps.list[i].operands) {
      if (place(operand) != place(i)) is_read_elsewhere[operand] = true;
    }
  }

  std::vector<TileStep> list;
  std::vector<bool> is_exported;
  std::vector<int> renumbered(order.size());
  int first = 0;
  for (auto next = order.begin(); next != order.end(); ++next) {
    TileStep& step = list.emplace_back(steps.list[*next]);
    for (int& operand : step.operands) operand = renumbered[operand];
    renumbered[*next] = static_cast<int>(list.size()) - 1;
    is_exported.push_back(is_read_elsewhere[*next]);
    if (step.is_member()) {
      if (next + 1 != order.end() && place(next[1]) == place(*next)) continue;
      TileStep program = CodeWriter(list, first, is_exported).write(steps.slots, steps.fetches_next_tile);
      list.push_back(std::move(program));
      is_exported.push_back(false);
    }
    first = static_cast<int>(list.size());
  }
  if (steps.result >= 0) steps.result = renumbered[steps.result];
  steps.list = std::move(list);
}

}  // namespace isobit::cpu
