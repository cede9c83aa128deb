// The variants of pointwise kernels and reductions.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/text.hpp"
#include "cuda/program_text.hpp"
#include "schedule/indexing.hpp"

namespace isobit::cuda {
namespace {

using schedule::Instruction;

/// The most lanes that divide an index's extent and fit one access of 16 bytes for the narrowest adjacent elements.
int widest_vector(const schedule::Kernel& kernel, int index) {
  std::size_t narrowest = 8;
  for (const Instruction& instruction : kernel.program) {
    if (instruction.slot >= 0 && instruction.offset.uses_index(index))
      narrowest = std::min(narrowest, size_of(instruction.dtype));
  }
  int lanes = std::min(8, static_cast<int>(16 / narrowest));
  while (!schedule::is_multiple(kernel.extents[index], lanes)) lanes /= 2;
  return lanes;
}

Variant pointwise(const Task& task, int lanes, int threads) {
  Source source(task);
  Shape extents = task.kernel.extents;
  extents.back() = ceildiv(extents.back(), lanes);
  const ProgramText program(source, schedule::stores_of(task.kernel), static_cast<int>(extents.size()) - 1, lanes);
  source.add_size("count", product(extents));
  source.add_method("void compute(Index number)", source.unflatten("number", extents) + program.whole());
  return source.finish("pointwise", {.threads = threads, .blocks = ceildiv(product(extents), threads)});
}

struct TeamShape {
  bool adjacent_positions;
  int lanes, team, threads;
};

constexpr std::int64_t kMostUnrolled = 8;

Variant reduction(const Task& task, const TeamShape& shape) {
  const schedule::Kernel& kernel = task.kernel;
  const int position = static_cast<int>(kernel.extents.size()) - 1;
  const int vector_index = shape.adjacent_positions ? position : position - 1;
  Shape extents = kernel.extents;
  extents[vector_index] = ceildiv(extents[vector_index], shape.lanes);
  const Expr steps = extents.back();
  extents.pop_back();
  const auto longest_run =
      static_cast<std::uint64_t>(std::max<std::int64_t>(ceildiv(steps, shape.team).bounds().high, 1));
  const bool single_pass = longest_run <= kMostUnrolled;
  const int across = shape.adjacent_positions ? 1 : shape.lanes;

  Source source(task);
  source.add_constant("kTeam", shape.team);
  source.add_constant("kAlong", shape.lanes / across);
  source.add_constant("kAcross", across);
  source.add_constant("kAdjacentPositions", shape.adjacent_positions ? 1 : 0);
  source.add_constant("kSinglePass", single_pass ? 1 : 0);
  source.add_constant("kUnrolled", single_pass        ? static_cast<std::int64_t>(std::bit_ceil(longest_run))
                                   : steps.constant() ? kMostUnrolled
                                                      : 2);
  source.add_size("rows", product(extents));
  source.add_size("steps", steps);

  std::string body = source.unflatten("team.row()", extents);
  for (const int i : schedule::instructions_of(kernel, Instruction::Kind::reduce)) {
    const Instruction& sum = kernel.program[i];
    body += format(
        "const auto total{0} = team.reduce({1}, []({2} a, {2} b) {{ return math::{3}(a, b); }}, [&](Index i{4}, {2}* "
        "terms) {{\n{5}}});\n",
        i, literal_text(sum.value), value_name(sum.dtype), name_of(sum.fn), position,
        ProgramText(source, {i}, vector_index, shape.lanes).whole());
  }
  if (const std::vector<int> stores = schedule::reduction_stores(kernel, true); !stores.empty()) {
    body += format("team.for_each_step([&](Index i{}) {{\n{}}});\n", position,
                   ProgramText(source, stores, vector_index, shape.lanes).whole());
  }
  if (const std::vector<int> stores = schedule::reduction_stores(kernel, false); !stores.empty()) {
    body += format("if (team.leads()) {{\n{}}}\n", ProgramText(source, stores, vector_index, across).whole());
  }
  source.add_member("template <class Team>");
  source.add_method("void compute(Team& team)", body);
  const bool within_warp = shape.team == 1 || (shape.adjacent_positions ? shape.team : shape.threads) <= 32;
  return source.finish("reduction", {.threads = shape.threads,
                                     .shared_bytes = within_warp ? 0 : 2 * shape.threads * across * 8,
                                     .blocks = ceildiv(product(extents), shape.threads / shape.team)});
}

}  // namespace

std::vector<Candidate> pointwise_candidates(const Task& task) {
  const double elements = task.estimate(product(task.kernel.extents));
  const double enough_threads = 128.0 * task.target.multiprocessors;
  std::vector<Candidate> candidates;
  for (int lanes = 1; lanes <= widest_vector(task.kernel, static_cast<int>(task.kernel.extents.size()) - 1);
       lanes *= 2) {
    const int threads = elements / lanes > 4 * enough_threads ? 256 : 128;
    const double cost = std::max(elements / lanes / enough_threads, 1.0) * (lanes + 8);
    candidates.push_back(
        {format("vectors of {}, {} threads", lanes, threads), cost, [=] { return pointwise(task, lanes, threads); }});
  }
  return candidates;
}

std::vector<Candidate> reduction_candidates(const Task& task) {
  const schedule::Kernel& kernel = task.kernel;
  const int position = static_cast<int>(kernel.extents.size()) - 1;
  const bool adjacent = schedule::reduces_adjacent_elements(kernel);
  const double length = task.estimate(kernel.extents.back());
  const double rows = task.estimate(product(std::span(kernel.extents).first(position)));
  std::vector<Candidate> candidates;
  const auto add = [&](TeamShape shape) {
    const double steps = std::ceil(length / (adjacent ? shape.lanes : 1));
    const auto run = static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(std::ceil(steps / shape.team))));
    const double threads = rows / (adjacent ? 1 : shape.lanes) * shape.team;
    const double work = run * (shape.lanes + 6 + (adjacent ? 2 * std::min(run, 8.0) : 0)) +
                        std::log2(shape.team) * (adjacent ? 2 : 2 * shape.lanes) + 8;
    const double cost = work * (1 + threads / (512.0 * task.target.multiprocessors));
    candidates.push_back({format("teams of {}, vectors of {}, {} threads", shape.team, shape.lanes, shape.threads),
                          cost, [=] { return reduction(task, shape); }});
  };
  const int lanes = widest_vector(kernel, adjacent ? position : position - 1);
  add({adjacent, 1, 32, 64});
  for (int team = 1; team <= (adjacent ? 1024 : 128) && team * (adjacent ? lanes : 1) < 2 * length + lanes; team *= 2) {
    add({adjacent, lanes, team, adjacent ? std::max(team, 128) : std::clamp(team * 8, 128, 256)});
  }
  return candidates;
}

}  // namespace isobit::cuda
