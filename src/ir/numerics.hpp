// The values that decide the bits of sums, and their versions. docs/numerics.md says what each means.
//
// A node carries the order of its own sum, and an engine file stores it, so no kernel knows of versions. Each member's
// default is the value of version 1, which is what a file that lacks the member gets. A scalar function whose results
// change gets a new name instead.
#pragma once

#include <cstdint>

namespace isobit::ir {

/// One instruction of a tensor core takes this many bytes of each row. Each tap's channels are padded to a multiple.
constexpr std::int64_t kTensorCoreBytes = 32;
/// Where a row of a filter is one tap, channels are padded until each step of the stride passes a multiple of this
/// many bytes.
constexpr std::int64_t kBytesPerLoad = 16;
/// Tensor cores keep few bits of a sum of float8 products, so it is cut into chains of this many.
constexpr std::int64_t kFloat8Chain = 128;

/// What adds the products. The arithmetic decides, when an engine is built or loaded. A sum of integers is `exact`,
/// modulo 2^32, and so the same in any order.
enum class Summation : std::uint8_t { fma, tensor_core, exact };

/// The sequence of a convolution's terms.
enum class TermOrder : std::uint8_t {
  undecided,    // in a front end's graph, and in a file of version 1
  taps,         // taps in row-major order, then channels
  thin_groups,  // the same, by FMA under every arithmetic
  filter_rows,  // the same, but a row of the filter is one tap
  patches,      // channels, then taps, as one matmul
};

/// Of a matmul or a convolution.
struct SumOrder {
  Summation summation = Summation::fma;
  /// An FMA sum is cut into chains of this many products, whose totals are added in ascending order.
  std::int64_t chain_length = 256;
  /// Whether tensor cores may take float32 operands, rounded to TF32.
  bool allows_tf32 = false;
  /// Whose tensor cores. The arithmetic decides this too.
  std::int64_t architecture = 90;

  bool operator==(const SumOrder&) const = default;
};

/// The one size of a scan's groups that the kernels take.
constexpr std::int64_t kScanGroup = 16;

/// Of a running sum or product of floats.
struct ScanOrder {
  /// If not 0, this many terms make a run, this many runs a group, and this many groups a tile. Each is scanned on its
  /// own, and then combined with the last result of the one before it. Otherwise there is one chain.
  std::int64_t group = 0;
  /// They are counted from the end of the row, so that the first of each kind may be short.
  bool from_end = false;
};

/// Of attention.
struct AttentionOrder {
  Summation summation = Summation::fma;
  /// As in SumOrder.
  std::int64_t architecture = 90;
  /// Of both products, where they are taken by FMA.
  std::int64_t chain_length = 256;
  /// Masked keys take no part, whatever they hold. Otherwise a mask is a bias like any other.
  bool hides_masked_keys = false;

  /// The running softmax of tensor cores takes this many keys at a time.
  std::int64_t key_block = 64;
  /// It starts afresh after this many keys, or never if that is 0.
  std::int64_t segment = 0;
  /// Its weights are powers of 2 rather than of e.
  bool binary_weights = false;
  /// Tensor cores total the rounded weights. Otherwise four chains of additions total the unrounded ones.
  bool totals_by_product = true;

  bool operator==(const AttentionOrder&) const = default;
};

/// What canonicalisation writes into nodes.
struct Numerics {
  SumOrder products{};
  ScanOrder scans{};
  /// For heads of up to 32, up to 128, and more.
  AttentionOrder narrow_attention{}, attention{}, wide_attention{};
  /// Up to this many channels are too few to be a tap of their own, and fewer make a thin group.
  std::int64_t few_channels = 8;
  /// Otherwise patches need a padding that is known to be 0, which depends on what is known of the sizes.
  bool patches_may_be_padded = false;
};

/// That of new builds.
constexpr int kNumericsVersion = 2;

/// `version` runs from 1 to kNumericsVersion.
const Numerics& numerics_of(int version);

}  // namespace isobit::ir
