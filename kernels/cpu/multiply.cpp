#include "cpu/multiply.hpp"

#include "cpu/parts.hpp"

namespace isobit::cpu {

void ISOBIT_PARTS::multiply(const ProductBlock& block, const ProductWork& work) { multiply_panel(block, work); }

}  // namespace isobit::cpu
