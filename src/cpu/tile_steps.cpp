// Chooses a step for each instruction that is needed.
#include <algorithm>
#include <bit>
#include <map>

#include "base/text.hpp"
#include "cpu/tile_step.hpp"

namespace isobit::cpu {
namespace {

using ir::Fn;
using schedule::Instruction;
using Kind = TileStep::Kind;

/// A store of a narrow type rounds, so a map that only stores read need not. But the type of a 16-bit map may also
/// choose its function's form.
schedule::Program with_rounding_in_stores(schedule::Program program) {
  std::vector<bool> is_computed_with(program.size());
  for (const Instruction& instruction : program) {
    for (const int operand : instruction.operands)
      is_computed_with[operand] = is_computed_with[operand] || instruction.kind != Instruction::Kind::store;
  }
  for (std::size_t i = 0; i < program.size(); ++i) {
    Instruction& map = program[i];
    const bool rounds = is_quantised(map.dtype) || (is_half(map.dtype) && map.fn == Fn::cast);
    if (map.kind == Instruction::Kind::map && rounds && !is_computed_with[i] && map.fn != Fn::bitcast &&
        compute_type(program[map.operands.back()].dtype) == DType::f32)
      map.dtype = DType::f32;
  }
  return program;
}

class StepWriter {
 public:
  StepWriter(const schedule::Kernel& kernel, const std::vector<int>& known, TileAxes axes, const Isa& isa)
      : program_(with_rounding_in_stores(kernel.program)),
        masks_(schedule::index_masks(kernel)),
        known_(known),
        axes_(axes),
        isa_(isa),
        step_of_(program_.size(), -1) {}

  TileSteps write(const std::vector<int>& roots) && {
    for (const int root : roots) {
      const Instruction& instruction = program_[root];
      if (instruction.kind == Instruction::Kind::store) {
        store(instruction);
      } else {
        steps_.result = with_columns(without_flag(value(instruction.operands[0])));
        steps_.fetches_next_tile = std::ranges::count(steps_.list, Kind::given, &TileStep::kind) != 0;
      }
    }
    return std::move(steps_);
  }

 private:
  [[nodiscard]] const TileStep& at(int step) const { return steps_.list[step]; }

  /// It also varies as its operands do.
  int add(TileStep step) {
    for (const int operand : step.operands) {
      step.by_row |= at(operand).by_row;
      step.by_column |= at(operand).by_column;
    }
    steps_.list.push_back(std::move(step));
    return static_cast<int>(steps_.list.size()) - 1;
  }

  [[nodiscard]] TileStep accessing(Kind kind, const Instruction& instruction) const {
    const auto uses = [&](int index) {
      return instruction.offset.uses_index(index) ||
             std::ranges::any_of(instruction.guards, [=](const Expr& guard) { return guard.uses_index(index); });
    };
    return {.kind = kind,
            .dtype = instruction.dtype,
            .by_row = uses(axes_.row),
            .by_column = uses(axes_.column),
            .load = isa_.load(instruction.dtype),
            .store = isa_.store(instruction.dtype),
            .access = Access(instruction, axes_),
            .source = instruction.slot};
  }

  /// For a step that takes a whole tile of each operand.
  int add_with_columns(TileStep step) {
    for (const int operand : step.operands) step.by_column |= at(operand).by_column;
    for (int& operand : step.operands) operand = step.by_column ? with_columns(operand) : operand;
    return add(std::move(step));
  }

  int with_columns(int step) {
    if (at(step).by_column || at(step).kind == Kind::literal) return step;
    if (const auto found = spread_.find(step); found != spread_.end()) return found->second;
    const DType dtype = at(step).dtype;
    return spread_[step] = add({.kind = Kind::loop,
                                .dtype = dtype,
                                .by_column = true,
                                .operands = {step},
                                .loop = isa_.spread(value_type(dtype))});
  }

  void add_borders(const Instruction& instruction) {
    for (const Expr& guard : instruction.guards) steps_.borders.add(guard, axes_);
  }

  int value(int position) {
    if (step_of_[position] < 0) step_of_[position] = compute(position);
    return step_of_[position];
  }

  int literal(const Tensor& value) {
    return add({.kind = Kind::literal, .dtype = value.dtype, .load = isa_.load(value.dtype), .value = value});
  }

  int compute(int position) {
    const Instruction& instruction = program_[position];
    const bool is_sum = instruction.kind == Instruction::Kind::accumulator;
    if (is_sum || instruction.kind == Instruction::Kind::reduce || std::ranges::count(known_, position) != 0) {
      if (is_sum && value_type(instruction.dtype) != DType::f32) steps_.accumulator_size = sizeof(std::int64_t);
      const auto varies = [&](int index) {
        return index >= 0 && (masks_[position] >> static_cast<unsigned>(index) & 1U) != 0;
      };
      return add({.kind = Kind::given,
                  .dtype = instruction.dtype,
                  .by_row = varies(axes_.row),
                  .by_column = varies(axes_.column),
                  .source = is_sum ? 0 : position});
    }
    switch (instruction.kind) {
      case Instruction::Kind::literal: return literal(instruction.value);
      case Instruction::Kind::load: return load(instruction, true);
      case Instruction::Kind::choose: return choose(instruction);
      case Instruction::Kind::map: return map(instruction);
      default: {
        if (!instruction.offset.constant()) return add(accessing(Kind::position, instruction));
        const Tensor number = Tensor::allocate(DType::i64, {});
        set_integer(number, 0, instruction.offset.constant().value_or(0));
        return literal(number);
      }
    }
  }

  [[nodiscard]] bool is_map(int position, Fn fn) const {
    return program_[position].kind == Instruction::Kind::map && program_[position].fn == fn &&
           program_[position].dtype == DType::i64;
  }
  /// The value of an instruction that is a size.
  [[nodiscard]] std::optional<Expr> size_at(int position) const {
    const bool is_size = program_[position].kind == Instruction::Kind::position && masks_[position] == 0;
    return is_size ? std::optional(program_[position].offset) : std::nullopt;
  }

  /// One step for what ProgramWriter::gather spells for an axis:
  /// max(min(index < 0 ? index + size : index, size - 1), 0) * stride + earlier.
  std::optional<int> wrap(const Instruction& sum) {
    const auto operand = [&](int position, int which) { return program_[position].operands[which]; };
    const int clamped = sum.operands[0];
    if (!is_map(clamped, Fn::max) || !is_map(operand(clamped, 0), Fn::min)) return std::nullopt;
    const int wrapped = operand(operand(clamped, 0), 0);
    if (!is_map(wrapped, Fn::select)) return std::nullopt;
    const int is_negative = operand(wrapped, 0), from_end = operand(wrapped, 1), index = operand(wrapped, 2);
    const std::optional<Expr> last = size_at(operand(operand(clamped, 0), 1)), stride = size_at(sum.operands[1]);
    const Instruction& test = program_[is_negative];
    if (!last || !stride || size_at(operand(clamped, 1)) != Expr(0) || test.kind != Instruction::Kind::map ||
        test.fn != Fn::less || test.operands[0] != index || size_at(test.operands[1]) != Expr(0) ||
        !is_map(from_end, Fn::add) || operand(from_end, 0) != index || size_at(operand(from_end, 1)) != *last + 1)
      return std::nullopt;
    TileStep step{.kind = Kind::wrap,
                  .dtype = DType::i64,
                  .operands = {value(index)},
                  .size = Formula(*last + 1),
                  .stride = Formula(*stride)};
    if (size_at(sum.operands[2]) != Expr(0)) step.operands.push_back(value(sum.operands[2]));
    return add_with_columns(std::move(step));
  }

  /// A load, and what it gives where its guards fail.
  struct Tap {
    const Instruction* load;
    Tensor absent;
  };
  [[nodiscard]] std::optional<Tap> as_tap(const Instruction& instruction) const {
    if (instruction.kind == Instruction::Kind::load) return Tap{&instruction, {}};
    if (instruction.kind != Instruction::Kind::choose) return std::nullopt;
    const Instruction &inside = program_[instruction.operands[0]], &outside = program_[instruction.operands[1]];
    const bool is_padding = inside.kind == Instruction::Kind::load && outside.kind == Instruction::Kind::literal &&
                            inside.guards == instruction.guards && inside.dtype == outside.dtype;
    return is_padding ? std::optional(Tap{&inside, outside.value}) : std::nullopt;
  }

  /// Appends the leaves of a balanced tree of `fn`, and says whether it is one of `count` taps.
  bool collect_taps(const Instruction& root, Fn fn, std::int64_t count, std::vector<Tap>& taps) const {
    if (root.dtype != DType::f32) return false;
    if (count == 1) {
      const std::optional<Tap> tap = as_tap(root);
      if (tap) taps.push_back(*tap);
      return tap && tap->load->operands.empty();
    }
    const auto left = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(count) / 2);
    return root.kind == Instruction::Kind::map && root.fn == fn &&
           collect_taps(program_[root.operands[0]], fn, left, taps) &&
           collect_taps(program_[root.operands[1]], fn, count - left, taps);
  }

  /// The adjacent taps of one line of a window.
  struct Line {
    TileStep step;
    /// What another line must share with it: where its columns lie, and the guards on them.
    std::vector<Expr> columns;
  };

  [[nodiscard]] std::optional<Line> as_line(const Instruction& root, Fn fn, std::int64_t count) const {
    std::vector<Tap> taps;
    if (!collect_taps(root, fn, count, taps)) return std::nullopt;
    const Instruction& first = *taps[0].load;
    const std::int64_t stride = first.offset.stride_of(axes_.column).value_or(0).constant().value_or(0);
    if (count == 3 ? stride != 1 && stride != 2 : stride != count) return std::nullopt;
    const auto row_guards = [&](std::vector<Expr> guards) {
      std::erase_if(guards, [&](const Expr& guard) { return guard.uses_index(axes_.column); });
      return guards;
    };
    TileStep step = accessing(Kind::slide, first);
    std::optional<const void*> absent;
    std::vector<Expr> columns{stride, first.slot};
    for (std::int64_t i = 0; i < count; ++i) {
      const Instruction& load = *taps[i].load;
      if (load.slot != first.slot || load.offset != first.offset + i ||
          row_guards(load.guards) != row_guards(first.guards) || !suits_vectors(load, accessing(Kind::load, load)))
        return std::nullopt;
      step.taps.emplace_back(load, axes_);
      for (const Expr& guard : load.guards) {
        if (guard.uses_index(axes_.column)) columns.insert(columns.end(), {i, guard});
      }
      if (load.guards.empty()) continue;
      if (count != 3 || absent.value_or(taps[i].absent.data) != taps[i].absent.data) return std::nullopt;
      step.value = taps[i].absent;
      absent = step.value.data;
    }
    step.fn = fn;
    return Line{std::move(step), std::move(columns)};
  }

  /// The one line of a window, or its three lines of three taps; or none.
  [[nodiscard]] std::vector<Line> lines_of(const Instruction& root) const {
    if (root.dtype != DType::f32 || (root.fn != Fn::add && root.fn != Fn::max)) return {};
    for (const std::int64_t taps : {8, 4, 3, 2}) {
      if (std::optional<Line> line = as_line(root, root.fn, taps)) return {std::move(*line)};
    }
    const Instruction& upper = program_[root.operands[0]];
    if (upper.kind != Instruction::Kind::map || upper.fn != root.fn || upper.dtype != DType::f32) return {};
    std::vector<Line> lines;
    for (const int part : {upper.operands[0], upper.operands[1], root.operands[1]}) {
      std::optional<Line> line = as_line(program_[part], root.fn, 3);
      if (!line || !line->step.by_row) return {};
      lines.push_back(std::move(*line));
    }
    const auto is_like_first = [&](const Line& line) {
      return line.columns == lines[0].columns &&
             std::bit_cast<std::uint32_t>(float_of(line.step)) == std::bit_cast<std::uint32_t>(float_of(lines[0].step));
    };
    return std::ranges::all_of(lines, is_like_first) ? lines : std::vector<Line>{};
  }

  /// One step for the taps of a window, which share their loads.
  int slide(const std::vector<Line>& lines) {
    TileStep step = lines[0].step;
    for (const Line& line : lines) step.operands.push_back(places(Kind::row_places, line.step, std::nullopt));
    return add(std::move(step));
  }

  int without_flag(int step) { return at(step).dtype == DType::boolean ? apply(Fn::cast, DType::i64, {step}) : step; }

  int map(const Instruction& instruction) {
    if (instruction.fn == Fn::fma && instruction.dtype == DType::i64) {
      if (const std::optional<int> step = wrap(instruction)) return *step;
    }
    if (const std::vector<Line> lines = lines_of(instruction); !lines.empty()) return slide(lines);
    const Instruction& first = program_[instruction.operands[0]];
    if (instruction.fn == Fn::select && first.kind == Instruction::Kind::literal)
      return apply(Fn::cast, instruction.dtype, {value(instruction.operands[integer_at(first.value, 0) != 0 ? 1 : 2])});
    std::vector<int> operands;
    operands.reserve(instruction.operands.size());
    for (const int operand : instruction.operands) operands.push_back(value(operand));
    if (instruction.fn == Fn::bitcast) {
      return add({.kind = Kind::reinterpret,
                  .dtype = instruction.dtype,
                  .operands = operands,
                  .load = isa_.load(instruction.dtype),
                  .store = isa_.store(first.dtype)});
    }
    if (instruction.fn == Fn::cast) return apply(Fn::cast, instruction.dtype, operands);

    const std::span values = std::span(operands).subspan(instruction.fn == Fn::select ? 1 : 0);
    const bool is_logic =
        instruction.dtype == DType::boolean &&
        std::ranges::all_of(values, [&](int step) { return at(step).dtype == DType::boolean; }) &&
        ir::is_among(instruction.fn, {Fn::select, Fn::bit_and, Fn::bit_or, Fn::bit_xor, Fn::min, Fn::max, Fn::equal});
    if (is_logic) return apply(instruction.fn, DType::boolean, operands);
    for (int& step : values) step = without_flag(step);
    const int result = apply(instruction.fn, instruction.dtype, operands);
    if (ir::yields_bool(instruction.fn)) return result;
    // Until it is rounded, the result has its operands' compute type.
    steps_.list[result].dtype = compute_type(instruction.dtype);
    return apply(Fn::cast, instruction.dtype, {result});
  }

  int apply(Fn fn, DType dtype, std::vector<int> operands) {
    const DType given = at(operands.back()).dtype;
    const bool is_flag = given == DType::boolean;
    if (fn == Fn::cast && (dtype == given || (!is_flag && dtype == compute_type(given)))) return operands[0];
    TileStep step{.kind = Kind::loop,
                  .dtype = dtype,
                  .operands = std::move(operands),
                  .fn = fn,
                  .loop = isa_.map(fn, is_flag ? given : compute_type(given), dtype)};
    invariant(step.loop != nullptr, "the CPU has no loop for a function");
    const bool has_columns = std::ranges::any_of(step.operands, [&](int operand) { return at(operand).by_column; });
    if (!has_columns || value_type(given) != DType::f32 || value_type(dtype) != DType::f32 || fn == Fn::pow ||
        fn == Fn::rem)
      return add_with_columns(std::move(step));
    step.kind = Kind::vector_map;
    return add(std::move(step));
  }

  /// Whether a vector program can read it where it lies. A transposition is faster in tiles.
  [[nodiscard]] bool suits_vectors(const Instruction& instruction, const TileStep& step) const {
    const bool indexes_columns = !instruction.operands.empty() &&
                                 (masks_[instruction.operands[0]] >> static_cast<unsigned>(axes_.column) & 1U) != 0;
    const bool transposes = instruction.dtype == DType::f32 && axes_.row >= 0 &&
                            instruction.offset.stride_of(axes_.row) == Expr(1) &&
                            instruction.offset.stride_of(axes_.column) != Expr(1);
    return value_type(instruction.dtype) == DType::f32 && step.by_column && step.access->has_places() &&
           step.access->is_affine_along_rows() && !indexes_columns && !transposes;
  }

  int places(Kind kind, const TileStep& load, std::optional<int> added) {
    const bool rows = kind == Kind::row_places;
    TileStep step{
        .kind = kind, .dtype = DType::i64, .by_row = rows && load.by_row, .by_column = !rows, .access = load.access};
    if (added) step.operands = {*added};
    return add(std::move(step));
  }

  int load(const Instruction& instruction, bool in_vectors, const Tensor& absent = {}) {
    TileStep step = accessing(Kind::load, instruction);
    const Access& access = *step.access;
    const std::optional<int> index =
        instruction.operands.empty() ? std::nullopt : std::optional(value(instruction.operands[0]));
    if (!index && instruction.guards.empty() && instruction.dtype == compute_type(instruction.dtype) &&
        access.offset().is_affine() && (!step.by_column || instruction.offset.stride_of(axes_.column) == Expr(1))) {
      step.kind = Kind::view;
    } else if (in_vectors && suits_vectors(instruction, step)) {
      step.kind = Kind::vector_load;
      step.operands = {places(Kind::row_places, step, index)};
      step.value = absent;
      step.stride = Formula(instruction.offset.stride_of(axes_.column).value_or(0));
    } else if (access.has_places() && (!access.is_affine_along_rows() || (index && at(*index).by_column))) {
      return gather(std::move(step), index);
    } else {
      if (index) step.operands = {*index};
      add_borders(instruction);
    }
    return add(std::move(step));
  }

  int gather(TileStep step, std::optional<int> index) {
    const bool by_column = index && at(*index).by_column, by_element = by_column && at(*index).by_row;
    step.operands = {places(Kind::row_places, step, by_column ? std::nullopt : index)};
    if (step.by_column || !by_column)
      step.operands.push_back(places(Kind::column_places, step, by_column && !by_element ? index : std::nullopt));
    if (index && by_column && (by_element || !step.by_column)) step.operands.push_back(*index);
    const bool shares_columns = step.dtype == DType::f32 && !by_element && at(step.operands[0]).by_row;
    if (shares_columns)
      step.operands.push_back(add({.kind = Kind::plan_gather, .dtype = DType::i64, .operands = {step.operands[1]}}));
    step.kind = shares_columns ? Kind::gather : Kind::gather_each;
    return add(std::move(step));
  }

  int choose(const Instruction& instruction) {
    const std::optional<Tap> tap = as_tap(instruction);
    if (tap && suits_vectors(*tap->load, accessing(Kind::load, *tap->load))) return load(*tap->load, true, tap->absent);
    TileStep step = accessing(Kind::choose, instruction);
    if (value_type(instruction.dtype) == DType::f32 && !step.access->is_affine_along_rows()) {
      step.kind = Kind::holds;
      step.dtype = DType::boolean;
      const int holds = add(std::move(step));
      return apply(Fn::select, instruction.dtype,
                   {holds, value(instruction.operands[0]), value(instruction.operands[1])});
    }
    // Between its borders, a choice among loads copies nothing.
    for (const int operand : instruction.operands) {
      const bool is_load = program_[operand].kind == Instruction::Kind::load;
      step.operands.push_back(is_load ? load(program_[operand], false) : value(operand));
    }
    add_borders(instruction);
    return add_with_columns(std::move(step));
  }

  void store(const Instruction& instruction) {
    TileStep step = accessing(Kind::store, instruction);
    step.operands = {value(instruction.operands[0])};
    const TileStep& source = at(step.operands[0]);
    if (source.is_member() && source.by_row == step.by_row && instruction.guards.empty() &&
        step.access->offset().is_affine() && instruction.offset.stride_of(axes_.column) == Expr(1)) {
      step.kind = Kind::vector_store;
      add(std::move(step));
      return;
    }
    add_borders(instruction);
    add_with_columns(std::move(step));
  }

  schedule::Program program_;
  std::vector<std::uint32_t> masks_;
  const std::vector<int>& known_;
  TileAxes axes_;
  const Isa& isa_;
  TileSteps steps_;
  std::vector<int> step_of_;
  std::map<int, int> spread_;
};

}  // namespace

TileSteps steps_for(const schedule::Kernel& kernel, const std::vector<int>& roots, const std::vector<int>& known,
                    TileAxes axes, const Isa& isa) {
  return StepWriter(kernel, known, axes, isa).write(roots);
}

}  // namespace isobit::cpu
