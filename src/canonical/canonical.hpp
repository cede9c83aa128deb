// The passes that may change values. Each decides from what is upstream of a value and from nothing else.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ir/pass.hpp"
#include "isobit/isobit.hpp"

namespace isobit::canonical {

/// Runs a graph of primitives that has no inputs, under the contract's arithmetic.
using Evaluator = std::function<std::vector<Tensor>(const ir::Graph&)>;

/// Sample inputs, from which canonicalisation learns which tensors are too large for 16 bits, and the scales of
/// quantised ones.
struct Calibration {
  /// Runs a canonical graph that has the model's inputs and one output on each sample, but on `most` at most.
  std::function<std::vector<Tensor>(ir::Graph, std::size_t most)> run;
  /// Told of each node that stays in float32 only because of the samples, and of the magnitude that decided it.
  std::function<void(const ir::Origin&, float peak)> on_kept;
};

constexpr bool narrows_floats(Precision precision) {
  return precision == Precision::fp16 || precision == Precision::bf16;
}

struct Types {
  Precision precision = Precision::model;
  Quantize quantize = Quantize::none;
  /// Told what `quantize` has done, and the error that it causes.
  std::function<void(std::string)> report{};
};

/// The canonical graph: patterns recognised, types assigned, constants folded, only primitives left.
ir::Graph canonicalise(ir::Graph graph, const Types& types, const Evaluator& evaluate,
                       const Calibration* calibration = nullptr, const Dump& dump = {});

struct Arithmetic {
  /// That whose tensor cores take the sums of floats that suit them, as 10 * major + minor; or 0 for none.
  std::int64_t architecture = 0;
  /// Otherwise attention that tensor cores will not run may be spelt out.
  bool keeps_float32_attention = false;
  /// The bytes to which the back end wants the rows of an exact sum aligned. It changes no bit.
  std::int64_t integer_alignment = 1;
};

/// Has tensor cores or FMAs take each sum of products, and arranges its terms in their order. The result is ready for
/// scheduling.
ir::Graph apply_arithmetic(ir::Graph graph, const Arithmetic& arithmetic,
                           const ir::Numerics& numerics = ir::numerics_of(ir::kNumericsVersion));

/// Whether an attention has heads whose size is open. Each run then chooses a kernel for them, which is slow.
bool has_open_heads(const ir::Graph& graph);

/// Whether tensor cores would change a canonical graph's results.
bool uses_tensor_cores(const ir::Graph& graph);
bool has_float8_products(const ir::Graph& graph);

/// A hash of what the first `outputs` outputs compute. The order and the names of nodes do not enter it.
Hash structural_hash(const ir::Graph& graph, std::size_t outputs);

}  // namespace isobit::canonical
