// The table of one instruction set. The build defines ISOBIT_ISA, ISOBIT_PRODUCTS and ISOBIT_ISA_NAME.
#include "cpu/isa.hpp"

#include "cpu/copy.hpp"
#include "cpu/float64_product.hpp"
#include "cpu/multiply.hpp"
#include "cpu/softmax.hpp"
#include "cpu/strips.hpp"
#include "cpu/trees.hpp"

namespace isobit::cpu {

extern constexpr Isa ISOBIT_ISA{
    .name = ISOBIT_ISA_NAME,
    .lanes = kLanes,
    .panel_width = kVectorsPerPanel * kLanes,
    .map =
        [](Fn fn, DType operand, DType result) {
          return with_compute_type(operand, [=]<class T>(T) { return select_map<T>(fn, result); });
        },
    .spread =
        [](DType dtype) { return with_compute_type(dtype, []<class T>(T) -> MapLoop { return spread_loop<T>; }); },
    .load =
        [](DType dtype) {
          return with_element(dtype, []<class Element>(Element) -> LoadLoop { return load_loop<Element>; });
        },
    .store =
        [](DType dtype) {
          return with_element(dtype, []<class Element>(Element) -> StoreLoop { return store_loop<Element>; });
        },
    .tree =
        [](Fn fn, DType dtype, bool along_rows) {
          return with_compute_type(dtype, [=]<class T>(T) { return select_tree<T>(fn, along_rows); });
        },
    .minimum = merge_tiles<Least>,
    .maximum = merge_tiles<Greatest>,
    .copy = copy_plane,
    .gather = gather_plane,
    .multiply = multiply<>,
    .grow_trees = grow_trees,
    .softmax = softmax,
    .narrow = &ISOBIT_PRODUCTS,
};

}  // namespace isobit::cpu
