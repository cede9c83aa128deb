#include "cuda/variant.hpp"

#include <algorithm>
#include <iterator>

namespace isobit::cuda {

double Task::estimate(const Expr& size) const {
  return static_cast<double>(std::max<std::int64_t>(size.evaluate(typical), 1));
}

std::vector<Candidate> candidates_for(const Task& task) {
  using Kind = schedule::Kernel::Kind;
  switch (task.kernel.kind()) {
    case Kind::pointwise: return pointwise_candidates(task);
    case Kind::reduction: return reduction_candidates(task);
    case Kind::attention: return attention_candidates(task);
    case Kind::paged_attention: return paged_attention_candidates(task);
    case Kind::contraction: {
      const schedule::Contraction& product = task.kernel.as<schedule::Contraction>();
      if (product.order.summation == ir::Summation::fma) return fma_candidates(task);
      if (product.blocks.bits != 0) return block_candidates(task);
      // Hopper's mma.sync adds float8 products in another way.
      if (product.dtype == kFloat8) return wgmma_candidates(task);
      std::vector<Candidate> streamed = streamed_candidates(task);
      // The tuner repeats one kernel, whose weights then stay in the cache, so it would misjudge these.
      if (!streamed.empty() && outgrows_cache(task.plan)) return streamed;
      std::vector<Candidate> candidates = mma_candidates(task);
      std::vector<Candidate> by_wgmma = wgmma_candidates(task);
      for (Candidate& mma : candidates) mma.cost *= by_wgmma.empty() ? 1 : task.target.costs.pipelined.mma_beside_wgmma;
      std::ranges::move(direct_candidates(task), std::back_inserter(candidates));
      std::ranges::move(by_wgmma, std::back_inserter(candidates));
      std::ranges::move(streamed, std::back_inserter(candidates));
      return candidates;
    }
    default: return algorithm_candidates(task);
  }
}

}  // namespace isobit::cuda
