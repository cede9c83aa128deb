// The narrow products of one instruction set. The build defines ISOBIT_PRODUCTS.
#include "cpu/narrow_products.hpp"

#include "cpu/multiply_integers.hpp"
#include "cpu/tensor_cores.hpp"

namespace isobit::cpu {

extern constexpr NarrowProducts ISOBIT_PRODUCTS{multiply_integers<WidenedBytes>, accumulate_like_tensor_cores};

#ifdef __AVX512F__
extern constexpr NarrowProducts kAvx512VnniProducts{multiply_integers<VnniBytes>, accumulate_like_tensor_cores};
#endif

}  // namespace isobit::cpu
