#include "check/checker.hpp"

#include <utility>

#include "base/text.hpp"
#include "check/causes.hpp"
#include "check/difference.hpp"

namespace isobit::check {
namespace {

using ir::Id;

/// Beyond this relative error, no lower precision is worth trying as an explanation.
constexpr double kLargestExplainedError = 0.25;

std::vector<Id> ids_of(std::span<const ir::Port> ports) {
  std::vector<Id> ids;
  for (const ir::Port& port : ports) ids.push_back(port.id);
  return ids;
}

std::map<Id, Given> given_inputs(const ir::Graph& graph, const Arrays& inputs) {
  std::map<Id, Given> given;
  for (std::size_t i = 0; i < inputs.size(); ++i) given[graph.inputs[i].id] = {inputs[i]};
  return given;
}

Verdict worst_of(const std::vector<TensorFinding>& findings) {
  Verdict worst = Verdict::rounding;
  for (const TensorFinding& finding : findings) {
    if (finding.judgement) worst = std::max(worst, finding.judgement->verdict);
  }
  return worst;
}

/// Orders tensors by how much they deserve the picture. Of those that are not rounding, the first gets it.
double interest_of(const Judgement& judgement, bool overflow_matters) {
  if (judgement.verdict == Verdict::wrong) return 3;
  return judgement.verdict == Verdict::overflow && overflow_matters ? 2 : judgement.score;
}

/// Takes the standardised errors out of a judgement, and draws them if they are the most interesting so far.
void take_picture(const std::string& name, Judgement& judgement, double interest, double& highest, Findings& findings) {
  const std::vector<float> errors = std::exchange(judgement.standardised, {});
  if (interest <= highest) return;
  highest = interest;
  findings.picture = draw(name, judgement.expected_shape, errors);
}

/// Whether each wrong output depends on an inner tensor that was seen to overflow.
bool all_follow_an_overflow(const Model& model, const Findings& findings) {
  const ir::Graph& graph = model.graph();
  std::vector<bool> follows(graph.nodes.size());
  std::map<std::string, Id> ids;
  for (const ir::Port& port : model.tensors()) ids[port.name] = port.id;
  for (const TensorFinding& tensor : findings.tensors) {
    if (tensor.judgement && tensor.judgement->verdict == Verdict::overflow) follows[ids.at(tensor.name)] = true;
  }
  for (Id id = 0; id < graph.size(); ++id)
    follows[id] =
        follows[id] || std::ranges::any_of(graph[id].inputs, [&](Id input) -> bool { return follows[input]; });
  return std::ranges::all_of(findings.outputs, [&](const TensorFinding& output) {
    return output.judgement->verdict != Verdict::wrong || follows[ids.at(output.name)];
  });
}

bool is_one_node(const ir::Graph& graph) {
  std::set<int> origins;
  for (const ir::Node& node : graph.nodes) {
    if (!node.inputs.empty()) origins.insert(node.origin);
  }
  return origins.size() == 1;
}

bool fits_float16(const Tensor& tensor) {
  for (std::int64_t i = 0, count = tensor.elements(); i < count; ++i) {
    if (kFloat16.nearest(real_at(tensor, i)) != real_at(tensor, i)) return false;
  }
  return is_float(tensor.dtype);
}

/// The declarations that allow more than `declared`, the likeliest first. `suspect` is a tensor that is wrong.
std::vector<Numerics> looser_than(Numerics declared, const ir::Graph& graph, const Tensor& suspect) {
  const auto has = [&](const auto& test) { return std::ranges::any_of(graph.nodes, test); };
  const bool lowered = declared.precision == Precision::fp16 || declared.precision == Precision::bf16;
  const bool has_float32 = has([](const ir::Node& node) { return node.dtype == DType::f32; });
  std::vector<Numerics> looser;
  if (declared.accumulation == Accumulation::fp32) {
    if (!lowered && has([](const ir::Node& node) { return is_product(node) && node.dtype == DType::f32; }))
      looser.push_back({declared.precision, Accumulation::tf32});
    if (has([&](const ir::Node& node) { return is_product(node) && (lowered || is_half(node.dtype)); }))
      looser.push_back({declared.precision, Accumulation::fp16});
  }
  // Float16 and TF32 give errors of one size, but only float16 leaves the last bits empty.
  if (has_float32 && !lowered)
    looser.insert(fits_float16(suspect) ? looser.begin() : looser.end(), {Precision::fp16, Accumulation::fp32});
  return looser;
}

}  // namespace

/// The ensemble of the whole model under one declaration.
struct Checker::Whole {
  Whole(Checker& checker, Numerics numerics)
      : storage(checker.model_->graph(), numerics),
        trace(checker.model_->graph()),
        ensemble(storage, checker.pool_, checker.bound_,
                 region_of(checker.bound_, ids_of(checker.model_->own_outputs()), [](Id) { return false; }),
                 given_inputs(checker.model_->graph(), checker.inputs_), &trace) {}

  Storage storage;
  Trace trace;
  Ensemble ensemble;
};

Checker::Checker(std::shared_ptr<const Model> model, const Tensors& inputs, int threads)
    : model_(std::move(model)), pool_(threads), bound_(model_->graph()) {
  const std::vector<ir::Port>& ports = model_->graph().inputs;
  const auto names = [&] { return join(ports, ", ", [](const ir::Port& port) { return port.name; }); };
  for (const auto& [name, tensor] : inputs) {
    if (std::ranges::count(ports, name, &ir::Port::name) == 0)
      fail("'{}' is not an input. Use the model's inputs: {}.", name, names());
  }
  const IeeeMode ieee;
  for (const ir::Port& port : ports) {
    if (!inputs.contains(port.name))
      fail("input '{}' is missing. Pass all of the model's inputs: {}.", port.name, names());
    inputs_.push_back(reference::to_array(inputs.at(port.name)));
  }
  bound_.bind(inputs_);
}

Checker::~Checker() = default;

Checker::Whole& Checker::whole(Numerics numerics) {
  const auto found = wholes_.find(numerics);
  if (found != wholes_.end()) return *found->second;
  return *wholes_.emplace(numerics, std::make_unique<Whole>(*this, numerics)).first->second;
}

Tensors Checker::truth(Numerics numerics) {
  const Ensemble& ensemble = whole(numerics).ensemble;
  Tensors truths;
  for (std::size_t i = 0; i < model_->own_outputs().size(); ++i) {
    const Array& truth = ensemble[i].truth;
    truths[model_->own_outputs()[i].name] =
        reference::to_tensor(truth, is_float(truth.dtype) ? DType::f64 : truth.dtype);
  }
  return truths;
}

/// Without a trace it ends at the first tensor that is wrong.
void Checker::judge_inside(const Candidate& candidate, Numerics numerics, const Trace* trace, const Progress& progress,
                           Findings& findings) {
  const ir::Graph& graph = model_->graph();
  std::map<std::string, std::size_t> places;
  for (const ir::Port& port : model_->tensors()) {
    places[port.name] = findings.tensors.size();
    findings.tensors.push_back({.name = port.name,
                                .node = model_->producer(port),
                                .accumulated_expected_error = trace != nullptr ? trace->expected_error(port.id) : 0});
  }
  const Tensors& shown = candidate.shown.empty() && is_one_node(graph) ? candidate.outputs : candidate.shown;
  if (shown.empty()) return;
  const Verdict of_outputs = worst_of(findings.outputs);
  // An output that is not rounding keeps the picture, unless an inner tensor is no better.
  double highest = trace == nullptr ? HUGE_VAL : of_outputs == Verdict::rounding ? 0 : 1;
  judge_each(*model_, Storage(graph, numerics), pool_, bound_, inputs_, shown, progress, [&](LocalFinding& local) {
    const std::size_t place = places.at(local.tensor.name);
    const bool is_culprit = !findings.culprit && local.judgement.verdict == Verdict::wrong;
    take_picture(local.tensor.name, local.judgement, interest_of(local.judgement, of_outputs != Verdict::rounding),
                 highest, findings);
    if (is_culprit) findings.culprit = place;
    TensorFinding& finding = findings.tensors[place];
    finding.judgement = std::move(local.judgement);
    // An Identity is not to blame for the node before it, if that one's own tensor is not shown.
    const int origin = graph[local.tensor.id].origin;
    if (!local.is_repeat && origin >= 0 && !graph[local.tensor.id].inputs.empty()) finding.node = graph.origins[origin];
    finding.nodes = std::max<std::size_t>(local.origins.size(), 1);
    if (trace != nullptr) finding.accumulated_error = trace->error_of(local.tensor.id, local.value);
    return trace != nullptr || !is_culprit;
  });
}

void Checker::judge_outputs(const Candidate& candidate, Ensemble& ensemble, bool brief, const Progress& progress,
                            Findings& findings) {
  double highest = -1;
  for (std::size_t i = 0; i < model_->own_outputs().size(); ++i) {
    const ir::Port& port = model_->own_outputs()[i];
    const auto given = candidate.outputs.find(port.name);
    if (given == candidate.outputs.end()) continue;
    Judgement judgement = judge(ensemble, i, as_cells_of(model_->graph()[port.id].dtype, given->second), progress);
    if (!brief && judgement.verdict == Verdict::rounding && judgement.detectable_once > 0) {
      ensemble.find_near_ties(i, progress);
      set_limits(ensemble[i], judgement);
    }
    take_picture(port.name, judgement, interest_of(judgement, true), highest, findings);
    findings.outputs.push_back({.name = port.name, .node = model_->producer(port), .judgement = std::move(judgement)});
    const auto shown = candidate.shown.find(port.name);
    if (shown != candidate.shown.end() && !have_same_bits(shown->second, given->second))
      findings.showing_changes_result = true;
  }
}

Findings Checker::judge_all(const Candidate& candidate, Numerics numerics, bool brief, const Progress& progress) {
  const IeeeMode ieee;
  Findings findings;
  if (brief) judge_inside(candidate, numerics, nullptr, progress, findings);
  if (findings.culprit) {
    findings.verdict = Verdict::wrong;
    return findings;
  }
  if (progress) progress("computing the reference", 0, 1);
  Whole& all = whole(numerics);
  if (!brief) all.ensemble.find_deviations(progress);
  judge_outputs(candidate, all.ensemble, brief, progress, findings);
  if (!brief) judge_inside(candidate, numerics, &all.trace, progress, findings);

  const bool sees_every_output = std::ranges::all_of(findings.outputs, [&](const TensorFinding& output) {
    const auto inner = std::ranges::find(findings.tensors, output.name, &TensorFinding::name);
    return inner != findings.tensors.end() && inner->judgement;
  });
  findings.verdict = worst_of(findings.outputs);
  const Verdict inside = worst_of(findings.tensors);
  if (inside == Verdict::wrong || (findings.verdict == Verdict::wrong && all_follow_an_overflow(*model_, findings))) {
    findings.verdict = std::max(inside, Verdict::overflow);
  } else if (findings.verdict == Verdict::wrong && sees_every_output && !findings.showing_changes_result &&
             candidate.shown.size() > candidate.outputs.size() && all.ensemble.has_near_ties()) {
    // Every step to these very outputs is explained, so it took a side of a near tie that no probe took.
    findings.verdict = Verdict::rounding;
  }
  for (TensorFinding& output : findings.outputs)
    output.judgement->verdict = std::min(output.judgement->verdict, findings.verdict);
  return findings;
}

std::optional<Numerics> Checker::find_explanation(const Candidate& candidate, const Findings& findings,
                                                  const Progress& progress) {
  for (const auto* list : {&findings.outputs, &findings.tensors}) {
    for (const TensorFinding& finding : *list) {
      const std::optional<Judgement>& judgement = finding.judgement;
      if (judgement && (std::isinf(judgement->score) || judgement->error > kLargestExplainedError)) return std::nullopt;
    }
  }
  const Progress relabelled = [&](std::string_view, int done, int total) {
    if (progress) progress("trying lower precisions", done, total);
  };
  const std::string& name = findings.picture.tensor;
  const Tensor& suspect = candidate.shown.contains(name) ? candidate.shown.at(name) : candidate.outputs.at(name);
  for (const Numerics numerics : looser_than(candidate.numerics, model_->graph(), suspect)) {
    if (judge_all(candidate, numerics, true, relabelled).verdict != Verdict::wrong) return numerics;
  }
  return std::nullopt;
}

Findings Checker::check_briefly(const Candidate& candidate, const Progress& progress) {
  return judge_all(candidate, candidate.numerics, true, progress);
}

Findings Checker::check(const Candidate& candidate, const Progress& progress) {
  Findings findings = judge_all(candidate, candidate.numerics, false, progress);
  const Whole& all = whole(candidate.numerics);
  if (findings.verdict == Verdict::rounding) {
    explain_rounding(model_->graph(), all.trace.contributions(ids_of(model_->own_outputs())), findings);
  } else {
    explain_overflow(model_->graph(), all.storage, all.ensemble.excesses(), findings);
  }
  if (findings.verdict == Verdict::wrong) findings.explanation = find_explanation(candidate, findings, progress);
  return findings;
}

}  // namespace isobit::check
