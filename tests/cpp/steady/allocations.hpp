// Counts of operator new, which this program replaces. Every tensor, on the host or on a GPU, involves one call.
#pragma once

#include <cstdint>

namespace isobit {

std::int64_t allocations_so_far();
/// Those that have not been freed.
std::int64_t live_allocations();

}  // namespace isobit
