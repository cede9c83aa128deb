// Which candidates of a kernel the tuner times. Each costs a compilation, and those are most of a build.
#pragma once

#include <functional>
#include <vector>

#include "cuda/variant.hpp"
#include "isobit/isobit.hpp"

namespace isobit::cuda {

/// `candidates` ascend by cost, and the first always stays. `share` is the kernel's part of the plan's estimated time,
/// over all its uses. Those that an earlier release chose stay too, unless they are hopeless.
std::vector<Candidate> shortlist(const Task& task, std::vector<Candidate> candidates, Tune tune, double share,
                                 const std::function<bool(const Candidate&)>& was_chosen);

}  // namespace isobit::cuda
