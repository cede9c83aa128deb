// Suppression, and the pooling of regions.
#include <cmath>
#include <limits>

#include "cpu/elements.hpp"
#include "math/boxes.hpp"
#include "math/ranking.hpp"

namespace isobit::cpu {
namespace {

using math::Box;

/// Boxes edge by edge, so that vectors can find the few that meet another.
class BoxTable {
 public:
  BoxTable(float* edges, std::int64_t room) : edges_(edges), room_(room) {}

  [[nodiscard]] Box at(std::int64_t i) const {
    return {edges_[i], edges_[room_ + i], edges_[2 * room_ + i], edges_[3 * room_ + i]};
  }
  void set(std::int64_t i, const Box& box) const {
    edges_[i] = box.top;
    edges_[room_ + i] = box.left;
    edges_[2 * room_ + i] = box.bottom;
    edges_[3 * room_ + i] = box.right;
  }

  /// Whether `test` holds for one of those from `first` to `end` that meet the box, or for any if `meets_all`.
  template <class Test>
  [[nodiscard]] bool any_meeting(const Box& box, std::int64_t first, std::int64_t end, bool meets_all,
                                 const Test& test) const {
    constexpr std::int64_t kBatch = 16;
    const auto meets = [this, box](std::int64_t i) {
      const Box other = at(i);
      return int{other.top < box.bottom} & int{box.top < other.bottom} & int{other.left < box.right} &
             int{box.left < other.right};
    };
    for (; first < end; first += kBatch) {
      const std::int64_t stop = std::min(first + kBatch, end);
      int meeting = meets_all ? 1 : 0;
      for (std::int64_t i = first; i < stop; ++i) meeting += meets(i);
      for (std::int64_t i = first; meeting != 0 && i < stop; ++i) {
        if ((meets_all || meets(i) != 0) && test(i)) return true;
      }
    }
    return false;
  }

 private:
  float* edges_;
  std::int64_t room_;
};

using Candidate = math::Ranked<std::uint32_t>;

/// The boxes that are kept. Many are filed in bands by their top edge, and a band is searched only if its hull meets a
/// candidate. Exporters that move each class to a place of its own thereby pay only for comparisons within a class.
class KeptBoxes {
 public:
  KeptBoxes(const Box* boxes, std::span<const Candidate> candidates, std::int64_t most, Worker& worker)
      : bands_(std::max<std::int64_t>(
            std::llround(std::sqrt(std::min(std::ssize(candidates), most))) / 2 - kFewestBands, 1)),
        starts_(worker.offsets.get<std::int64_t>(2 * bands_ + 1)),
        ends_(starts_ + bands_ + 1),
        boxes_(worker.operands.get<float>(4 * std::ssize(candidates)), std::ssize(candidates)),
        hulls_(worker.sums.get<float>(4 * bands_), bands_) {
    std::fill_n(starts_, bands_ + 1, 0);
    if (bands_ > 1) {
      float highest = -kInfinity;
      for (const Candidate& candidate : candidates) {
        const float top = boxes[candidate.position].top;
        if (!std::isfinite(top)) continue;
        lowest_ = std::min(lowest_, top);
        highest = std::max(highest, top);
      }
      scale_ = static_cast<float>(bands_) / (highest - lowest_);
      for (const Candidate& candidate : candidates) ++starts_[band_of(boxes[candidate.position]) + 1];
    }
    for (std::int64_t band = 0; band < bands_; ++band) {
      starts_[band + 1] += ends_[band] = starts_[band];
      hulls_.set(band, {kInfinity, kInfinity, -kInfinity, -kInfinity});
    }
  }

  void add(const Box& box) {
    const std::int64_t band = band_of(box);
    boxes_.set(ends_[band]++, box);
    const Box hull = hulls_.at(band);
    hulls_.set(band, {std::min(hull.top, box.top), std::min(hull.left, box.left), std::max(hull.bottom, box.bottom),
                      std::max(hull.right, box.right)});
  }

  [[nodiscard]] bool any_overlaps(const Box& box, float threshold) const {
    return hulls_.any_meeting(box, 0, bands_, threshold < 0, [&](std::int64_t band) {
      return boxes_.any_meeting(box, starts_[band], ends_[band], threshold < 0,
                                [&](std::int64_t i) { return math::overlaps(box, boxes_.at(i), threshold); });
    });
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  /// Fewer would not pay for sorting the candidates into them.
  static constexpr std::int64_t kFewestBands = 8;

  [[nodiscard]] std::int64_t band_of(const Box& box) const {
    const float place = (box.top - lowest_) * scale_;
    return place > 0 ? static_cast<std::int64_t>(std::min(place, static_cast<float>(bands_ - 1))) : 0;
  }

  std::int64_t bands_, *starts_, *ends_;
  BoxTable boxes_, hulls_;
  float lowest_ = kInfinity, scale_ = 0;
};

class Suppress : public Kernel {
 public:
  explicit Suppress(const schedule::Kernel& kernel) : kernel_(kernel) {}

  void run(const Invocation& invocation) const override {
    const auto extent = [&](int axis) { return kernel_.extents[axis].evaluate(invocation.symbols); };
    const std::int64_t rows = extent(1), count = extent(2), width = extent(3);
    const std::span<void* const> slots = invocation.slots;
    const Limits limits{std::min(*static_cast<const std::int64_t*>(slots[2]), width),
                        *static_cast<const float*>(slots[3]), *static_cast<const float*>(slots[4])};
    for_each_row(invocation, extent(0) * rows, count + width, [&](std::int64_t row, Worker& worker) {
      std::int64_t* result = static_cast<std::int64_t*>(slots[5]) + row * width;
      std::fill_n(result, width, -1);
      suppress(static_cast<const Box*>(slots[0]) + row / rows * count,
               std::span(static_cast<const float*>(slots[1]) + row * count, count), limits, result, worker);
    });
  }

 private:
  struct Limits {
    std::int64_t most;
    float overlap, score;
  };

  static std::span<Candidate> candidates_among(std::span<const float> scores, float threshold, Worker& worker) {
    constexpr std::size_t kBatch = 32;
    auto* candidates = worker.results.get<Candidate>(std::ssize(scores));
    std::size_t count = 0;
    for (std::size_t first = 0; first < scores.size(); first += kBatch) {
      const std::size_t end = std::min(first + kBatch, scores.size());
      int passing = 0;
      for (std::size_t i = first; i < end; ++i) passing += scores[i] <= threshold ? 0 : 1;
      for (std::size_t i = first; passing != 0 && i < end; ++i) {
        if (math::is_candidate(scores[i], threshold))
          candidates[count++] = {static_cast<std::uint32_t>(i), math::sort_key<math::F32>(scores[i], true)};
      }
    }
    return {candidates, count};
  }

  /// A heap orders only the candidates that are reached.
  static void suppress(const Box* boxes, std::span<const float> scores, const Limits& limits, std::int64_t* result,
                       Worker& worker) {
    constexpr std::size_t kTurnsPerPoll = 256;
    const auto is_worse = [](Candidate a, Candidate b) { return math::precedes(b, a); };
    std::span<Candidate> heap = candidates_among(scores, limits.score, worker);
    std::ranges::make_heap(heap, is_worse);
    if (limits.most <= 0) return;
    KeptBoxes kept(boxes, heap, limits.most, worker);
    for (std::int64_t count = 0; count < limits.most && !heap.empty(); heap = heap.first(heap.size() - 1)) {
      if (heap.size() % kTurnsPerPoll == 0) poll_interrupt();
      std::ranges::pop_heap(heap, is_worse);
      const Box box = boxes[heap.back().position];
      if (kept.any_overlaps(box, limits.overlap)) continue;
      result[count++] = heap.back().position;
      kept.add(box);
    }
  }

  const schedule::Kernel& kernel_;
};

template <class T, bool kLargest>
class PoolBins : public Kernel {
 public:
  explicit PoolBins(const schedule::Kernel& kernel) : kernel_(kernel) {}

  void run(const Invocation& invocation) const override {
    const auto& pool = kernel_.as<schedule::PoolBins>();
    const auto size = [&](const Expr& expr) { return expr.evaluate(invocation.symbols); };
    const std::int64_t height = size(kernel_.extents[1]), width = size(kernel_.extents[2]);
    const std::int64_t channels = size(kernel_.extents[3]), images = size(pool.images);
    const std::int64_t rows = images == 0 ? 0 : size(pool.rows), columns = size(pool.columns);
    for_each_row(invocation, size(kernel_.extents[0]) * height, width * channels, [&](std::int64_t row, Worker&) {
      const std::int64_t region = row / height;
      const std::int64_t image = math::image_at(static_cast<const std::int64_t*>(invocation.slots[1])[region], images);
      const T* x = static_cast<const T*>(invocation.slots[0]) + image * rows * columns * channels;
      const T* bins = static_cast<const T*>(invocation.slots[2]) + 6 * region;
      const math::BinAxis<T> down = math::bin_axis(bins, row % height, rows);
      for (std::int64_t column = 0; column < width; ++column) {
        T* result = static_cast<T*>(invocation.slots[3]) + (row * width + column) * channels;
        math::pool_bin<kLargest>(x, channels, down, math::bin_axis(bins + 3, column, columns), result, channels);
      }
    });
  }

 private:
  const schedule::Kernel& kernel_;
};

template <class T>
std::unique_ptr<Kernel> pool_bins_of(const schedule::Kernel& kernel) {
  if (kernel.as<schedule::PoolBins>().fn == ir::Fn::max) return std::make_unique<PoolBins<T, true>>(kernel);
  return std::make_unique<PoolBins<T, false>>(kernel);
}

}  // namespace

std::unique_ptr<Kernel> prepare_suppress(const schedule::Kernel& kernel) { return std::make_unique<Suppress>(kernel); }

std::unique_ptr<Kernel> prepare_pool_bins(const schedule::Kernel& kernel) {
  return kernel.as<schedule::PoolBins>().dtype == DType::f64 ? pool_bins_of<double>(kernel)
                                                             : pool_bins_of<float>(kernel);
}

}  // namespace isobit::cpu
