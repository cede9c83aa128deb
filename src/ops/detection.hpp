// Non-maximum suppression.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

struct Suppression {
  /// Scalars.
  Value most_per_class, overlap_threshold;
  OptionalValue score_threshold{};
  /// A box is its centre and its size, and not two opposite corners.
  bool centred = false;
};
/// Rows of (sample, class, box) for boxes[batch, count, 4] and scores[batch, classes, count], best box first within
/// a class. A box is dropped if its intersection over union with a better one that is kept exceeds the threshold.
/// Measuring their number splits the run.
Value non_max_suppression(Value boxes, Value scores, const Suppression& how);

struct Detector {
  std::int64_t most;
  /// A box is dropped from this overlap on, and takes part from this score on.
  float overlap_threshold, score_threshold;
  bool centred = false;
  /// The scores are logits.
  bool applies_sigmoid = false;
  /// Boxes of different classes suppress each other.
  bool ignores_classes = false;
  /// A class that takes no part, or -1.
  std::int64_t background = -1;
  /// [1 or batch, count, 4], in the form of the boxes, which are then relative to these.
  OptionalValue anchors{};
};
/// Best first, and then zeros.
struct Detections {
  Value count;    // int32 [batch, 1]
  Value corners;  // [batch, most, 4]
  Value scores;   // [batch, most]
  Value classes;  // int32 [batch, most]
};
/// The best boxes of all classes that suppression keeps, for scores[batch, count, classes] and boxes[batch, count, 4]
/// or boxes[batch, count, 1 or classes, 4].
Detections detect(Value boxes, Value scores, const Detector& how);

}  // namespace isobit::ops
