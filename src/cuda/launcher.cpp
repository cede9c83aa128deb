#include "cuda/launcher.hpp"

#include <algorithm>
#include <limits>
#include <list>

#include "cuda/launch.hpp"

namespace isobit::cuda {
namespace {

using schedule::Stretch;

class Launcher : public schedule::Launcher {
 public:
  Launcher(const Device& device, const schedule::Plan& plan, std::span<const CompiledKernel> kernels)
      : device_(device), plan_(plan), kernels_(kernels) {}

  void launch(const Stretch& stretch) override {
    const Device::Scope scope(device_);
    Recording& recording = recording_for(stretch);
    if (recording.runs++ == 0 || is_capturing(stretch.stream)) {
      for (Launch& launch : recording.launches) launch.enqueue(stretch.stream);
      return;
    }
    if (!recording.graph) recording.graph.emplace(device_, recording.launches);
    recording.graph->enqueue(stretch.stream);
  }

  /// A kernel's time is what it adds to the run so far, which keeps the caches and the overlap as they really are.
  std::vector<double> profile(const Stretch& stretch) override {
    constexpr int kRounds = 5;
    constexpr int kRuns = 4;
    const Device::Scope scope(device_);
    std::vector<Launch>& launches = recording_for(stretch).launches;
    std::vector<double> times;
    double before = 0;
    for (std::size_t count = 1; count <= launches.size(); ++count) {
      const LaunchGraph graph(device_, std::span(launches).first(count));
      const auto repeat = [&] {
        for (int run = 0; run < kRuns; ++run) graph.enqueue(stretch.stream);
      };
      double least = std::numeric_limits<double>::infinity();
      repeat();
      for (int round = 0; round < kRounds; ++round)
        least = std::min(least, device_.time(stretch.stream, repeat) / kRuns);
      times.push_back(std::max(least - before, 0.0));
      before += times.back();
    }
    return times;
  }

 private:
  /// A stretch at one shape.
  struct Recording {
    int first;
    Ints symbols;
    std::vector<void*> buffers;
    std::vector<Launch> launches{};
    std::optional<LaunchGraph> graph{};
    std::int64_t runs = 0;
  };

  [[nodiscard]] Launch prepare(int step, const Stretch& stretch) const {
    std::vector<void*> slots;
    for (const int buffer : plan_.kernels[step].buffers) slots.push_back(stretch.buffers[buffer]);
    return {kernels_[step].variant, kernels_[step].function.get(), device_.target(), slots, stretch.symbols};
  }

  Recording& recording_for(const Stretch& stretch) {
    constexpr std::size_t kMostShapes = 32;
    const auto found = std::ranges::find_if(recordings_, [&](const Recording& recording) {
      return recording.first == stretch.first && std::ranges::equal(recording.symbols, stretch.symbols);
    });
    if (found == recordings_.end()) {
      Recording recording{stretch.first,
                          {stretch.symbols.begin(), stretch.symbols.end()},
                          {stretch.buffers.begin(), stretch.buffers.end()}};
      for (int step = stretch.first; step < stretch.end; ++step) recording.launches.push_back(prepare(step, stretch));
      if (recordings_.size() == kMostShapes) recordings_.pop_back();
      return recordings_.emplace_front(std::move(recording));
    }
    recordings_.splice(recordings_.begin(), recordings_, found);
    if (!std::ranges::equal(found->buffers, stretch.buffers)) move_buffers(*found, stretch);
    return *found;
  }

  void move_buffers(Recording& recording, const Stretch& stretch) const {
    const auto moved = [&](int buffer) { return recording.buffers[buffer] != stretch.buffers[buffer]; };
    for (int step = stretch.first; step < stretch.end; ++step) {
      if (std::ranges::none_of(plan_.kernels[step].buffers, moved)) continue;
      Launch& launch = recording.launches[step - stretch.first] = prepare(step, stretch);
      if (recording.graph) recording.graph->replace(step - stretch.first, launch);
    }
    recording.buffers.assign(stretch.buffers.begin(), stretch.buffers.end());
  }

  const Device& device_;
  const schedule::Plan& plan_;
  std::span<const CompiledKernel> kernels_;
  /// The most recently used first.
  std::list<Recording> recordings_;
};

}  // namespace

std::unique_ptr<schedule::Launcher> create_launcher(const Device& device, const schedule::Plan& plan,
                                                    std::span<const CompiledKernel> kernels) {
  return std::make_unique<Launcher>(device, plan, kernels);
}

}  // namespace isobit::cuda
