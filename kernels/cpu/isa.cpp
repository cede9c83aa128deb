// The table of one instruction set. The build defines ISOBIT_ISA, ISOBIT_PRODUCTS and ISOBIT_ISA_NAME.
#include "cpu/isa.hpp"

#include "cpu/centred_sums.hpp"
#include "cpu/copy.hpp"
#include "cpu/parts.hpp"
#include "cpu/scan.hpp"
#include "cpu/softmax.hpp"
#include "cpu/trees.hpp"
#include "cpu/wide_product.hpp"
#include "cpu/windows.hpp"

namespace isobit::cpu {

extern constexpr Isa ISOBIT_ISA{
    .name = ISOBIT_ISA_NAME,
    .lanes = kLanes,
    .panel_width = kVectorsPerPanel * kLanes,
    .map = ISOBIT_PARTS::map,
    .spread = ISOBIT_PARTS::spread,
    .load = ISOBIT_PARTS::load,
    .store = ISOBIT_PARTS::store,
    .run_vectors = ISOBIT_PARTS::run_vectors,
    .tree =
        [](ir::Fn fn, DType dtype, bool along_rows) {
          return with_compute_type(dtype, [=]<class T>(T) { return select_tree<T>(fn, along_rows); });
        },
    .sum_centred = sum_centred,
    .find_winner = find_winner,
    .copy = copy_plane,
    .wrap = wrap_indices,
    .plan_gather = plan_gather,
    .gather = gather_plane,
    .slide = slide,
    .sum_run = sum_run,
    .multiply = ISOBIT_PARTS::multiply,
    .grow_trees = [](const TreeBlock& block,
                     DType dtype) { dtype == DType::f64 ? grow_trees<double>(block) : grow_trees<math::u64>(block); },
    .softmax = softmax,
    .narrow = &ISOBIT_PRODUCTS,
};

}  // namespace isobit::cpu
