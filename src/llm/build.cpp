#include "llm/build.hpp"

#include <algorithm>

#include "aten/reader.hpp"
#include "base/text.hpp"
#include "engine/build.hpp"
#include "engine/processor.hpp"
#include "engine/state.hpp"
#include "llm/ports.hpp"
#include "llm/sampling.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"

namespace isobit::llm {
namespace {

using ops::Value;

constexpr std::string_view kAttention = "isobit.attention";

std::string cache_name(std::size_t layer) { return format("cache{}", layer); }
std::string new_cache_name(std::size_t layer) { return format("new_cache{}", layer); }

class StepReader {
 public:
  StepReader(const aten::Program& model, std::int64_t table_width)
      : model_(model), scope_(model), builder_(scope_.builder()), table_width_(table_width) {}

  ir::Model read(bool borrows) && {
    const Value tokens = model_input(0, port::kTokens), positions = model_input(1, port::kPositions);
    const Value rows = model_input(2, port::kRows);
    // One more sequence holds the tokens that only fill a step up.
    const Expr sequences = builder_.new_symbol("sequences", {1, kMostRows + 1});
    const Expr pages = builder_.new_symbol("pages", {1, kMostPages});
    const Paging paging{input(port::kSlots, DType::i64, tokens.shape()),
                        input(port::kTable, DType::i32, {sequences, builder_.new_symbol("width", {1, table_width_})}),
                        input(port::kStarts, DType::i32, {sequences}), input(port::kPasts, DType::i32, {sequences}),
                        pages};
    const auto own = [&](const aten::Call& call) {
      return call.op() == kAttention ? std::optional(attend(call, paging)) : std::nullopt;
    };
    aten::read_steps(scope_, model_, own, borrows);

    builder_.begin_origin({"sampling", "isobit.sampling"});
    const Shape filtered{builder_.new_symbol("filtered", {0, kMostRows})};
    const Choice choice = choose_tokens(scope_.value(model_.outputs.at(0)),
                                        {.temperatures = input(port::kTemperatures, DType::f32, rows.shape()),
                                         .seeds = input(port::kSeeds, DType::u64, rows.shape()),
                                         .positions = gather(positions, {rows}) + 1,
                                         .given = input(port::kGiven, DType::i64, rows.shape()),
                                         .filters = input(port::kFilters, DType::i64, rows.shape()),
                                         .filtered = input(port::kFiltered, DType::i64, filtered),
                                         .top_k = input(port::kTopK, DType::i64, filtered),
                                         .top_p = input(port::kTopP, DType::f32, filtered)});
    builder_.output(std::string(port::kChosen), choice.tokens.id());
    builder_.output(std::string(port::kLogprobs), choice.logprobs.id());
    for (std::size_t layer = 0; layer < caches_.size(); ++layer) builder_.output(new_cache_name(layer), caches_[layer]);
    return {std::move(builder_).finish(), 2 + caches_.size()};
  }

 private:
  struct Paging {
    Value slots, table, starts, pasts;
    Expr pages;
  };

  Value input(std::string_view name, DType dtype, Shape shape) {
    return {builder_, builder_.input(std::string(name), dtype, std::move(shape))};
  }

  Value model_input(std::size_t position, std::string_view name) {
    const int tensor = model_.inputs.at(position);
    scope_.declare_variables(scope_.type(tensor).shape.at(0));
    scope_.define_input(tensor, std::string(name));
    return scope_.value(tensor);
  }

  /// One kernel stores a token's keys and values. Each head's part of a page lies together, since memory is slow to
  /// give short pieces. Zeros give all heads one size that the kernels take.
  Value attend(const aten::Call& call, const Paging& paging) {
    constexpr std::int64_t kHeadStep = 8;
    const Value values = call.tensor(2);
    const Expr size = ceildiv(max(call.tensor(1).size(2), values.size(2)), kHeadStep) * kHeadStep;
    const auto padded = [&](Value x) { return x.size(2) == size ? x : pad_axis(x, 2, 0, size - x.size(2), 0); };
    const Value added = ops::stack({padded(call.tensor(1)), padded(values)}, 1);
    const Value before =
        input(cache_name(caches_.size()), added.dtype(), {paging.pages, 2, added.size(2), kPageSize, size});
    const ops::Values places{paging.slots / kPageSize, paging.slots % kPageSize};
    const Value cache = scatter(permute(before, {0, 3, 1, 2, 4}), places, added);
    caches_.push_back(permute(cache, {0, 2, 3, 1, 4}).id());
    const Value result = cache.sibling(
        builder_.paged_attention(padded(call.tensor(0)).id(), pick(cache, 2, 0).id(), pick(cache, 2, 1).id(),
                                 paging.table.id(), paging.starts.id(), paging.pasts.id(), call.integer("window"),
                                 {.scale = call.real("scale"), .cap = call.real("cap")}));
    return values.size(2) == size ? result : narrow(result, 2, 0, values.size(2));
  }

  const aten::Program& model_;
  aten::Scope scope_;
  ir::Builder& builder_;
  std::int64_t table_width_;
  std::vector<ir::Id> caches_;
};

engine::Reader reader_of(const aten::Program& model, std::int64_t longest, bool is_for_gpu) {
  return [&model, longest, is_for_gpu](const ir::ReadOptions&) {
    return StepReader(model, round_up(ceil_div(longest, kPageSize), kTableStep)).read(is_for_gpu);
  };
}

/// A GPU wants other kernels for a few sequences, for batches of two sizes, and for prompts.
std::vector<Profile> gpu_profiles() {
  static constexpr std::int64_t kFew = 8, kBatch = 32, kMany = 64, kChunk = 512;
  const auto profile = [](std::int64_t least, std::int64_t usual, std::int64_t most) {
    const std::int64_t rows = std::min(usual, kBatch), most_rows = std::min(most, kMostRows);
    return Profile{{std::string(port::kTokens), {{least}, {usual}, {most}}},
                   {std::string(port::kRows), {{1}, {rows}, {most_rows}}},
                   {std::string(port::kStarts), {{1}, {rows + 1}, {most_rows + 1}}},
                   {std::string(port::kFiltered), {{0}, {rows}, {most_rows}}}};
  };
  return {profile(1, 1, kFew), profile(kFew + 1, kBatch, kBatch), profile(kBatch + 1, kMany, kMany),
          profile(kMany + 1, kChunk, kMostTokens)};
}

}  // namespace

Engine build(const aten::Program& model, std::int64_t longest, BuildOptions options) {
  const auto layers = static_cast<std::size_t>(std::ranges::count(model.steps, kAttention, &aten::Step::op));
  for (std::size_t layer = 0; layer < layers; ++layer) options.state[cache_name(layer)] = new_cache_name(layer);
  const bool is_for_gpu = options.emulate.empty() && engine::find_processor(options.target, options.device).target;
  if (is_for_gpu) options.shapes = gpu_profiles();
  return engine::build(reader_of(model, longest, is_for_gpu), options);
}

Engine refit(const Engine& engine, const aten::Program& model, const RefitOptions& options) {
  const bool is_for_gpu = engine.state().backend->memory() == Memory::cuda;
  return engine::refit(engine, reader_of(model, longest_sequence(engine), is_for_gpu), options);
}

std::int64_t longest_sequence(const Engine& engine) {
  const std::vector<schedule::PortPlan>& inputs = engine.state().interface.inputs;
  const auto table = std::ranges::find(inputs, port::kTable, &schedule::PortPlan::name);
  const auto is_cache = [](const TensorInfo& state) { return state.shape.size() == 5 && state.shape[3] == kPageSize; };
  if (table == inputs.end() || table->shape.size() != 2 || engine.states().empty() ||
      !std::ranges::all_of(engine.states(), is_cache))
    fail("the engine is not that of a language model. Pass a folder that isobit.llm saved.");
  return table->shape[1].bounds().high * kPageSize;
}

}  // namespace isobit::llm
