#include "check/localise.hpp"

#include <deque>
#include <limits>

#include "check/difference.hpp"
#include "ir/builder.hpp"
#include "reference/primitives.hpp"

namespace isobit::check {
namespace {

using ir::Id;
using ir::Op;

/// Enough for a layer norm or an attention that is spelt in small operators.
constexpr int kLongestFusion = 12;

/// OpenVINO and TensorRT hold int64 in 32 bits, and clamp numbers such as the end of an open-ended Slice.
bool is_clamped_to_int32(const Array& value, const Array& truth) {
  using Limits = std::numeric_limits<std::int32_t>;
  const auto clamped = [](reference::Cell cell) {
    return std::clamp<reference::Cell>(cell, Limits::min(), Limits::max());
  };
  return truth.dtype == DType::i64 && value.shape == truth.shape &&
         std::ranges::equal(std::span(value.cells, value.elements()), std::span(truth.cells, truth.elements()), {}, {},
                            clamped);
}

class Walk {
 public:
  Walk(const ir::Graph& graph, const Storage& storage, ThreadPool& pool, reference::Interpreter start,
       const Arrays& inputs)
      : graph_(graph), storage_(storage), pool_(pool), interpreter_(std::move(start)), inputs_(inputs) {}

  std::optional<LocalFinding> visit(const ir::Port& port, const Tensor& tensor, const Array& value) {
    const auto earlier = shown_.find(port.id);
    const bool is_repeat = earlier != shown_.end();
    if (is_repeat && have_same_bits(tensor, *earlier->second.tensor))
      return LocalFinding{port, value, {.expected_shape = value.shape}, {}, true};
    std::optional<Ensemble> own = ensemble_of(port.id, {});
    if (!own) return std::nullopt;
    LocalFinding finding{port, value, judge(*own, 0, value), {}, is_repeat};
    for (const Id id : own->region().nodes) {
      if (!own->region().given.contains(id) && !graph_[id].inputs.empty()) finding.origins.insert(graph_[id].origin);
    }
    if (finding.judgement.verdict == Verdict::wrong) {
      // Its readers are judged from the true value, and so are wrong if the clamp matters.
      if (is_clamped_to_int32(value, (*own)[0].truth)) return std::nullopt;
      const std::set<Id> fused = fusable_with(port.id);
      if (std::optional<Ensemble> wider = fused.empty() ? std::nullopt : ensemble_of(port.id, fused)) {
        Judgement second = judge(*wider, 0, value);
        second.exact = false;
        if (second.verdict != Verdict::wrong) finding.judgement = std::move(second);
      }
    }
    const bool exact = finding.judgement.exact && std::ranges::all_of(own->region().given, [&](Id id) {
                         return graph_[id].op == Op::input || !is_float(graph_[id].dtype) || shown_.at(id).exact;
                       });
    if (!graph_[port.id].inputs.empty()) shown_.try_emplace(port.id, Shown{&tensor, exact});
    interpreter_ = own->finished();
    if (value.shape != finding.judgement.expected_shape) {
      if (finding.judgement.verdict != Verdict::wrong) take_over_count(own->region(), port.id, value.shape);
      misshapen_ = true;
    }
    return finding;
  }

 private:
  struct Shown {
    const Tensor* tensor;
    bool exact;
  };

  /// Where a near tie has changed the length of a list, the tensors after it are judged at the runner's length.
  void take_over_count(const Region& region, Id id, const Ints& shape) {
    for (const Id measure : region.nodes) {
      for (const std::int64_t size : graph_[measure].op == Op::measure ? shape : Ints()) {
        reference::Interpreter trial = interpreter_;
        try {
          trial.compute(measure, {Array::filled(DType::i64, {}, size)});
        } catch (const Error&) {
          continue;  // the model allows no such count
        }
        if (trial.shape_of(id) != shape) continue;
        interpreter_ = std::move(trial);
        return;
      }
    }
  }

  std::optional<Ensemble> ensemble_of(Id target, const std::set<Id>& ignored) {
    Region region = region_of(interpreter_, {target},
                              [&](Id id) { return id != target && shown_.contains(id) && !ignored.contains(id); });
    std::map<Id, Given> given;
    for (const Id id : region.given) {
      const ir::Node& node = graph_[id];
      given[id] = node.op == Op::input ? Given{inputs_[node.as<ir::attr::Position>().index]}
                                       : Given{as_cells_of(node.dtype, *shown_.at(id).tensor), shown_.at(id).exact};
    }
    try {
      return std::make_optional<Ensemble>(storage_, pool_, interpreter_, std::move(region), std::move(given));
    } catch (const Error&) {
      if (!misshapen_ && !depends_on_data(graph_)) throw;
      return std::nullopt;
    }
  }

  /// A runner that fuses nodes may compute their inner tensors on the side, only to show them. These are the shown
  /// tensors that `target` may not have been computed from: those since the last product, or since attention's first.
  [[nodiscard]] std::set<Id> fusable_with(Id target) const {
    std::set<Id> fused, seen;
    std::deque<std::pair<Id, int>> pending{{target, 0}};
    for (; !pending.empty(); pending.pop_front()) {
      auto [id, depth] = pending.front();
      const ir::Node& node = graph_[id];
      if (!is_float(node.dtype) || !seen.insert(id).second) continue;
      if (id != target && shown_.contains(id)) {
        if (++depth > kLongestFusion) continue;
        fused.insert(id);
      }
      if (!is_product(node)) {
        for (const Id input : node.inputs) pending.emplace_back(input, depth);
      } else if (reads_softmax(node)) {
        pending.emplace_back(node.inputs[0], depth);
      }
    }
    return fused;
  }

  [[nodiscard]] bool reads_softmax(const ir::Node& product) const {
    Id id = ir::base_of(graph_, product.inputs[0]);
    while (graph_[id].is(ir::Fn::cast) || graph_[id].is(ir::Fn::select))
      id = ir::base_of(graph_, graph_[id].inputs.back());
    return graph_[id].op == Op::softmax;
  }

  const ir::Graph& graph_;
  const Storage& storage_;
  ThreadPool& pool_;
  reference::Interpreter interpreter_;
  const Arrays& inputs_;
  std::map<Id, Shown> shown_;
  bool misshapen_ = false;
};

}  // namespace

Array as_cells_of(DType dtype, const Tensor& tensor) {
  Array array = reference::to_array(tensor);
  if (is_float(dtype) != is_float(tensor.dtype)) {
    array = reference::map(ir::Fn::cast, {array}, dtype);
    // A fraction equals no integer.
    for (std::int64_t i = 0, count = is_float(dtype) ? 0 : array.elements(); i < count; ++i) {
      if (real_at(tensor, i) != static_cast<double>(array.cells[i]))
        array.cells[i] = std::numeric_limits<reference::Cell>::min() + 1;
    }
  }
  array.dtype = dtype;
  return array;
}

void judge_each(const Model& model, const Storage& storage, ThreadPool& pool, reference::Interpreter start,
                const Arrays& inputs, const Tensors& shown, const Progress& progress,
                const std::function<bool(LocalFinding&)>& take) {
  Walk walk(model.graph(), storage, pool, std::move(start), inputs);
  const auto total = static_cast<int>(model.tensors().size());
  int done = 0;
  for (const ir::Port& port : model.tensors()) {
    if (progress) progress("checking node by node", done++, total);
    const auto found = shown.find(port.name);
    if (found == shown.end()) continue;
    const Array value = as_cells_of(model.graph()[port.id].dtype, found->second);
    std::optional<LocalFinding> finding = walk.visit(port, found->second, value);
    if (finding && !take(*finding)) break;
  }
  if (progress) progress("checking node by node", total, total);
}

}  // namespace isobit::check
