// What attention takes besides its queries, keys and values.
#pragma once

#include <optional>
#include <span>

#include "ir/graph.hpp"

namespace isobit::ir {

/// Whether attention takes this soft cap.
inline bool fits_attention_cap(double cap) { return cap >= 0x1p-20 && cap <= 0x1p20; }

/// The block of keys while the size of the heads is open, or fits no kernel.
constexpr std::int64_t kUndecidedKeyBlock = 0;

/// A survey has one element for each square of this many queries and keys.
constexpr std::int64_t kSurveyCell = 64;
/// Its flags. Each is clear only if it is certainly false: a bias other than -inf, and a bias other than 0.
enum SurveyFlag : std::uint8_t { kSomeVisible = 1, kSomeBiased = 2 };

/// The inputs of attention after q, k and v. Their types tell them apart.
struct AttentionInputs {
  /// Up to two floats [batch…, queries, keys].
  std::vector<Id> biases;
  /// int64 [batch…, 1, 1]: the key from which the sums count. One that does not exist stands for 0.
  std::optional<Id> first_key;
  /// float64 [batch…, 1, 1]: one float32 value that depends on open sizes, in place of the attribute.
  std::optional<Id> scale;
  /// uint8 [batch…, cells, cells], which scheduling adds so that kernels can skip work.
  std::optional<Id> survey;

  template <class Nodes>
  AttentionInputs(const Nodes& nodes, const Node& attention) {
    for (const Id input : std::span(attention.inputs).subspan(3)) {
      if (nodes[input].dtype == DType::f64) {
        scale = input;
      } else if (is_float(nodes[input].dtype)) {
        biases.push_back(input);
      } else {
        (nodes[input].dtype == DType::i64 ? first_key : survey) = input;
      }
    }
  }
};

}  // namespace isobit::ir
