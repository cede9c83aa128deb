#include "cuda/launcher.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <list>
#include <map>
#include <numeric>
#include <utility>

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
    Recordings& recordings = recordings_of(stretch);
    const bool is_repeated = bring_to_front(recordings, stretch);
    Recording& recording = recordings.recent.front();
    if (const bool spreads = is_captured || is_alone(stretch.stream); spreads != recording.spreads)
      reassign(recording, stretch, spreads);
    const bool has_run = std::exchange(recordings.has_run, true);
    const bool has_graph = !is_captured && has_run && prepare_graph(recording, is_repeated);
    // Work that is queued outlasts an interrupt, so a long loop does not run far ahead of the GPU.
    if (stretch.part >= kMostParts && !is_captured && is_interruptible()) wait_for(stretch.stream);
    if (has_graph) return recording.graph->enqueue(stretch.stream);
    for (Launch& launch : recording.launches) launch.enqueue(stretch.stream);
  }

  /// A kernel's time is what it adds to the kernels before it, which keeps the caches and the overlap as they really
  /// are. Only a window of those runs, so that a long model's profile takes linear time.
  std::vector<double> profile(const Stretch& stretch) override {
    constexpr int kRounds = 5;
    constexpr int kRuns = 4;
    constexpr double kWindowMilliseconds = 0.5;
    const Device::Scope scope(device_);
    std::vector<Launch> launches = launches_of(stretch);
    const auto time_of = [&](std::size_t first, std::size_t end) {
      poll_interrupt();
      const LaunchGraph graph(device_, std::span(launches).subspan(first, end - first));
      const auto repeat = [&] {
        for (int run = 0; run < kRuns; ++run) graph.enqueue(stretch.stream);
      };
      double least = std::numeric_limits<double>::infinity();
      repeat();
      for (int round = 0; round < kRounds; ++round)
        least = std::min(least, device_.time(stretch.stream, repeat) / kRuns);
      return least;
    };
    std::vector<double> times;
    while (times.size() < launches.size()) {
      // A later window starts with the last kernel of the one before.
      const std::size_t lead = times.empty() ? 0 : 1;
      const std::size_t first = times.size() - lead;
      std::vector<double> ends;
      while (first + ends.size() < launches.size() && (ends.size() <= lead || ends.back() < kWindowMilliseconds))
        ends.push_back(time_of(first, first + ends.size() + 1));
      // Noise only adds time, so a run that took longer than a longer one is timed again.
      for (std::size_t i = ends.size(); i-- > 1;) {
        if (ends[i - 1] > ends[i]) ends[i - 1] = std::min(ends[i], time_of(first, first + i));
      }
      std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
      times.insert(times.end(), ends.begin() + static_cast<std::ptrdiff_t>(lead), ends.end());
    }
    // A window may overwrite what it reads, so only a whole run leaves the right values.
    for (Launch& launch : launches) launch.enqueue(stretch.stream);
    return times;
  }

 private:
  /// The later parts of a loop share their recordings.
  static constexpr std::int64_t kMostParts = 64;

  /// A stretch's launches, with the sizes and the buffers that they have now.
  struct Recording {
    Ints symbols;
    std::vector<void*> buffers;
    std::vector<Launch> launches;
    std::optional<LaunchGraph> graph{};
    /// Whether the graph has all that the launches have.
    bool is_ready = false;
    bool spreads = true;
  };

  /// One recording serves any sizes and buffers, by updates. Those that keep coming back get one of their own, which
  /// needs none: a caller's allocator tends to take turns between a few addresses, and a server between a few shapes.
  struct Recordings {
    static constexpr std::size_t kMost = 8;
    /// The most recently used first.
    std::list<Recording> recent;
    /// Hashes of the latest sizes and buffers that had no recording.
    std::array<std::uint64_t, 4 * kMost> misses{};
    std::size_t miss_count = 0;
    bool has_run = false;
  };

  Recordings& recordings_of(const Stretch& stretch) {
    return recordings_[{stretch.first, std::min(stretch.part, kMostParts)}];
  }

  std::span<void* const> slots_of(int step, const Stretch& stretch) {
    slots_.clear();
    for (const int buffer : plan_.kernels[step].buffers) slots_.push_back(stretch.buffers[buffer]);
    return slots_;
  }

  /// Drops the turns that the stretch does not have, and adds those that are missing.
  void resize(std::vector<Launch>& launches, const Stretch& stretch, bool spreads) {
    const int kernels = stretch.end - stretch.first;
    const std::int64_t count = kernels * stretch.turns;
    if (std::ssize(launches) > count) launches.erase(launches.begin() + count, launches.end());
    launches.reserve(count);
    for (auto i = std::ssize(launches); i < count; ++i) {
      const Stretch turn = stretch.turn(i / kernels);
      const int step = stretch.first + static_cast<int>(i % kernels);
      launches.emplace_back(kernels_[step].variant, kernels_[step].function.get(), device_.target(),
                            slots_of(step, turn), turn.symbols);
      if (spreads) continue;
      launches.back().set_spreading(false);
      launches.back().assign(slots_of(step, turn), turn.symbols);
    }
  }

  std::vector<Launch> launches_of(const Stretch& stretch) {
    std::vector<Launch> launches;
    resize(launches, stretch, true);
    return launches;
  }

  /// Makes the first recording that of `stretch`. Returns whether it was there already.
  bool bring_to_front(Recordings& recordings, const Stretch& stretch) {
    std::list<Recording>& recent = recordings.recent;
    const auto found = std::ranges::find_if(recent, [&](const Recording& recording) {
      return std::ranges::equal(recording.symbols, stretch.symbols) &&
             std::ranges::equal(recording.buffers, stretch.buffers);
    });
    if (found != recent.end()) {
      recent.splice(recent.begin(), recent, found);
      return true;
    }
    std::uint64_t hash = 1;
    for (const std::int64_t size : stretch.symbols) hash = mix(hash, static_cast<std::uint64_t>(size));
    for (void* buffer : stretch.buffers) hash = mix(hash, reinterpret_cast<std::uintptr_t>(buffer));
    const bool keeps_returning = std::ranges::count(recordings.misses, hash) >= 2;
    recordings.misses.at(recordings.miss_count++ % recordings.misses.size()) = hash;
    if (recent.empty() || (keeps_returning && recent.size() < Recordings::kMost)) {
      recent.push_front({{stretch.symbols.begin(), stretch.symbols.end()},
                         {stretch.buffers.begin(), stretch.buffers.end()},
                         launches_of(stretch)});
    } else {
      recent.splice(recent.begin(), recent, std::prev(recent.end()));
      reassign(recent.front(), stretch, recent.front().spreads);
    }
    return false;
  }

  /// Spreading shortens one run by taking room that runs on other streams could use, so it stops while there are any.
  bool is_alone(Handle stream) {
    constexpr int kQuietRuns = 16;
    runs_until_alone_ = device_.follows_another_stream(stream) ? kQuietRuns : std::max(runs_until_alone_ - 1, 0);
    return runs_until_alone_ == 0;
  }

  void reassign(Recording& recording, const Stretch& stretch, bool spreads) try {
    recording.is_ready = false;
    const bool respreads = std::exchange(recording.spreads, spreads) != spreads;
    const int kernels = stretch.end - stretch.first;
    const Stretch recorded{stretch.first,     stretch.end, recording.buffers,
                           recording.symbols, nullptr,     std::ssize(recording.launches) / kernels};
    for (std::int64_t number = 0; number < std::min(recorded.turns, stretch.turns); ++number) {
      const Stretch before = recorded.turn(number);
      const Stretch turn = stretch.turn(number);
      const bool all_change = respreads || !std::ranges::equal(before.symbols, turn.symbols);
      const auto has_moved = [&](int buffer) { return before.buffers[buffer] != turn.buffers[buffer]; };
      for (int step = stretch.first; step < stretch.end; ++step) {
        if (!all_change && std::ranges::none_of(plan_.kernels[step].buffers, has_moved)) continue;
        Launch& launch = recording.launches[number * kernels + step - stretch.first];
        launch.set_spreading(spreads);
        launch.assign(slots_of(step, turn), turn.symbols);
      }
    }
    resize(recording.launches, stretch, spreads);
    recording.symbols.assign(stretch.symbols.begin(), stretch.symbols.end());
    recording.buffers.assign(stretch.buffers.begin(), stretch.buffers.end());
  } catch (...) {
    recordings_of(stretch).recent.pop_front();  // One that is half changed must never run.
    throw;
  }

  /// Whether the graph can run the launches. It cannot if other ones are empty, as with an empty cache of keys. It is
  /// then made again only if it lacks kernels or the run repeats, so that changing sizes do not keep making graphs.
  bool prepare_graph(Recording& recording, bool is_repeated) const {
    std::optional<LaunchGraph>& graph = recording.graph;
    if (!recording.is_ready && !(graph && graph->update(recording.launches))) {
      const auto kernels = std::ranges::count(recording.launches, false, &Launch::is_empty);
      if (graph && !is_repeated && kernels <= graph->node_count()) return false;
      graph.emplace(device_, recording.launches);
    }
    recording.is_ready = true;
    return true;
  }

  const Device& device_;
  const schedule::Plan& plan_;
  std::span<const CompiledKernel> kernels_;
  /// By a stretch's first kernel and its part.
  std::map<std::pair<int, std::int64_t>, Recordings> recordings_;
  std::vector<void*> slots_;
  int runs_until_alone_ = 0;
};

}  // namespace

std::unique_ptr<schedule::Launcher> create_launcher(const Device& device, const schedule::Plan& plan,
                                                    std::span<const CompiledKernel> kernels) {
  return std::make_unique<Launcher>(device, plan, kernels);
}

}  // namespace isobit::cuda
