// State: a tensor that a context keeps from one run to the next.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "schedule/backend.hpp"

namespace isobit::engine {

/// The pairs of BuildOptions::state, in the order of their inputs. Throws unless the graph has them, and they fit.
std::vector<schedule::StatePair> find_state(const ir::Graph& graph, const std::map<std::string, std::string>& names);

inline bool updates_in_place(const schedule::Plan& plan, schedule::StatePair pair) {
  return plan.inputs[pair.input].buffer == plan.outputs[pair.output].buffer;
}

/// It lies in the back end's memory, and moves only when its shape changes.
class StateTensor {
 public:
  explicit StateTensor(const schedule::Backend& backend) : backend_(backend) {}

  /// Whether it has no value yet, and so no shape.
  [[nodiscard]] bool is_blank() const { return is_blank_; }
  [[nodiscard]] const Tensor& value() const { return value_; }
  void reset() { is_blank_ = true; }
  /// Takes the type and the shape of `like`. Returns the value.
  const Tensor& fill_with_zeros(const Tensor& like, Stream stream);
  /// Points `next`, which has its type and shape, at memory in which a run can compute the next value.
  void place_next(Tensor& next);
  /// From any memory. What a run has left in the right place is not copied.
  void assign(const Tensor& source, Stream stream);

 private:
  void place(Tensor& tensor, Tensor& memory) const;

  const schedule::Backend& backend_;
  /// Bytes: those of the value, and those for the next.
  Tensor memory_, spare_;
  Tensor value_;
  bool is_blank_ = true;
};

}  // namespace isobit::engine
