// From a traced language model to the engine of llm/ports.hpp.
#pragma once

#include "aten/program.hpp"
#include "isobit/isobit.hpp"

namespace isobit::llm {

/// The program's inputs are the tokens, their positions and the rows, and its output is the rows' logits. In place of
/// attention it calls isobit.attention(q, k, v, scale, window, cap) on tensors [tokens, heads, size]. All else must
/// treat each token by itself. A sequence may then have up to `longest` tokens.
Engine build(const aten::Program& model, std::int64_t longest, BuildOptions options);
Engine refit(const Engine& engine, const aten::Program& model, const RefitOptions& options);

/// The most tokens of a sequence that such an engine takes. Throws if it is another kind.
std::int64_t longest_sequence(const Engine& engine);

}  // namespace isobit::llm
