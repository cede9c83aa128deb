// What the engine asks of a back end.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "base/interrupt.hpp"
#include "isobit/isobit.hpp"
#include "schedule/plan.hpp"

namespace isobit::schedule {

/// Kernels [first, end) of a plan, none of them a host step, with everything that they need.
struct Stretch {
  int first, end;
  std::span<void* const> buffers;
  std::span<const std::int64_t> symbols;
  Stream stream;
  /// It runs this often, and `buffers` and `symbols` hold one table after the other, one for each turn.
  std::int64_t turns = 1;
  /// A long loop comes in several stretches. This numbers them.
  std::int64_t part = 0;

  [[nodiscard]] Stretch turn(std::int64_t number) const {
    const auto table = [&](auto all) { return all.subspan(all.size() / turns * number, all.size() / turns); };
    return {first, end, table(buffers), table(symbols), stream};
  }
};

/// Runs a plan's kernels for one thread at a time.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void launch(const Stretch& stretch) = 0;
  /// Runs a stretch of one turn, perhaps many times, and returns the milliseconds of each kernel.
  virtual std::vector<double> profile(const Stretch& stretch) = 0;
};

/// A plan's kernels, ready to run. It must not outlive its plan or its back end.
class Executable {
 public:
  virtual ~Executable() = default;
  [[nodiscard]] virtual std::unique_ptr<Launcher> create_launcher() const = 0;
  /// How a kernel is run, for people.
  [[nodiscard]] virtual std::string configuration(int kernel) const = 0;
};

/// A processor and its memory. All but compile() may be called from several threads at once.
class Backend {
 public:
  virtual ~Backend() = default;

  /// `typical` are values of the symbols to tune for; it is empty if none are known.
  [[nodiscard]] virtual std::unique_ptr<Executable> compile(const Plan& plan,
                                                            std::span<const std::int64_t> typical) = 0;

  /// False if the processor is not in this machine. Only compile() works then.
  [[nodiscard]] virtual bool can_run() const = 0;
  [[nodiscard]] virtual Memory memory() const = 0;
  /// Whether kernels can use this tensor where it is. Throws if it is in memory that cannot even be copied.
  [[nodiscard]] virtual bool can_address(const Tensor& tensor) const = 0;
  /// Memory that work on `stream` may use.
  [[nodiscard]] virtual Tensor allocate(DType dtype, Ints shape, Stream stream) const = 0;
  /// The same, but not rounded up. If it `is_limited`, it has no byte to spare, and is freed with the tensor.
  [[nodiscard]] virtual Tensor allocate_workspace(std::int64_t bytes, Stream stream, bool is_limited) const = 0;
  /// Memory that any stream may use, and that is freed with the tensor.
  [[nodiscard]] virtual Tensor allocate_lasting(std::int64_t bytes) const = 0;
  /// Copies in the order of `stream`. Host memory is safe to touch only after synchronize().
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) const = 0;
  virtual void synchronize(Stream stream) const = 0;
  /// A copy to or from the host waits for the stream's earlier work, where no interrupt can end it. This waits first.
  void await_copy(Stream stream) const {
    if (is_interruptible()) synchronize(stream);
  }
  /// Waits for all streams, unless `next` is being captured, which forbids that. Returns whether it waited.
  [[nodiscard]] virtual bool drain(Stream next) const = 0;
  /// If `stream` is being captured, makes these buffers last as long as the graph. A launcher does so for its own.
  virtual void keep_for_capture(std::span<void* const> /*buffers*/, Stream /*stream*/) const {}
  /// Calls foreign code that puts work on the processor.
  virtual void with_processor(const std::function<void()>& work) const { work(); }
  /// Milliseconds that the processor spends on what `work` puts on `stream`.
  [[nodiscard]] virtual double time(Stream stream, const std::function<void()>& work) const = 0;
};

/// Where a back end keeps compiled code and tuning results: in the engine, to be saved with it, and in the cache that
/// builds share. Only cache() may be called from several threads at once.
class Artifacts {
 public:
  virtual ~Artifacts() = default;
  [[nodiscard]] virtual std::optional<std::string> kept(const Hash& key) const = 0;
  /// Whether the engine file holds this value under any key. Keys change with the generated code, and so with releases.
  [[nodiscard]] virtual bool mentions(const std::string& value) const = 0;
  virtual void keep(const Hash& key, const std::string& value) = 0;
  [[nodiscard]] virtual std::optional<std::string> cached(const Hash& key) const = 0;
  virtual void cache(const Hash& key, const std::string& value) = 0;
};

}  // namespace isobit::schedule
