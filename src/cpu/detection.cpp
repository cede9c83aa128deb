// Suppression, and the pooling of regions.
#include "cpu/elements.hpp"
#include "math/boxes.hpp"
#include "math/ranking.hpp"

namespace isobit::cpu {
namespace {

using math::Box;

/// The boxes that are kept, edge by edge, so that vectors can find the few that meet another.
class KeptBoxes {
 public:
  KeptBoxes(Scratch& scratch, std::int64_t room) : edges_(scratch.get<float>(4 * room)), room_(room) {}

  [[nodiscard]] std::int64_t count() const { return count_; }

  void add(const Box& box) {
    float* edge = edges_ + count_++;
    edge[0] = box.top;
    edge[room_] = box.left;
    edge[2 * room_] = box.bottom;
    edge[3 * room_] = box.right;
  }

  [[nodiscard]] bool any_overlaps(Box box, float threshold) const {
    constexpr std::int64_t kBatch = 16;
    for (std::int64_t first = 0; first < count_; first += kBatch) {
      const std::int64_t end = std::min(first + kBatch, count_);
      int meeting = threshold < 0 ? 1 : 0;
      for (std::int64_t i = first; i < end; ++i) {
        const Box other = at(i);
        meeting += int{other.top < box.bottom} & int{box.top < other.bottom} & int{other.left < box.right} &
                   int{box.left < other.right};
      }
      for (std::int64_t i = first; meeting != 0 && i < end; ++i) {
        if (math::overlaps(box, at(i), threshold)) return true;
      }
    }
    return false;
  }

 private:
  [[nodiscard]] Box at(std::int64_t i) const {
    return {edges_[i], edges_[room_ + i], edges_[2 * room_ + i], edges_[3 * room_ + i]};
  }

  float* edges_;
  std::int64_t room_, count_ = 0;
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
  using Candidate = math::Ranked<std::uint32_t>;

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
    KeptBoxes kept(worker.operands, std::ssize(scores));
    for (; kept.count() < limits.most && !heap.empty(); heap = heap.first(heap.size() - 1)) {
      if (heap.size() % kTurnsPerPoll == 0) poll_interrupt();
      std::ranges::pop_heap(heap, is_worse);
      const Box box = boxes[heap.back().position];
      if (kept.any_overlaps(box, limits.overlap)) continue;
      result[kept.count()] = heap.back().position;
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
