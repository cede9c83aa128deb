// The variants of pointwise kernels and reductions.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/text.hpp"
#include "cuda/program_text.hpp"
#include "schedule/indexing.hpp"
#include "schedule/unroll.hpp"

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

/// `together` adjacent values of the last index but one share their loads.
Variant pointwise(const Task& whole, int lanes, int together, int threads) {
  const int last = static_cast<int>(whole.kernel.extents.size()) - 1;
  const schedule::Kernel kernel = together == 1 ? whole.kernel : schedule::unrolled(whole.kernel, last - 1, together);
  const Task task{whole.plan, kernel, whole.target, whole.typical};
  Source source(task);
  Shape extents = kernel.extents;
  extents.back() = ceildiv(extents.back(), lanes);
  const ProgramText program(source, schedule::stores_of(kernel), last, lanes);
  source.add_size("count", product(extents));
  source.add_method("void compute(Index number)", source.unflatten("number", extents) + program.whole());
  const Expr blocks = ceildiv(product(extents), threads);
  return source.finish(
      "pointwise",
      {.threads = threads, .blocks = blocks, .wants_cache = task.estimate(blocks) > 16 * task.target.multiprocessors});
}

double accesses_of(const schedule::Kernel& kernel) {
  return static_cast<double>(
      std::ranges::count_if(kernel.program, [](const Instruction& instruction) { return instruction.slot >= 0; }));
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
  std::string stores_text;
  if (const std::vector<int> stores = schedule::reduction_stores(kernel, true); !stores.empty()) {
    const ProgramText program(source, stores, vector_index, shape.lanes);
    const int registers = program.fetched_registers(position, true) + program.fetched_registers(position, false);
    source.add_constant("kFetchEarly", single_pass && registers * longest_run <= 64 && shape.threads <= 512 ? 1 : 0);
    source.add_member(format("struct Fetched {{\n{}}};", program.fetched_members()));
    body += format(
        "const auto fetch = [&](Index i{}) {{\nFetched fetched;\n{}return fetched;\n}};\nconst auto early = "
        "team.fetch_early(fetch);\n",
        position, program.fetch());
    stores_text = format("team.for_each_step(early, fetch, [&](Index i{}, const Fetched& fetched) {{\n{}}});\n",
                         position, program.finish());
  }
  for (const int i : schedule::instructions_of(kernel, Instruction::Kind::reduce)) {
    const Instruction& sum = kernel.program[i];
    body += format(
        "const auto total{0} = team.reduce({1}, []({2} a, {2} b) {{ return math::{3}(a, b); }}, [&](Index i{4}, {2}* "
        "terms) {{\n{5}}});\n",
        i, literal_text(sum.value), value_name(sum.dtype), name_of(sum.fn), position,
        ProgramText(source, {i}, vector_index, shape.lanes).whole());
  }
  body += stores_text;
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
  const Costs::Elementwise& costs = task.target.costs.elementwise;
  const schedule::Kernel& kernel = task.kernel;
  const int last = static_cast<int>(kernel.extents.size()) - 1;
  const double elements = task.estimate(product(kernel.extents));
  const double enough_threads = costs.busy_threads * task.target.multiprocessors;
  const int widest = widest_vector(kernel, last);
  std::vector<Candidate> candidates;
  for (const int together : {1, 2, 3, 4, 6, 7}) {
    // That pays for a stencil, which has loads to share, and where vectors are too short to keep memory busy.
    if (together > 1 && (last == 0 || (accesses_of(kernel) < 8 && widest > 2) ||
                         !schedule::is_multiple(kernel.extents[last - 1], together)))
      continue;
    const double accesses = accesses_of(together == 1 ? kernel : schedule::unrolled(kernel, last - 1, together));
    for (int lanes = 1; lanes <= widest; lanes *= 2) {
      if (together > 1 && lanes < std::min(widest, 4)) continue;
      const double threads = elements / lanes / together;
      const int block = threads > 4 * enough_threads && together == 1 ? 256 : 128;
      const double crowding = std::sqrt(std::max(accesses * lanes / 2 / costs.crowding_registers, 1.0));
      const double work = costs.thread_start + accesses * (lanes + costs.access) +
                          (static_cast<double>(kernel.program.size()) - accesses_of(kernel)) * lanes * together;
      const double cost = costs.start + (threads / enough_threads + 0.5) * work * crowding;
      candidates.push_back({format("vectors of {}, {} at a time, {} threads", lanes, together, block), cost,
                            [=] { return pointwise(task, lanes, together, block); }});
    }
  }
  return candidates;
}

std::vector<Candidate> reduction_candidates(const Task& task) {
  const Costs::Elementwise& costs = task.target.costs.elementwise;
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
    const double turns = shape.team <= 32 && adjacent ? std::ceil(steps / shape.team) : run;
    const double scattered = adjacent && shape.team < 8 ? std::min(run, 8.0 / shape.team) : 1;
    const double exchanges = adjacent ? costs.warp_exchange * std::log2(std::max(shape.team / 32, 1))
                                      : costs.lane_exchange * shape.lanes * std::log2(shape.team);
    const double work =
        turns * (shape.lanes + costs.access) * scattered * (run > kMostUnrolled ? costs.rolled_loop : 1) + exchanges +
        costs.reduction_start;
    const double cost = work * (1 + threads / (costs.busy_reduction_threads * task.target.multiprocessors));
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
