// The engine that runs one step of a language model: its inputs, its outputs and their limits.
//
// A step has T tokens of S sequences. R of the tokens are rows, whose successors are wanted, and F of the rows are
// filtered by top-k or top-p. The states are the caches: one [pages, 2, shared heads, kPageSize, size] for each layer.
#pragma once

#include <cstdint>
#include <string_view>

namespace isobit::llm {

constexpr std::int64_t kPageSize = 16;
constexpr std::int64_t kMostTokens = 2048, kMostRows = 256;
/// A table's width is a multiple of this, so that it rarely changes.
constexpr std::int64_t kTableStep = 128;
constexpr std::int64_t kMostPages = 1 << 22;

namespace port {

/// int64 [T]. A slot is a page times kPageSize plus a place in it; one beyond the cache is not written.
constexpr std::string_view kTokens = "tokens", kPositions = "positions", kSlots = "slots";
/// int32 [S, width], [S] and [S], as in Builder::paged_attention.
constexpr std::string_view kTable = "table", kStarts = "starts", kPasts = "pasts";
/// int64 [R]: the row's token; its successor if that is given, or -1; its place among the filtered, or else F.
constexpr std::string_view kRows = "rows", kGiven = "given", kFilters = "filters";
/// float32 and uint64 [R].
constexpr std::string_view kTemperatures = "temperatures", kSeeds = "seeds";
/// int64, int64 and float32 [F].
constexpr std::string_view kFiltered = "filtered", kTopK = "top_k", kTopP = "top_p";
/// The outputs: int64 and float32 [R].
constexpr std::string_view kChosen = "chosen", kLogprobs = "logprobs";

}  // namespace port
}  // namespace isobit::llm
