#include "check/ensemble.hpp"

#include <array>
#include <numeric>

#include "base/text.hpp"
#include "check/overflow.hpp"

namespace isobit::check {
namespace {

using ir::Id;
using ir::Op;
using reference::cell_of;
using reference::Interpreter;
using reference::real_of;

/// The standard deviation of a rounding, in ulps.
constexpr double kRounding = 0.2886751345948129;
/// How many times too small an element's own deviation may be found.
constexpr double kRoughness = 3;
/// Activations are clamped to small whole numbers, up to ReLU6's.
constexpr double kLargestBound = 6;
constexpr int kProbesAtOnce = 24;
constexpr int kMostProbes = 72;
/// Large errors take the other side of nearly every near tie, and small ones let a small jump stand out.
constexpr std::array<double, 2> kProbeGains{8, 2};
/// More deviations than smooth errors reach.
constexpr double kJump = 5;
static_assert(Ensemble::kProbeReach == kJump * kProbeGains[0]);

bool may_jump(const ir::Graph& graph, Id id) {
  return (decides(graph, id) && !graph[id].is(ir::Fn::is_nan)) || graph[id].is(ir::Fn::rem);
}

/// Suppression rounds each overlap before it compares it, which is as if the threshold had moved.
Arrays with_inner_errors(const Noise& noise, const ir::Graph& graph, Id id, Arrays operands) {
  constexpr int kOverlapThreshold = 3;
  if (graph[id].op == Op::suppress) {
    operands[kOverlapThreshold] =
        noise.read(graph, graph[id].inputs[kOverlapThreshold], operands[kOverlapThreshold], false);
  }
  return operands;
}

/// Whether a float can decide anything in the node or in its bodies.
bool decides_on_floats(const ir::Graph& graph, Id id) {
  for (const auto& body : graph[id].bodies) {
    for (Id inner = 0; inner < body->size(); ++inner) {
      if (decides_on_floats(*body, inner)) return true;
    }
  }
  return graph[id].op != Op::result && may_jump(graph, id) && is_float(graph[graph[id].inputs.back()].dtype);
}

bool shows_near_ties(const Expectation& expected) {
  return expected.fewest != expected.most || std::count(expected.near_tie.begin(), expected.near_tie.end(), true) != 0;
}

Expectation expect_one_rounding(const Array& truth, const Format& format) {
  Expectation expected{.truth = truth, .format = format, .fewest = truth.elements(), .most = truth.elements()};
  expected.fragile.resize(truth.elements());
  expected.near_tie.resize(truth.elements());
  if (!is_float(truth.dtype)) return expected;
  expected.deviation.resize(truth.elements());
  // Many kernels flush what is subnormal in float32.
  const double flushed = std::min(format.least_normal, kFloat32.least_normal);
  std::transform(truth.cells, truth.cells + truth.elements(), expected.deviation.begin(), [&](reference::Cell cell) {
    return std::max(kRounding * format.ulp(std::isfinite(real_of(cell)) ? real_of(cell) : 0), flushed);
  });
  return expected;
}

/// The sums over an ensemble's runs for one target.
struct Moments {
  std::vector<double> squares;
  std::vector<double> norms{};

  void add(const Array& run, Expectation& expected) {
    double sum = 0;
    for (std::size_t i = 0; i < squares.size(); ++i) {
      const double value = real_of(run.cells[i]), truth = real_of(expected.truth.cells[i]);
      if (std::isfinite(value - truth)) {
        squares[i] += (value - truth) * (value - truth);
        sum += (value - truth) * (value - truth);
      } else if (std::isfinite(value) != std::isfinite(truth)) {
        expected.fragile[i] = true;
      }
    }
    norms.push_back(std::sqrt(sum));
  }

  /// An element's own estimate is rough, so it is raised towards the tensor's median, but not so far that small columns
  /// hide beside large ones. At the bound of a clamp, such as a ReLU's 0, it says nothing, and the median stands in.
  void finish(Expectation& expected) const {
    if (norms.empty()) return;
    const auto runs = static_cast<double>(norms.size());
    std::vector<double> moved;
    std::ranges::copy_if(squares, std::back_inserter(moved), [](double sum) { return sum > 0; });
    if (moved.empty()) return;
    const auto median = moved.begin() + (std::ssize(moved) - 1) / 2;
    std::ranges::nth_element(moved, median);
    for (std::size_t i = 0; i < squares.size(); ++i) {
      const double own = std::max(expected.deviation[i], std::sqrt(squares[i] / runs));
      const double typical = std::sqrt(*median / runs), truth = real_of(expected.truth.cells[i]);
      const bool may_be_clamped = truth == std::trunc(truth) && std::abs(truth) <= kLargestBound;
      expected.deviation[i] = std::max(own, may_be_clamped ? typical : std::min(typical, kRoughness * own));
    }
    const double mean = std::accumulate(norms.begin(), norms.end(), 0.0) / runs;
    const double mean_square = std::inner_product(norms.begin(), norms.end(), norms.begin(), 0.0) / runs;
    if (std::isfinite(mean_square)) expected.variation = std::sqrt(std::max(mean_square / (mean * mean) - 1, 0.0));
  }
};

void note_jumps(const Array& probe, double gain, Expectation& expected) {
  const Array& truth = expected.truth;
  if (expected.roster) expected.roster->note(probe, expected.deviation, kJump * gain, gain < kProbeGains[0]);
  expected.fewest = std::min(expected.fewest, probe.elements());
  expected.most = std::max(expected.most, probe.elements());
  for_each_common(truth, probe, [&](std::int64_t i, std::int64_t j) {
    if (truth.cells[i] == probe.cells[j]) return;
    const auto number = [&](reference::Cell cell) {
      return is_float(truth.dtype) ? real_of(cell) : static_cast<double>(cell);
    };
    const double from = number(truth.cells[i]), to = number(probe.cells[j]), jump = std::abs(to - from);
    if (is_float(truth.dtype) && !(std::isfinite(jump) && jump > kJump * gain * expected.deviation[i])) return;
    expected.near_tie[i] = true;
    expected.lowest = std::min({expected.lowest, from, to});
    expected.highest = std::max({expected.highest, from, to});
    expected.largest_jump = std::max(expected.largest_jump, jump);
  });
}

}  // namespace

void for_each_common(const Array& a, const Array& b, const std::function<void(std::int64_t, std::int64_t)>& visit) {
  Arrays views{a, b};
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis)
    views[0].shape[axis] = views[1].shape[axis] = std::min(a.shape[axis], b.shape[axis]);
  reference::for_each_run(views, [&](reference::Cell* const* first, const std::int64_t* steps, std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i)
      visit(first[0] - a.cells + i * steps[0], first[1] - b.cells + i * steps[1]);
  });
}

Ensemble::Ensemble(const Storage& storage, ThreadPool& pool, Interpreter start, Region region,
                   std::map<Id, Given> given, Trace* trace)
    : storage_(storage),
      pool_(pool),
      start_(start),
      finished_(std::move(start)),
      region_(std::move(region)),
      given_(std::move(given)),
      trace_(trace) {
  const std::size_t count = region_.targets.size();
  std::vector<std::optional<Ranking>> rankings;
  for (std::size_t i = 0; i < count; ++i) {
    rankings.push_back(ranking_of(start_.graph(), region_, region_.targets[i]));
    if (rankings[i]) region_.targets.push_back(rankings[i]->keys);
  }
  find_truth();
  for (std::size_t i = 0, keys = count; i < count; ++i) {
    Expectation& expected = expectations_[i];
    if (rankings[i]) expected.keys = keys++;
    expected.ranking = rankings[i];
    if (const std::optional<std::size_t> axis = found_axis(region_.targets[i]))
      expected.roster.emplace(expected.truth, *axis);
  }
}

/// The one axis whose size the region finds.
std::optional<std::size_t> Ensemble::found_axis(Id id) const {
  const Shape& shape = start_.graph()[id].shape;
  std::set<std::size_t> axes;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis].for_each_variable([&](const Atom& symbol) {
      if (!start_.knows(symbol.id)) axes.insert(axis);
    });
  }
  return axes.size() == 1 ? std::optional(*axes.begin()) : std::nullopt;
}

bool Ensemble::has_decisions() const {
  const ir::Graph& graph = start_.graph();
  return region_.any_computed([&](Id id) { return may_jump(graph, id) || graph[id].op == Op::control; });
}

bool Ensemble::has_near_ties() const { return has_decisions() && std::ranges::any_of(expectations_, shows_near_ties); }

/// The errors of a product's operands can be folded into its spread if they are only their own roundings, and if no
/// later sum would show that many results share the error of one weight.
bool Ensemble::can_reuse(Id product) const {
  const ir::Graph& graph = start_.graph();
  if (trace_ != nullptr) return false;
  if (region_.any_computed([&](Id id) { return graph[id].op == Op::reduce && graph[id].fn == ir::Fn::add; }))
    return false;
  const Region operands = region_of(finished_, graph[product].inputs, [&](Id id) { return given_.contains(id); });
  return !operands.any_computed([&](Id id) { return graph[id].op != Op::constant && storage_.rounds(graph, id); });
}

void Ensemble::find_truth() {
  const ir::Graph& graph = start_.graph();
  const auto observe = [&](Id id, const Array& value, const Arrays& operands, bool stored) {
    if (trace_ != nullptr) trace_->set_truth(id, value);
    const double peak = stored ? overflow_peak(graph[id], storage_.format(graph, id), value, operands) : 0;
    if (peak > 0) excesses_.push_back({id, peak});
  };
  const auto read = [&](Id id) {
    const Array& value = given_.at(id).value;
    observe(id, value, {}, is_float(value.dtype));
    for (const reference::Cell cell : std::span(value.cells, is_float(value.dtype) ? value.elements() : 0)) {
      non_finite_ = non_finite_ || !std::isfinite(real_of(cell));
      nan_ = nan_ || (graph[id].op != Op::input && std::isnan(real_of(cell)));
    }
    return value;
  };
  Id control = -1;
  const auto step = [&](Interpreter& interpreter, Id id, const Arrays& operands) {
    const ir::Graph& own = interpreter.graph();
    if (&own == &graph) control = id;
    Array value = interpreter.compute(id, operands);
    if (&own != &graph) {
      ++steps_in_bodies_;
      const bool is_noted = !excesses_.empty() && excesses_.back().id == control;
      const bool looks = storage_.rounds(own, id) && !is_noted;
      const double peak = looks ? overflow_peak(own[id], storage_.format(own, id), value, operands) : 0;
      if (peak > 0) excesses_.push_back({control, peak});
      return value;
    }
    observe(id, value, operands, storage_.rounds(graph, id));
    const bool reused = is_product(graph[id]) && can_reuse(id);
    if (reused || decides(graph, id)) kept_[id] = value;
    if (is_product(graph[id]))
      spreads_[id] = reference::to_tensor(*spread_of({interpreter, id, operands, value}, storage_, reused), DType::f32);
    return value;
  };
  const Arrays truths = evaluate(finished_, region_, read, step);
  for (std::size_t i = 0; i < truths.size(); ++i)
    expectations_.push_back(expect_one_rounding(truths[i], storage_.format(graph, region_.targets[i])));
}

/// With noise or an overflow, a loop that runs until its values settle may never do so.
void Ensemble::expect_an_end(std::int64_t steps_in_bodies) const {
  if (steps_in_bodies > 8 * steps_in_bodies_ + 4096) fail("a loop does not end");
}

Ensemble::Run Ensemble::run(const Noise& noise, const Region& region) const {
  const ir::Graph& graph = start_.graph();
  const bool traced = trace_ != nullptr && !noise.is_probe();
  Run result{.errors = traced ? trace_->no_errors() : Trace::Errors{}, .gain = noise.gain()};
  Interpreter interpreter = finished_;
  std::int64_t steps = 0;
  const auto step = [&](Interpreter& current, Id id, const Arrays& operands) {
    const bool is_outer = &current.graph() == &graph;
    if (!is_outer) expect_an_end(++steps);
    if (noise.is_probe()) current.forget_sizes(id);
    Array value =
        current.compute(id, noise.is_probe() ? with_inner_errors(noise, current.graph(), id, operands) : operands);
    std::vector<double> before;
    if (storage_.rounds(current.graph(), id)) {
      if (traced && is_outer) before = Trace::sample(value);
      const auto known = is_outer ? spreads_.find(id) : spreads_.end();
      const std::optional<Array> spread = known != spreads_.end() && known->second.shape == value.shape
                                              ? reference::to_array(known->second)
                                              : spread_of({current, id, operands, value}, storage_);
      noise.perturb(current, id, value, spread ? &*spread : nullptr);
    }
    if (traced && is_outer) trace_->measure(id, before, value, result.errors);
    return value;
  };
  const auto read = [&](Id id) {
    if (const auto given = given_.find(id); given != given_.end()) {
      Array value = noise.read(graph, id, given->second.value, given->second.exact);
      if (traced) trace_->measure(id, Trace::sample(given->second.value), value, result.errors);
      return value;
    }
    if (!is_product(graph[id])) return kept_.at(id);
    Array value = copy_of(kept_.at(id));
    const Array spread = reference::to_array(spreads_.at(id));
    noise.perturb(interpreter, id, value, &spread);
    return value;
  };
  try {
    result.values = evaluate(interpreter, region, read, step);
  } catch (const Error&) {
    if (!depends_on_data(graph)) throw;
    return {};  // noise gave a tensor a size that the rest of the model cannot take
  }
  return result;
}

/// Runs are taken in their order, so that no result depends on the number of threads.
void Ensemble::run_all(int first, int count, bool is_probe, const Progress& progress,
                       const std::function<void(const Run&)>& take) {
  const ir::Graph& graph = start_.graph();
  std::vector<Id> targets = region_.targets;
  for (const Id id : region_.nodes) {
    const bool finds_sizes = !ir::symbols_defined_by(graph[id]).empty();
    // A trace wants the floats before a decision too.
    if (trace_ != nullptr && !is_probe && decides(graph, id) && graph[id].op != Op::result)
      targets.insert(targets.end(), graph[id].inputs.begin(), graph[id].inputs.end());
    if (is_probe && finds_sizes) targets.push_back(id);
  }
  const Region region = region_of(finished_, targets, [&](Id id) {
    return given_.contains(id) || (kept_.contains(id) && (!is_probe || is_product(graph[id])));
  });
  for (int done = 0; done < count; done += pool_.size()) {
    if (progress) progress(is_probe ? "looking for near ties" : "simulating rounding", done, count);
    std::vector<Run> runs(std::min(pool_.size(), count - done));
    pool_.run(std::ssize(runs), [&](std::int64_t i, int) {
      const std::int64_t number = first + done + i;
      const Noise::Kind kind = is_probe          ? Noise::Kind::probe
                               : number % 2 == 1 ? Noise::Kind::nearest
                                                 : Noise::Kind::random;
      runs[i] = run(Noise(storage_, mix(number, 1), kind, is_probe ? kProbeGains.at(number % 2) : 1), region);
    });
    for (const Run& finished : runs) {
      if (!finished.values.empty()) take(finished);
    }
  }
  if (progress) progress(is_probe ? "looking for near ties" : "simulating rounding", count, count);
}

void Ensemble::find_deviations(const Progress& progress) {
  if (has_deviations_) return;
  std::vector<Moments> moments;
  moments.reserve(expectations_.size());
  for (const Expectation& expected : expectations_) moments.push_back({std::vector<double>(expected.deviation.size())});
  run_all(0, kRuns, false, progress, [&](const Run& finished) {
    if (trace_ != nullptr) trace_->add(finished.errors);
    for (std::size_t i = 0; i < moments.size(); ++i) moments[i].add(finished.values[i], expectations_[i]);
  });
  for (std::size_t i = 0; i < moments.size(); ++i) moments[i].finish(expectations_[i]);
  has_deviations_ = true;
}

bool Ensemble::probe(const Progress& progress) {
  if (probes_ == kMostProbes) return false;
  find_deviations(progress);
  run_all(kRuns + probes_, kProbesAtOnce, true, progress, [&](const Run& finished) {
    for (std::size_t i = 0; i < expectations_.size(); ++i)
      note_jumps(finished.values[i], finished.gain, expectations_[i]);
  });
  probes_ += kProbesAtOnce;
  return true;
}

void Ensemble::find_near_ties(std::size_t target, const Progress& progress) {
  const ir::Graph& graph = start_.graph();
  find_deviations(progress);
  const auto is_inexact = [&](Id id) { return trace_->expected_error(id) > 0; };
  const bool can_have_any =
      region_of(start_, {region_.targets[target]}, [](Id) { return false; }).any_computed([&](Id id) {
        return decides_on_floats(graph, id) &&
               (graph[id].op == Op::control || std::ranges::any_of(graph[id].inputs, is_inexact));
      });
  if (!can_have_any) return;
  while ((probes_ == 0 || shows_near_ties(expectations_[target])) && probe(progress)) {
  }
}

const std::vector<Arrays>& Ensemble::overflowed() {
  if (excesses_.empty() || !overflowed_.empty()) return overflowed_;
  const ir::Graph& graph = start_.graph();
  // Converters clamp constants, and some kernels clamp results too.
  enum class Clamped : std::uint8_t { nothing, constants, everything };
  for (const Clamped clamped : {Clamped::nothing, Clamped::constants, Clamped::everything}) {
    const auto limit = [&](const ir::Graph& own, Id id, const Array& x, const Arrays& operands) {
      const Format format = storage_.format(own, id);
      const bool clamps =
          clamped == Clamped::everything || (clamped == Clamped::constants && own[id].op == Op::constant);
      for_each_overflow(own[id], format, x, operands, [&](reference::Cell& cell) {
        cell = cell_of(std::copysign(clamps ? format.largest : HUGE_VAL, real_of(cell)));
      });
      return x;
    };
    const auto read = [&](Id id) {
      const Array& value = given_.at(id).value;
      return is_float(value.dtype) ? limit(graph, id, copy_of(value), {}) : value;
    };
    std::int64_t steps = 0;
    const auto step = [&](Interpreter& current, Id id, const Arrays& operands) {
      if (&current.graph() != &graph) expect_an_end(++steps);
      const Array value = current.compute(id, operands);
      return storage_.rounds(current.graph(), id) ? limit(current.graph(), id, value, operands) : value;
    };
    Interpreter interpreter = start_;
    try {
      overflowed_.push_back(evaluate(interpreter, region_, read, step));
    } catch (const Error&) {
      if (!depends_on_data(graph)) throw;  // otherwise such an implementation would have given no result
    }
  }
  return overflowed_;
}

}  // namespace isobit::check
