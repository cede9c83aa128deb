// The machine from which the costs of candidates are estimated. The values were fitted to an H100, and only rank the
// candidates of one kernel.
#pragma once

namespace isobit::cuda {

/// In cycles of one multiprocessor, unless a name says otherwise.
struct Costs {
  /// Products whose stages cp.async fills.
  struct Pipelined {
    double start = 2000;
    /// The epilogue does not overlap the main loop, and takes this much longer than its own work.
    double epilogue_factor = 1.3;
    /// By FMA: a stage's barrier and wait, a lone warp's cycles per instruction, and the instructions of one copy.
    double fma_stage = 300, fma_lone_warp = 1.6, fma_copy_instructions = 8;
    double fma_schedulers = 4, fma_shared_load = 0.75;
    /// By mma.sync: a stage's barrier and wait, and the latency of dependent instructions.
    double mma_stage = 200, mma_latency = 35;
    double mma_products_per_cycle = 1500, mma_loads_per_cycle = 12, mma_lone_warp_results_per_cycle = 12;
    /// The factor on an estimate of mma.sync that is compared with one of wgmma.
    double mma_beside_wgmma = 1.5;
    /// Weights in blocks: a scheduler's time to expand 8 columns by 16 terms, and for an instruction on them.
    double expansion = 20, expanded_product = 6;
    /// Their stage's barrier, and a block's first loads.
    double block_stage = 60, block_start = 600;
  } pipelined;

  /// Products that read their rows straight into registers.
  struct Direct {
    double start = 2500, start_per_term = 4;
  } direct;

  /// Products by wgmma and TMA.
  struct Hopper {
    double start = 1500, cluster_start = 800, lone_block_start = 300;
    /// The least time of a stage, which is that of its barriers; and what each slice adds to any time.
    double stage = 130, slice = 10;
    double epilogue_start = 300;
    /// From the second-level cache: for a multiprocessor alone, and for each when all are busy.
    double bytes_per_cycle = 75, bytes_per_cycle_when_busy = 50;
    /// A row costs the copy engine this many bytes at least, and this many if it straddles lines.
    double least_row_bytes = 96, straddling_row_bytes = 256;
    /// Factors: on the traffic of a cluster, and on an epilogue that several warpgroups share.
    double cluster_traffic = 0.9, shared_epilogue = 0.7;
    /// The factor on float8 products, if no other warpgroup multiplies while one adds its chain.
    double lone_chains = 1.6;
    /// How much of the shorter of two overlapping phases still shows: loads beside products, an epilogue beside another
    /// warpgroup's main loop, and an epilogue beside the loads of the next tile.
    double exposed_load = 0.1, exposed_by_turns = 0.35, exposed_epilogue = 0.8;
  } hopper;

  struct Epilogue {
    double bytes_per_cycle = 32, instructions_per_cycle = 100, instructions_per_function = 16;
  } epilogue;

  /// Pointwise kernels and reductions, in instructions of one thread.
  struct Elementwise {
    double start = 300, thread_start = 40, reduction_start = 12;
    /// Besides one for each lane.
    double access = 6;
    /// One level of a tree: across warps, and for each lane of a column.
    double warp_exchange = 4, lane_exchange = 2;
    /// The factor on a loop that is not unrolled.
    double rolled_loop = 1.5;
    /// The threads that keep a multiprocessor busy, and the registers from which fewer fit.
    double busy_threads = 256, busy_reduction_threads = 512, crowding_registers = 150;
  } elementwise;
};

}  // namespace isobit::cuda
