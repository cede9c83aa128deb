#include "ir/op.hpp"

#include <array>

#include "base/text.hpp"

namespace isobit::ir {

const OpTraits& traits_of(Op op) {
  using enum OpTraits::Flag;
  constexpr unsigned kProduct = kComputes | kMultiplies | kReadsMemory;
  constexpr unsigned kHostStep = kOnHost | kReadsMemory;
  constexpr unsigned kNormalisation = kComputes | kMixesFloats | kComposite;
  // Never destroyed, since another thread may still be building when the process ends.
  static const auto& kTable = *new std::array<OpTraits, kOpCount>{{
      {Op::input, "input", 0, attr::Position{}},
      {Op::constant, "constant", 0},
      {Op::sizes, "sizes", 0},
      {Op::iota, "iota", 0},
      {Op::map, "map", kComputes | kMixesFloats},
      {Op::reshape, "reshape", kView},
      {Op::permute, "permute", kView, attr::Permute{}},
      {Op::broadcast, "broadcast", kView},
      {Op::slice, "slice", kView, attr::Slice{}},
      {Op::window, "window", kView, attr::Window{}},
      {Op::pad, "pad", 0},
      {Op::concat, "concat", 0, attr::Concat{}},
      {Op::gather, "gather", 0},
      {Op::copy, "copy", 0, attr::Copy{}},
      {Op::scatter, "scatter", kComputes | kReadsMemory},
      {Op::update, "update", kReadsMemory, attr::Position{}},
      {Op::reduce, "reduce", kComputes | kMixesFloats, attr::Reduce{}},
      {Op::scan, "scan", kComputes | kReadsMemory, attr::Scan{}},
      {Op::sort, "sort", kComputes | kReadsMemory | kMixesFloats, attr::Sort{}},
      {Op::suppress, "suppress", kComputes | kReadsMemory | kMixesFloats},
      {Op::pool_bins, "pool_bins", kComputes | kReadsMemory},
      {Op::fft, "fft", kComputes | kReadsMemory, attr::Fft{}},
      {Op::matmul, "matmul", kProduct, attr::Matmul{}},
      {Op::conv, "conv", kProduct, attr::Conv{}},
      {Op::attention, "attention", kProduct, attr::Attention{}},
      {Op::paged_attention, "paged_attention", kProduct, attr::Attention{}},
      {Op::measure, "measure", kHostStep, attr::Measure{}},
      {Op::control, "control", kHostStep | kHasResults, attr::Control{}},
      {Op::plugin, "plugin", kHostStep | kHasResults},
      {Op::result, "result", kHostStep | kMixesFloats, attr::Position{}},
      {Op::softmax, "softmax", kNormalisation},
      {Op::layer_norm, "layer_norm", kNormalisation, attr::LayerNorm{}},
      {Op::batch_norm, "batch_norm", kNormalisation, attr::BatchNorm{}},
  }};
  const OpTraits& traits = kTable[static_cast<std::size_t>(op)];
  invariant(traits.op == op, "the table of primitives is out of order");
  return traits;
}

}  // namespace isobit::ir
