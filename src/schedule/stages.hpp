// Cuts long scans, sorts and transforms into stages, for a back end whose blocks of threads cannot wait for each other
// within a kernel. Where sizes are open, the plan has the kernels for every case, and those that do not apply have no
// rows.
//
// | kernel | stage            | buffers                      | what it does |
// | scan   | whole            | x, result                    | A row of one tile, or any row as one chain. |
// |        | tile_totals      | x, totals                    | The last result of each tile. One chain then scans
// these. | |        | tiles            | x, scanned totals, result    | Each tile, after the total of those before it.
// | | sort   | whole            | x, result                    | A row of up to kSortedByOneBlock. | |        |
// select_in_pieces | x, items                     | The first `wanted` of each piece of a row. | |        | select |
// items, result                | The first `wanted` of those. | |        | count_digits     | x or items, counts | How
// often each value of one byte of the key is in each piece. | |        | move_by_digit    | the same, items or result
// | A stable sort by that byte. | | fft    | tables           | tables                       | As in math/fourier.hpp.
// | |        | rows             | x, tables, work, result      | Each block has its share of `work`. |
//
// Items are math::Ranked.
#pragma once

#include "schedule/plan.hpp"

namespace isobit::schedule {

constexpr std::int64_t kScanTile = ir::kScanGroup * ir::kScanGroup * ir::kScanGroup;
constexpr std::int64_t kSortedByOneBlock = 2048;
/// A row of a transform that may take more elements is worked in memory. No more blocks than this share the rows.
constexpr std::int64_t kTransformedInBlock = 2048, kMostTransformBlocks = 512;

/// After the sums of a segment of paged attention come its offset and its total.
constexpr std::int64_t kSegmentTotals = 2;

Plan in_stages(Plan plan);

}  // namespace isobit::schedule
