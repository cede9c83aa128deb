#include "ops/detection.hpp"

#include "onnx/operators.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

Value non_max_suppression(const Call& c) {
  const auto scalar = [&](std::size_t position) {
    return c.has_input(position) && c.input(position).shape() != Shape{0}
               ? OptionalValue(reshape(c.input(position), {}))
               : std::nullopt;
  };
  const auto zero = [&](DType dtype) { return ops::full(c.builder(), dtype, {}, 0); };
  return ops::non_max_suppression(c.input(0), c.input(1),
                                  {scalar(2).value_or(zero(DType::i64)), scalar(3).value_or(zero(DType::f32)),
                                   scalar(4), c.flag("center_point_box")});
}

Values efficient_nms(const Call& c) {
  c.ignore({"plugin_version", "plugin_namespace"});
  const Value scores = c.input(1).rank() == 4 ? squeeze(c.input(1), {3}) : c.input(1);
  const ops::Detections found =
      ops::detect(c.input(0), scores,
                  {.most = c.integer("max_output_boxes"),
                   .overlap_threshold = static_cast<float>(c.real("iou_threshold")),
                   .score_threshold = static_cast<float>(c.real("score_threshold")),
                   .centred = ops::in_range(c.integer("box_coding", 0), 0, 1, "box_coding") == 1,
                   .applies_sigmoid = c.integer("score_activation", 0) != 0,
                   .ignores_classes = c.integer("class_agnostic", 0) != 0,
                   .background = c.integer("background_class", -1),
                   .anchors = c.optional_input(2)});
  return {found.count, found.corners, found.scores, found.classes};
}

}  // namespace

void add_detection(OperatorTable& table) {
  table.add("NonMaxSuppression", non_max_suppression, "The size of the result depends on data, which splits the run.");
  table.add("EfficientNMS_TRT", efficient_nms, "TensorRT's plugin. Every box over the threshold takes part.");
  table.add("TRT.EfficientNMS_TRT", efficient_nms, "The same as `EfficientNMS_TRT`.");
}

}  // namespace isobit::onnx
