// The table of one instruction set. The build defines ISOBIT_ISA and ISOBIT_ISA_NAME.
#include "cpu/isa.hpp"

#include "cpu/hopper.hpp"
#include "cpu/multiply.hpp"
#include "cpu/strips.hpp"

namespace isobit::cpu {

extern constexpr Isa ISOBIT_ISA{
    .name = ISOBIT_ISA_NAME,
    .panel_width = kPanelWidth,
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
    .tree = [](Fn fn, DType dtype) { return with_compute_type(dtype, [=]<class T>(T) { return select_tree<T>(fn); }); },
    .multiply = multiply,
    .accumulate_like_hopper = accumulate_like_hopper,
};

}  // namespace isobit::cpu
