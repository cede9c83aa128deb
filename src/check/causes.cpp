#include "check/causes.hpp"

namespace isobit::check {
namespace {

using ir::Id;

constexpr std::size_t kMostCauses = 5;
/// Removing less of the squared error than this is not worth a slower engine.
constexpr double kWorthwhileShare = 0.5;

void add_remedy(const ir::Graph& graph, const std::set<int>& origins, Findings& findings) {
  std::vector<std::string> names;
  for (const int origin : origins) {
    if (origin >= 0) names.push_back(graph.origins[origin].name);
  }
  if (!names.empty() && std::ranges::count(findings.remedies, names) == 0) findings.remedies.push_back(names);
}

}  // namespace

void explain_rounding(const ir::Graph& graph, const std::vector<Contribution>& contributions, Findings& findings) {
  std::set<int> sources;
  double share = 0;
  for (const Contribution& entry : std::span(contributions).first(std::min(contributions.size(), kMostCauses))) {
    findings.causes.push_back({graph.origins[entry.origin], entry.share, entry.cancellation});
    sources.insert(entry.sources.begin(), entry.sources.end());
    share += entry.share;
    if (share >= kWorthwhileShare && findings.remedies.size() < 2) add_remedy(graph, sources, findings);
  }
}

void explain_overflow(const ir::Graph& graph, const Storage& storage, const std::vector<Excess>& excesses,
                      Findings& findings) {
  std::vector<double> peaks(graph.nodes.size());
  for (const Excess& excess : excesses) peaks[excess.id] = excess.peak;
  std::map<int, double> sites;
  std::set<int> readers;
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (peaks[id] > 0 && !node.inputs.empty()) sites[node.origin] = std::max(sites[node.origin], peaks[id]);
    for (const Id input : node.inputs) {
      if (peaks[input] == 0) continue;
      if (is_float(node.dtype) && !storage.rounds(graph, id)) peaks[id] = std::max(peaks[id], peaks[input]);
      if (ir::is_view(node.op)) continue;
      readers.insert(node.origin);
      // An input or a constant that is too large is charged to the node that reads it.
      if (graph[ir::base_of(graph, input)].inputs.empty())
        sites[node.origin] = std::max(sites[node.origin], peaks[input]);
    }
  }
  sites.erase(-1);

  std::set<std::string> seen;
  for (const TensorFinding& finding : findings.tensors) {
    if (finding.judgement && finding.judgement->verdict == Verdict::overflow) seen.insert(finding.node.name);
  }
  // The NaN of one overflow hides those after it, so a remedy may need the nodes that were not seen to overflow too.
  std::set<int> first, products, all;
  for (const auto& [origin, peak] : sites) {
    all.insert(origin);
    if (seen.contains(graph.origins[origin].name)) first.insert(origin);
  }
  if (first.empty()) first = all;
  for (const int origin : first) {
    if (findings.causes.size() < kMostCauses)
      findings.causes.push_back({.node = graph.origins[origin], .peak = sites[origin]});
  }
  if (findings.verdict != Verdict::overflow) return;
  for (const ir::Node& node : graph.nodes) {
    if (first.contains(node.origin) || (is_product(node) && all.contains(node.origin))) products.insert(node.origin);
  }
  readers.insert(all.begin(), all.end());
  for (const std::set<int>* origins : {&first, &products, &all, &readers}) add_remedy(graph, *origins, findings);
}

}  // namespace isobit::check
