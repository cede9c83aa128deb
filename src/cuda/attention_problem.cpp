#include "cuda/attention_problem.hpp"

#include "base/text.hpp"
#include "cuda/product.hpp"
#include "cuda/program_text.hpp"
#include "ir/attention.hpp"
#include "math/attention.hpp"
#include "schedule/indexing.hpp"

namespace isobit::cuda {
namespace {

using schedule::Attention;

bool is_on_tensor_cores(const Attention& attention) { return attention.order.summation == ir::Summation::tensor_core; }

void add_flag(Source& source, std::string_view name, bool value) { source.add_constant(name, value ? 1 : 0); }

/// `bias` gives the values of kBiasLanes adjacent keys, and its i2 counts such vectors.
void add_mask(Source& source, const Attention& attention) {
  const int together = attention.order.totals_by_product ? 4 : 2;
  const int lanes = attention.first_key || !is_on_tensor_cores(attention) ? 1 : together;
  source.add_constant("kKeysTogether", together);
  source.add_constant("kBiasLanes", lanes);
  add_flag(source, "kBiased", attention.bias != nullptr);
  add_flag(source, "kHides", attention.order.hides_masked_keys);
  add_flag(source, "kShifted", attention.first_key.has_value());
  add_flag(source, "kSurveyed", attention.survey.has_value());
  add_flag(source, "kWholeBlocks",
           !attention.first_key && attention.keys.bounds().low > 0 &&
               schedule::is_multiple(attention.keys, attention.order.key_block));
  source.add_constant("kSurveyCell", ir::kSurveyCell);
  source.add_constant("kSomeVisible", ir::kSomeVisible);
  source.add_constant("kSomeBiased", ir::kSomeBiased);

  std::string bias;
  if (attention.bias) {
    const int root = static_cast<int>(attention.bias->program.size()) - 1;
    bias = ProgramText(source, *attention.bias, {root}, schedule::kColumnIndex, lanes).whole();
  }
  source.add_method("void bias(Index i0, Index i1, Index i2, float* terms)", bias);
  const auto element = [&](std::string_view type, const std::optional<schedule::Operand>& operand, bool is_matrix) {
    if (!operand) return std::string("return 0;");
    const std::string place = is_matrix ? format(" + down * {} + across * {}", source.text(operand->strides[0]),
                                                 source.text(operand->strides[1]))
                                        : "";
    return format("return static_cast<const {}*>(buffers[{}])[{}{}];", type, operand->slot,
                  source.text(operand->offset), place);
  };
  source.add_method("i64 first_key(Index i0)", element("i64", attention.first_key, false));
  source.add_method("u32 survey(Index i0, Index down, Index across)", element("u8", attention.survey, true));
}

}  // namespace

bool has_segments(const Attention& attention) {
  return attention.order.segment != 0 && attention.keys.bounds().high > attention.order.segment;
}

void add_softmax(Source& source, const Attention& attention) {
  const ir::AttentionOrder& order = attention.order;
  const bool binary = is_on_tensor_cores(attention) && order.binary_weights;
  const auto scale = static_cast<float>(attention.scale);
  auto cap = static_cast<float>(attention.cap);
  const math::ScoreUnits units =
      binary ? math::BinaryWeights::units(scale, cap) : math::NaturalWeights::units(scale, cap);
  const std::array members{units.factor, units.scale, units.per_bias, units.rate, units.round_rate};
  source.add_member(format("using Weights = {}Weights;", binary ? "Binary" : "Natural"));
  std::string value =
      format("{{{}}}", join(members, ", ", [](float member) { return literal_text({.data = &member}); }));
  if (const std::optional<schedule::Operand>& open = attention.open_scale) {
    value = format("Weights::units(float(static_cast<const double*>(buffers[{}])[{}]), {})", open->slot,
                   source.text(open->offset.with_index(schedule::kBatchIndex, 0)), literal_text({.data = &cap}));
  }
  source.add_method("ScoreUnits units()", format("return {};", value));
  source.add_constant("kKeyBlock", order.key_block);
  source.add_constant("kSegmentBlocks", has_segments(attention) ? order.segment / order.key_block : 0);
  add_flag(source, "kTotalsByProduct", order.totals_by_product);
  add_flag(source, "kPrescaled", units.factor != 1 || attention.open_scale.has_value());
  add_flag(source, "kCapped", cap != 0);
  add_flag(source, "kZeroIfEmpty", attention.empty_guard || attention.nan_guard);
  add_flag(source, "kZeroIfNan", attention.nan_guard);
}

void add_attention(Source& source, const AttentionTile& tile) {
  const auto& attention = source.task().kernel.as<Attention>();
  const std::string_view stored = is_on_tensor_cores(attention) ? "u16" : "float";
  source.add_member(format("using Element = {};", element_name(attention.dtype)));
  source.add_constant("kRows", tile.rows);
  source.add_constant("kWidth", tile.width);
  source.add_constant("kDepth", round_up(attention.depth, is_on_tensor_cores(attention) ? 8 : 4));
  source.add_size("keys", attention.keys);
  for (const auto& [name, operand] : {std::pair{"q", &attention.q}, {"k", &attention.k}, {"v", &attention.v}}) {
    source.add_method(format("const {}* {}(Index i0, Index row)", stored, name),
                      format("return static_cast<const {}*>(buffers[{}]) + ({} + row * {});", stored, operand->slot,
                             source.text(operand->offset), source.text(operand->strides[0])));
  }
  add_softmax(source, attention);
  add_mask(source, attention);
  add_epilogue(source, 4, 1, 0);
}

}  // namespace isobit::cuda
