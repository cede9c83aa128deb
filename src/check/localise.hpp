// Judges each tensor that a runner shows by the runner's own values of the tensors before it.
#pragma once

#include "check/judgement.hpp"
#include "check/model.hpp"

namespace isobit::check {

/// Host tensors by name.
using Tensors = std::map<std::string, Tensor>;

/// A candidate's tensor with the kind of cells that the model's has, whatever type the runner chose for it.
Array as_cells_of(DType dtype, const Tensor& tensor);

struct LocalFinding {
  const ir::Port& tensor;
  const Array& value;
  Judgement judgement;
  /// The origins of the nodes between the tensors that it was judged by and itself.
  std::set<int> origins{};
  /// The graph has it under an earlier name that is shown too.
  bool is_repeat = false;
};

/// Calls `take` for the shown tensors in order, until it returns false. A tensor is left out if one before it has a
/// shape that the model cannot go on from, or if it is int64 that the runner has clamped to 32 bits. `start` is bound
/// to `inputs`.
void judge_each(const Model& model, const Storage& storage, ThreadPool& pool, reference::Interpreter start,
                const Arrays& inputs, const Tensors& shown, const Progress& progress,
                const std::function<bool(LocalFinding&)>& take);

}  // namespace isobit::check
