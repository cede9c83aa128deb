// The primitives, and the one table of what passes need to know about each.
#pragma once

#include <cstdint>
#include <string_view>

#include "ir/attributes.hpp"

namespace isobit::ir {

/// Each comment lists the inputs and the other members of a node that it uses, besides its attributes.
/// ir/builder.hpp says what it computes.
enum class Op : std::uint8_t {
  input,            //
  constant,         // data
  sizes,            // exprs: the elements
  iota,             //
  map,              // operands; fn
  reshape,          // x
  permute,          // x
  broadcast,        // x
  slice,            // x; exprs: starts
  window,           // x
  pad,              // x, fill; exprs: the padding before each axis
  concat,           // parts
  gather,           // data, indices
  copy,             // x
  scatter,          // data, updates, indices; fn
  update,           // data, updates, rows
  reduce,           // x; fn
  scan,             // x; fn
  sort,             // x
  suppress,         // boxes, scores, most, overlap threshold, score threshold
  pool_bins,        // x, images, bins; fn
  fft,              // x
  matmul,           // a, b, and more as in ir/weight_blocks.hpp
  conv,             // x, filter; exprs: the padding before each spatial axis
  attention,        // q, k, v, and more as in ir/attention.hpp
  paged_attention,  // q, keys, values, table, starts, pasts; exprs: the window
  measure,          // x; exprs: its least and greatest value
  control,          // arguments; bodies; exprs: the number of turns if it is counted, and its results' sizes
  plugin,           // arguments; plugin; exprs: its results' sizes
  result,           // control or plugin
  softmax,          // x
  layer_norm,       // x, optionally scale, optionally shift
  batch_norm,       // x, scale, shift, mean, variance
};

constexpr int kOpCount = static_cast<int>(Op::batch_norm) + 1;

struct OpTraits {
  enum Flag : std::uint16_t {
    /// It computes nothing: each of its elements is one element of its input.
    kView = 1U << 0U,
    /// Its result may hold values that its inputs do not.
    kComputes = 1U << 1U,
    /// It sums products, on tensor cores if its operands have 16 bits.
    kMultiplies = 1U << 2U,
    /// It reads its inputs from memory, in an order of its own, so they cannot be computed as it goes.
    kReadsMemory = 1U << 3U,
    /// Its inputs may be any mix of float32 and 16-bit floats.
    kMixesFloats = 1U << 4U,
    /// It defines no tensor itself: its `result` nodes do.
    kHasResults = 1U << 5U,
    /// The host evaluates it, between kernels.
    kOnHost = 1U << 6U,
    /// Canonicalisation replaces it by primitives.
    kComposite = 1U << 7U,
  };

  Op op;
  /// Engine files store it.
  std::string_view name;
  unsigned flags;
  /// The alternative that its nodes hold.
  OpAttributes attributes{};
};

const OpTraits& traits_of(Op op);

inline std::string_view name_of(Op op) { return traits_of(op).name; }
inline bool has_trait(Op op, OpTraits::Flag flag) { return (traits_of(op).flags & flag) != 0; }
inline bool is_view(Op op) { return has_trait(op, OpTraits::kView); }
inline bool computes(Op op) { return has_trait(op, OpTraits::kComputes); }
inline bool multiplies(Op op) { return has_trait(op, OpTraits::kMultiplies); }
inline bool reads_memory(Op op) { return has_trait(op, OpTraits::kReadsMemory); }
inline bool mixes_floats(Op op) { return has_trait(op, OpTraits::kMixesFloats); }
inline bool has_results(Op op) { return has_trait(op, OpTraits::kHasResults); }
inline bool is_on_host(Op op) { return has_trait(op, OpTraits::kOnHost); }
inline bool is_composite(Op op) { return has_trait(op, OpTraits::kComposite); }

}  // namespace isobit::ir
