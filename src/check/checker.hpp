// Says whether a result is rounding, overflow or wrong, and where. docs/check.md describes the method.
#pragma once

#include "check/localise.hpp"
#include "check/picture.hpp"

namespace isobit::check {

struct Candidate {
  /// Any of the model's own outputs.
  Tensors outputs{};
  /// Any named tensors, all from one run, which need not be that of `outputs`.
  Tensors shown{};
  Numerics numerics{};
};

struct TensorFinding {
  std::string name;
  ir::Origin node;
  /// Without its standardised errors.
  std::optional<Judgement> judgement{};
  /// Relative L2 errors since the model's inputs, on a sample: the candidate's, if it shows one, and an honest one.
  std::optional<double> accumulated_error{};
  double accumulated_expected_error = 0;
  /// The nodes that the judgement covers: more than one if the tensors between them are not shown.
  std::size_t nodes = 1;
};

/// A node that errors come from. It has a share of the outputs' squared error, or a peak beyond its format.
struct Cause {
  ir::Origin node;
  double share = 0, cancellation = 0, peak = 0;
};

struct Findings {
  Verdict verdict = Verdict::rounding;
  /// Each judged from the model's inputs.
  std::vector<TensorFinding> outputs{};
  /// The named tensors that a node computes, in order. Those that are shown are judged from the shown ones before.
  std::vector<TensorFinding> tensors{};
  /// The first of `tensors` that is wrong.
  std::optional<std::size_t> culprit{};
  /// The outputs among the shown tensors have other bits than the outputs.
  bool showing_changes_result = false;
  /// Another declaration under which nothing would be wrong.
  std::optional<Numerics> explanation{};
  std::vector<Cause> causes{};
  /// Values of keep_fp32 that may help, the smallest first. They have not been tried.
  std::vector<std::vector<std::string>> remedies{};
  /// Of the culprit, or of the first overflow, or else of the tensor with the highest score.
  Picture picture{};
};

/// One model on one set of inputs. It keeps the reference and its ensembles, so later candidates cost little.
class Checker {
 public:
  /// `threads` is 0 for all. No result depends on it.
  Checker(std::shared_ptr<const Model> model, const Tensors& inputs, int threads);
  ~Checker();

  [[nodiscard]] Findings check(const Candidate& candidate, const Progress& progress = {});
  /// Only the verdict, the outputs and the culprit. It ends at the first tensor that is wrong.
  [[nodiscard]] Findings check_briefly(const Candidate& candidate, const Progress& progress = {});
  /// The model's own outputs, with floats in float64. It is quickest after a check with these numerics.
  [[nodiscard]] Tensors truth(Numerics numerics);

 private:
  struct Whole;

  Whole& whole(Numerics numerics);
  Findings judge_all(const Candidate& candidate, Numerics numerics, bool brief, const Progress& progress);
  void judge_outputs(const Candidate& candidate, Ensemble& ensemble, bool brief, const Progress& progress,
                     Findings& findings);
  void judge_inside(const Candidate& candidate, Numerics numerics, const Trace* trace, const Progress& progress,
                    Findings& findings);
  std::optional<Numerics> find_explanation(const Candidate& candidate, const Findings& findings,
                                           const Progress& progress);

  std::shared_ptr<const Model> model_;
  ThreadPool pool_;
  Arrays inputs_;
  reference::Interpreter bound_;
  std::map<Numerics, std::unique_ptr<Whole>> wholes_;
};

}  // namespace isobit::check
