#include "ir/weight_blocks.hpp"

namespace isobit::ir {

// Bytes are taken apart and joined as floats, which the CPU computes in vectors.

Node with_weight_blocks(Builder& b, Node matmul, Id codes, int bits, Id scales, Id zeros) {
  if (bits == 4) {
    const Expr pairs = floordiv(b.shape(codes)[0], 2);
    codes = b.map(Fn::fma,
                  {b.slice_axis(codes, 0, 1, pairs, 2), b.scalar(DType::f32, 16), b.slice_axis(codes, 0, 0, pairs, 2)},
                  kQUInt8);
  }
  const DType dtype = b.dtype(matmul.inputs[0]);
  matmul.inputs = {matmul.inputs[0], b.map(Fn::bitcast, {b.cast(codes, kQUInt8)}, DType::u8), b.cast(scales, dtype),
                   b.cast(zeros, dtype)};
  return matmul;
}

Node without_weight_blocks(Builder& b, Node matmul) {
  const auto [bits, length] = weight_blocks_of(b, matmul);
  const Expr terms = b.shape(matmul.inputs[0]).back(), columns = matmul.shape.back();
  const Expr blocks = floordiv(terms, length);
  const auto number = [&](double value) { return b.scalar(DType::f32, value); };
  Id codes = b.cast(b.reshape(matmul.inputs[1], {floordiv(terms * bits, 8), 1, columns}), DType::f32);
  if (bits == 4) {
    const Id high = b.map(Fn::floor, {b.map(Fn::mul, {codes, number(1.0 / 16)})});
    codes = b.concat({b.map(Fn::fma, {high, number(-16), codes}), high}, 1);
  }
  const auto by_block = [&](int input) { return b.reshape(matmul.inputs[input], {blocks, 1, columns}); };
  const Id centred = b.map(Fn::sub, {b.reshape(codes, {blocks, length, columns}), by_block(3)}, DType::f32);
  const Id weights = b.map(Fn::mul, {centred, by_block(2)}, b.dtype(matmul.inputs[0]));
  matmul.inputs = {matmul.inputs[0], b.reshape(weights, {terms, columns})};
  return matmul;
}

}  // namespace isobit::ir
