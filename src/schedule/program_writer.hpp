#pragma once

#include <functional>
#include <map>
#include <string>

#include "schedule/fusion.hpp"

namespace isobit::schedule {

/// Writes the scalar program of one group, by pulling each stored value back to registers, loads and literals.
class ProgramWriter {
 public:
  /// `slot_of` gives the kernel's slot for the buffer that holds a tensor, and sees to it that the tensor is stored.
  ProgramWriter(const ir::Graph& graph, Layouts<ir::Graph>& layouts, const Fusion& fusion, int group, Kernel& kernel,
                std::function<int(ir::Id)> slot_of);

  void write(const Store& store, int slot);
  /// Ends the program with the maximum of a tensor that has the kernel's extents, for a caller that wants its terms.
  void write_terms(ir::Id id);

 private:
  using Guards = std::vector<Expr>;

  /// Each returns the instruction that has the value. Where `guards` fail, `index` may lie outside the tensor.
  int value_of(ir::Id id, const Index& index, const Guards& guards);
  int member(ir::Id id);
  int compute(ir::Id id, const Index& index, const Guards& guards);
  int load(ir::Id id, const Expr& offset, const Guards& guards, std::vector<int> extra_offset = {});
  int pad(const ir::Node& node, const Index& index, const Guards& guards);
  std::optional<int> pair_of_rows(const ir::Node& concat, Index index, const Guards& guards);
  int concat(const ir::Node& node, const Index& index, const Guards& guards);
  int gather(const ir::Node& node, const Index& index, const Guards& guards);
  int reduction(const ir::Node& node);
  int unrolled_reduction(const ir::Node& node, Index index, std::size_t level, const Guards& guards);
  int unrolled_conv(const ir::Node& node, const Index& index, const Guards& guards);

  int append(Instruction instruction);
  int literal(DType dtype, double value);
  int position(const Expr& value);
  int map(ir::Fn fn, DType dtype, std::vector<int> operands);
  /// `inside(guards and conditions)` where the conditions hold, and else `outside()`.
  int choose(DType dtype, Guards conditions, const Guards& guards, const std::function<int(const Guards&)>& inside,
             const std::function<int()>& outside);
  [[nodiscard]] Guards guards_at(const Index& index) const;

  const ir::Graph& graph_;
  Layouts<ir::Graph>& layouts_;
  const Fusion& fusion_;
  int group_;
  Kernel& kernel_;
  std::function<int(ir::Id)> slot_of_;
  std::map<std::pair<ir::Id, std::string>, int> known_;
};

/// What a reduction of nothing gives, as a scalar of `dtype`.
Tensor identity_of(ir::Fn fn, DType dtype);

}  // namespace isobit::schedule
