#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/thread_pool.hpp"
#include "schedule/backend.hpp"
#include "schedule/traits.hpp"

namespace isobit::cpu {

struct Isa;

/// The instruction sets that this CPU has, the best last.
std::vector<const Isa*> supported_isas();

/// The best instruction set that this CPU has, or the one that the variable ISOBIT_CPU_ISA names.
const Isa& select_isa();

schedule::Traits traits_of(const Isa& isa);

/// Tensor-core sums get the bits of their architecture. With a seed, tile sizes are random.
std::unique_ptr<schedule::Backend> create_backend(const Isa& isa, std::shared_ptr<ThreadPool> pool,
                                                  std::optional<std::uint64_t> seed);

}  // namespace isobit::cpu
