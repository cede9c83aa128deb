#include "cpu/strips.hpp"

#include "cpu/parts.hpp"

namespace isobit::cpu {

MapLoop ISOBIT_PARTS::map(Fn fn, DType operand, DType result) {
  if (operand == DType::boolean) return select_flag_map(fn, result);
  return with_compute_type(operand, [=]<class T>(T) { return select_map<T>(fn, result); });
}

MapLoop ISOBIT_PARTS::spread(DType dtype) {
  if (dtype == DType::boolean) return spread_loop<float>;
  return with_compute_type(dtype, []<class T>(T) -> MapLoop { return spread_loop<T>; });
}

LoadLoop ISOBIT_PARTS::load(DType dtype) {
  return with_element(dtype, []<class Element>(Element) -> LoadLoop { return load_loop<Element>; });
}

StoreLoop ISOBIT_PARTS::store(DType dtype) {
  return with_element(dtype, []<class Element>(Element) -> StoreLoop { return store_loop<Element>; });
}

}  // namespace isobit::cpu
