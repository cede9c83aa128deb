#include "cuda/launcher.hpp"

#include <algorithm>
#include <limits>
#include <list>
#include <map>
#include <numeric>

#include "cuda/launch.hpp"

namespace isobit::cuda {
namespace {

using schedule::Stretch;

class Launcher : public schedule::Launcher {
 public:
  Launcher(const Device& device, const schedule::Plan& plan, std::span<const CompiledKernel> kernels)
      : device_(device), plan_(plan), kernels_(kernels) {}

  void launch(const Stretch& stretch) override {
    device_.check_stream(stretch.stream);
    const Device::Scope scope(device_);
    const bool is_captured = is_capturing(stretch.stream);
    if (is_captured) device_.keep_for_capture(stretch.buffers, stretch.stream);
    Recording& recording = recording_for(stretch);
    if (recording.runs++ == 0 || is_captured) {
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
    const auto time_of_first = [&](std::size_t count) {
      const LaunchGraph graph(device_, std::span(launches).first(count));
      const auto repeat = [&] {
        for (int run = 0; run < kRuns; ++run) graph.enqueue(stretch.stream);
      };
      double least = std::numeric_limits<double>::infinity();
      repeat();
      for (int round = 0; round < kRounds; ++round)
        least = std::min(least, device_.time(stretch.stream, repeat) / kRuns);
      return least;
    };
    std::vector<double> ends(launches.size());
    for (std::size_t i = 0; i < ends.size(); ++i) ends[i] = time_of_first(i + 1);
    // Noise only adds time, so a run that took longer than a longer one is timed again.
    for (std::size_t i = ends.size(); i-- > 1;) {
      if (ends[i - 1] > ends[i]) ends[i - 1] = std::min(ends[i], time_of_first(i));
    }
    std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
    return ends;
  }

 private:
  /// A stretch at one shape, on one set of buffers.
  struct Recording {
    Ints symbols;
    std::vector<void*> buffers;
    std::vector<Launch> launches{};
    std::optional<LaunchGraph> graph{};
    std::int64_t runs = 0;
  };

  std::span<void* const> slots_of(int step, const Stretch& stretch) {
    slots_.clear();
    for (const int buffer : plan_.kernels[step].buffers) slots_.push_back(stretch.buffers[buffer]);
    return slots_;
  }

  /// A caller's allocator tends to take turns between a few addresses. Each set gets a graph, which is then launched
  /// as it is; beyond that, the graph that has waited longest is changed.
  Recording& recording_for(const Stretch& stretch) {
    constexpr int kMostSetsOfBuffers = 4;
    constexpr std::size_t kMostRecordings = 128;
    std::list<Recording>& recordings = recordings_[stretch.first];
    const auto bring_to_front = [&](auto recording) -> Recording& {
      recordings.splice(recordings.begin(), recordings, recording);
      return *recording;
    };
    int sets = 0;
    auto chosen = recordings.end();
    for (auto recording = recordings.begin(); recording != recordings.end(); ++recording) {
      if (!std::ranges::equal(recording->symbols, stretch.symbols)) continue;
      chosen = recording;
      if (std::ranges::equal(recording->buffers, stretch.buffers)) return bring_to_front(chosen);
      if (++sets == kMostSetsOfBuffers) break;
    }
    // Until a shape has come up several times, another graph would cost more than it saves.
    if (sets == kMostSetsOfBuffers || (sets != 0 && chosen->runs < kMostSetsOfBuffers)) {
      move_buffers(*chosen, stretch);
      return bring_to_front(chosen);
    }
    Recording recording{{stretch.symbols.begin(), stretch.symbols.end()},
                        {stretch.buffers.begin(), stretch.buffers.end()}};
    recording.runs = sets == 0 ? 0 : chosen->runs;
    recording.launches.reserve(stretch.end - stretch.first);
    for (int step = stretch.first; step < stretch.end; ++step) {
      recording.launches.emplace_back(kernels_[step].variant, kernels_[step].function.get(), device_.target(),
                                      slots_of(step, stretch), stretch.symbols);
    }
    if (recordings.size() == kMostRecordings) recordings.pop_back();
    return recordings.emplace_front(std::move(recording));
  }

  void move_buffers(Recording& recording, const Stretch& stretch) try {
    const auto moved = [&](int buffer) { return recording.buffers[buffer] != stretch.buffers[buffer]; };
    for (int step = stretch.first; step < stretch.end; ++step) {
      if (std::ranges::none_of(plan_.kernels[step].buffers, moved)) continue;
      Launch& launch = recording.launches[step - stretch.first];
      launch.move_to(kernels_[step].variant, slots_of(step, stretch), stretch.symbols);
      if (recording.graph) recording.graph->replace(step - stretch.first, launch);
    }
    std::ranges::copy(stretch.buffers, recording.buffers.begin());
  } catch (...) {
    recordings_.clear();  // One that is half moved must never run.
    throw;
  }

  const Device& device_;
  const schedule::Plan& plan_;
  std::span<const CompiledKernel> kernels_;
  /// By a stretch's first kernel; the most recently used first.
  std::map<int, std::list<Recording>> recordings_;
  std::vector<void*> slots_;
};

}  // namespace

std::unique_ptr<schedule::Launcher> create_launcher(const Device& device, const schedule::Plan& plan,
                                                    std::span<const CompiledKernel> kernels) {
  return std::make_unique<Launcher>(device, plan, kernels);
}

}  // namespace isobit::cuda
