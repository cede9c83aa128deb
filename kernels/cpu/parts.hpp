// The entries of an instruction set's table that are compiled apart from it. The build names ISOBIT_PARTS after the
// set.
#pragma once

#include "cpu/isa.hpp"

namespace isobit::cpu::ISOBIT_PARTS {

MapLoop map(ir::Fn fn, DType operand, DType result);
MapLoop spread(DType dtype);
LoadLoop load(DType dtype);
StoreLoop store(DType dtype);
void run_vectors(const VectorProgram& program);
void multiply(const ProductBlock& block, const ProductWork& work);

}  // namespace isobit::cpu::ISOBIT_PARTS
