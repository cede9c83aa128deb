// A scalar program as steps that each work on a whole tile.
#pragma once

#include <optional>
#include <vector>

#include "cpu/access.hpp"
#include "cpu/vector_program.hpp"

namespace isobit::cpu {

/// The type in which a tile holds values of `dtype`. A bool is a float32.
constexpr DType value_type(DType dtype) { return dtype == DType::boolean ? DType::f32 : compute_type(dtype); }

/// A step that does not vary along the rows or the columns has one row or one column.
struct TileStep {
  enum class Kind : std::uint8_t {
    literal,
    given,
    position,
    holds,  // whether the guards do
    view,   // a load that copies nothing
    load,   // any other, by runs; operand 0, if any, is added to the offset
    // The two tables of Places. Operand 0, if any, is added.
    row_places,
    column_places,
    plan_gather,  // of column_places
    gather,       // of row_places, column_places and their plan
    gather_each,  // of row_places, and offsets for each column or for each element, and then perhaps more of those
    slide,        // of row_places for each line, as in Windows
    wrap,         // as in Wrapping
    loop,
    reinterpret,
    choose,
    store,
    // The members of a vector program. It follows them, and gives them their values if another step reads those.
    vector_load,  // of row_places
    vector_map,
    vector_store,
    vectors,
  };

  /// A TileMemory of a vector program: the step's value, or else the memory that it loads or stores.
  struct Port {
    int step;
    bool is_access;
  };

  Kind kind;
  DType dtype;
  bool by_row = false, by_column = false;
  std::vector<int> operands{};
  ir::Fn fn = ir::Fn::cast;
  MapLoop loop = nullptr;
  LoadLoop load = nullptr;
  StoreLoop store = nullptr;
  std::optional<Access> access{};
  std::vector<Access> taps{};
  /// A buffer's slot, or the instruction that is given.
  int source = -1;
  /// Of a literal, or what a vector_load or a tap gives where its guards fail.
  Tensor value{};
  Formula size{}, stride{};
  std::vector<VectorInstruction> code{};
  std::vector<Port> ports{};
  int target = -1;  // register

  [[nodiscard]] bool is_member() const { return kind >= Kind::vector_load && kind <= Kind::vector_store; }
};

struct TileSteps {
  /// Each comes after its operands.
  std::vector<TileStep> list;
  /// The step that has a reduction's terms, or -1.
  int result = -1;
  /// The bytes in each of a product's sums.
  std::int64_t accumulator_size = sizeof(float);
  /// Of the steps that are slow unless their guards hold everywhere or nowhere.
  Borders borders;
  /// The most that a vector program takes.
  int slots = 0;
  /// Whether its rows are in the cache already, so that vector programs have time to fetch those that follow.
  bool fetches_next_tile = false;
};

/// The steps for `roots`, as in TileProgram, before their members are grouped.
TileSteps steps_for(const schedule::Kernel& kernel, const std::vector<int>& roots, const std::vector<int>& known,
                    TileAxes axes, const Isa& isa);

/// Groups the members into as few vector programs as their operands allow. The steps that do not vary along the rows
/// then come first.
void group_into_vector_programs(TileSteps& steps);

/// The value of a literal whose value type is float32.
inline float float_of(const TileStep& step) {
  return step.value.data == nullptr ? 0 : static_cast<float>(real_at(step.value, 0));
}

}  // namespace isobit::cpu
