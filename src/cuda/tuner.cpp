#include "cuda/tuner.hpp"

#include <algorithm>
#include <limits>

#include "ir/attention.hpp"
#include "schedule/memory.hpp"

namespace isobit::cuda {

std::string Tuner::source() { return "using Index = long long;\n#include \"cuda/probe.cuh\"\n"; }

Tuner::Tuner(const Device& device, const std::string& code)
    : device_(device),
      probe_(device.load_kernel(code, "isobit_tuner_probe", 0, false)),
      stream_(device.create_stream()) {}

void Tuner::probe(const Task& task, int slot, void* memory, void* total) const {
  const schedule::Buffer& buffer = task.buffer(slot);
  const Variant variant{.symbols = {0, 1, 2}, .threads = 256, .blocks = 1024};
  Target serial = device_.target();
  serial.features = 0;
  const Ints sizes{static_cast<std::int64_t>(buffer.dtype), buffer.elements.evaluate(task.typical), slot};
  Launch(variant, probe_.get(), serial, std::array{memory, total}, sizes).enqueue(stream_.get());
}

std::vector<Tuner::Result> Tuner::measure(const Task& task, std::span<const Variant> variants,
                                          std::span<const std::string* const> code) {
  constexpr int kRepeats = 8;
  constexpr int kRounds = 3;
  const Device::Scope scope(device_);
  Handle stream = stream_.get();
  Ints offsets{schedule::kBufferAlignment};
  for (int slot = 0; slot < std::ssize(task.kernel.buffers); ++slot) {
    offsets.push_back(offsets.back() +
                      round_up(schedule::bytes_of(task.buffer(slot), task.typical), schedule::kBufferAlignment));
  }
  if (offsets.back() > arena_bytes_) {
    arena_ = nullptr;
    arena_ = device_.allocate(arena_bytes_ = offsets.back());
  }
  std::vector<void*> slots;
  for (int slot = 0; slot < std::ssize(task.kernel.buffers); ++slot) {
    slots.push_back(static_cast<char*>(arena_.get()) + offsets[slot]);
    probe(task, slot, slots.back(), nullptr);
  }
  // Variants skip different blocks of keys, and agree only if the survey is true of the bias. This one is of any.
  if (const auto* attention = std::get_if<schedule::Attention>(&task.kernel.work); attention && attention->survey) {
    const int slot = attention->survey->slot;
    check(driver().cuMemsetD8Async(slots[slot], ir::kSomeVisible | ir::kSomeBiased,
                                   schedule::bytes_of(task.buffer(slot), task.typical), stream),
          "fill memory");
  }

  std::vector<Result> results;
  std::vector<Owned> functions;
  std::vector<LaunchGraph> graphs;
  for (std::size_t i = 0; i < variants.size(); ++i) {
    functions.push_back(device_.load_kernel(*code[i], variants[i].name,
                                            most_shared_bytes(variants[i], device_.target()), variants[i].wants_cache));
    std::vector launches(kRepeats, Launch(variants[i], functions.back().get(), device_.target(), slots, task.typical));
    graphs.emplace_back(device_, launches);

    const std::vector<int> stores = schedule::stores_of(task.kernel);
    const auto each_result = [&](void* total) {
      for (const int store : stores)
        probe(task, task.kernel.program[store].slot, slots[task.kernel.program[store].slot], total);
    };
    Result& result = results.emplace_back(Result{std::numeric_limits<double>::infinity(), 0});
    check(driver().cuMemsetD8Async(arena_.get(), 0, sizeof result.checksum, stream), "clear memory");
    each_result(nullptr);
    launches[0].enqueue(stream);
    each_result(arena_.get());
    check(driver().cuMemcpyAsync(&result.checksum, arena_.get(), sizeof result.checksum, stream), "copy a checksum");
    check(driver().cuStreamSynchronize(stream), "run a kernel");
  }
  // In rounds, so that a change of clock speed reaches all variants alike.
  for (int round = 0; round < kRounds; ++round) {
    const double best = std::ranges::min(results, {}, &Result::microseconds).microseconds;
    for (std::size_t i = 0; i < graphs.size(); ++i) {
      // Another process may have had the GPU during one round.
      if (round > 1 && results[i].microseconds > 1.5 * best) continue;
      // The first run covers the time that the host takes to queue the second.
      graphs[i].enqueue(stream);
      results[i].microseconds =
          std::min(results[i].microseconds, 1000 * device_.time(stream, [&] { graphs[i].enqueue(stream); }) / kRepeats);
    }
  }
  return results;
}

}  // namespace isobit::cuda
