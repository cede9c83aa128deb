// The choice of the next token, in primitives. docs/llm.md defines it. Each row depends on its own operands alone.
#pragma once

#include "ops/value.hpp"

namespace isobit::llm {

/// As in llm/ports.hpp. `positions` are those of the tokens that are chosen.
struct Sampling {
  ops::Value temperatures, seeds, positions, given, filters, filtered, top_k, top_p;
};

struct Choice {
  ops::Value tokens, logprobs;
};

/// From logits[rows, vocabulary].
Choice choose_tokens(ops::Value logits, const Sampling& sampling);

}  // namespace isobit::llm
