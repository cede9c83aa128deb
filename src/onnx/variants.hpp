// Finds a model's variants (see ir/variants.hpp) by reading it again with other answers to its questions about sizes.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::onnx {

/// The questions of one reading, in their order, and their answers. A question is a size that is 1 or 0.
class Questions {
 public:
  struct Asked {
    /// In the sizes of the model's inputs. Nothing if it depends on data, and so cannot choose a variant.
    std::optional<Expr> condition;
    bool answer;
    /// Whether some shape profile allows the other answer.
    bool is_open;
  };

  /// `profiles` has the bounds of the inputs' symbols. The first questions get the answers in `given`.
  Questions(std::vector<std::vector<Bounds>> profiles, std::vector<bool> given)
      : profiles_(std::move(profiles)), given_(std::move(given)) {}

  /// `outermost` is `condition` in the main graph's symbols, if it can be put in them. A new question gets the answer
  /// that large sizes have, if a profile allows it.
  bool ask(const Expr& condition, std::optional<Expr> outermost);
  [[nodiscard]] const std::vector<Asked>& asked() const { return asked_; }

 private:
  [[nodiscard]] bool may_be(const Expr& condition, bool answer) const;

  std::vector<std::vector<Bounds>> profiles_;
  std::vector<bool> given_;
  std::vector<Asked> asked_;
};

/// The graphs that `read` gives without an Error, with their guards; the one for large sizes is first. There are at
/// most 8. If there is none, it throws the first error.
std::vector<ir::Graph> find_variants(const std::vector<std::vector<Bounds>>& profiles,
                                     const std::function<ir::Graph(Questions&)>& read);

/// Puts guards before a graph's other requirements, which may be equal to them.
void add_guards(ir::Graph& graph, const std::vector<Expr>& nonnegative);

}  // namespace isobit::onnx
