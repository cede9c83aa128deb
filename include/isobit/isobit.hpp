// isobit's C++ API: build an engine from a model, save and load it, and run it. Failures throw isobit::Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "isobit/error.hpp"
#include "isobit/tensor.hpp"

struct isobit_plugin;

namespace isobit {

/// `tf32` keeps float32 tensors, and lets tensor cores take their products.
enum class Precision : std::uint8_t { model, fp16, bf16, tf32 };
/// `int8` and `fp8` quantise both operands of products, and `int4` only the weights.
enum class Quantize : std::uint8_t { none, int8, fp8, int4 };
enum class Tune : std::uint8_t { none, fast, full };
enum class Severity : std::uint8_t { detail, note, warning };

/// The shapes that one input may take. Each profile gets kernels that are tuned for its `opt`.
struct ShapeRange {
  std::vector<std::int64_t> min, opt, max;
};
/// Ranges by input name. An input that is left out takes every shape that the model allows.
using Profile = std::map<std::string, ShapeRange>;

/// A tensor in host memory for each input of a model, by name.
using Sample = std::map<std::string, Tensor>;

/// Called on the thread that builds or loads. An exception from either ends the build and reaches its caller.
struct Observer {
  std::function<void(Severity, std::string_view text)> message{};
  std::function<void(std::string_view stage, int done, int total)> progress{};
};

/// An operator that isobit does not implement itself. isobit/plugin.h says how to write one.
class Plugin;
using Plugins = std::vector<std::shared_ptr<const Plugin>>;

/// The plugins of a shared library. It is a program, and stays loaded.
ISOBIT_API Plugins load_plugins(const std::filesystem::path& library);
/// A plugin of this program. Its functions and its `self` must outlive every engine that uses it.
ISOBIT_API std::shared_ptr<const Plugin> make_plugin(const isobit_plugin& definition);

struct BuildOptions {
  /// "auto", "cpu", "cuda", or an architecture such as "sm_90", which builds without a GPU. "auto" takes the CPU where
  /// there is no usable GPU. If there is an unusable one, it warns: through the observer, or else on standard error.
  std::string target = "auto";
  /// An architecture such as "sm_80" or "sm_90" gives that GPU's bits on the CPU.
  std::string emulate{};
  Precision precision = Precision::model;
  std::vector<Profile> shapes{};
  /// Inner tensors to return beside the model's outputs.
  std::vector<std::string> outputs{};
  bool all_outputs = false;
  Tune tune = Tune::fast;
  /// Picks a random legal schedule instead of a fast one. No seed changes a bit of any result.
  std::optional<std::uint64_t> schedule_seed{};
  /// The cache folder; empty for the user's own.
  std::filesystem::path cache{};
  bool use_cache = true;
  /// The most bytes that whole engines may take in the cache; 0 neither stores nor reuses any.
  /// Empty: $ISOBIT_ENGINE_CACHE_SIZE, or 5 GiB.
  std::optional<std::uint64_t> engine_cache_size{};
  /// "ieee" gives up tensor cores for 16-bit results that are the same everywhere. Empty: the target's own.
  std::string arithmetic{};
  /// Names of nodes, or operator types, that `precision` and `quantize` leave in float32.
  std::vector<std::string> keep_fp32{};
  /// Typical inputs. Tensors that come near the limit of `precision` on them stay in float32, and a note lists them.
  /// `quantize` takes its scales from them, and reports its error on them.
  std::vector<Sample> calibrate{};
  int device = 0;
  /// The most bytes that a context may use for inner tensors; 0 for no limit.
  std::size_t workspace = 0;
  /// CPU threads for building and running; 0 for all that the process may use.
  int threads = 0;
  /// Where compiled GPU kernels come from: NVRTC libraries to try before the system's.
  std::vector<std::filesystem::path> nvrtc{};
  Plugins plugins{};
  Observer observer{};
  /// An index that is out of range fails the run, instead of being clamped or dropped. The host then waits for each
  /// check.
  bool check_indices = false;
  /// Names of initializers to take as inputs. They come after the model's own inputs, and every run must give them.
  std::vector<std::string> overridable{};
  /// Quantises the matmuls and convolutions that have weights. `precision` is the type of the rest.
  Quantize quantize = Quantize::none;
  /// By input, the output that replaces it between runs. Such a pair is state, which a context keeps, and no longer
  /// among the engine's inputs and outputs.
  std::map<std::string, std::string> state{};
};

struct LoadOptions {
  std::string target = "auto";
  /// Replaces the stored arithmetic, and so the bits of 16-bit results. Empty keeps it.
  std::string arithmetic{};
  /// Refuse to compile GPU code: the file must hold code for this GPU.
  bool strict = false;
  std::filesystem::path cache{};
  bool use_cache = true;
  int device = 0;
  int threads = 0;
  std::vector<std::filesystem::path> nvrtc{};
  Plugins plugins{};
  Observer observer{};
};

/// Every other setting is that of the engine.
struct RefitOptions {
  /// Needed exactly if the engine was built with samples.
  std::vector<Sample> calibrate{};
  Observer observer{};
};

struct PluginInfo {
  std::string name, version;
};

struct TensorInfo {
  std::string name;
  DType dtype;
  /// -1 where a size varies between runs. If an output's rank depends on sizes, this is its shape at large ones.
  std::vector<std::int64_t> shape;
};

/// A CUstream or cudaStream_t. CPU engines ignore it.
using Stream = void*;

/// The memory and the bindings for running an engine. One thread uses it at a time; it keeps its engine alive.
class ISOBIT_API Context {
 public:
  struct State;
  explicit Context(std::unique_ptr<State> state);
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  /// Attaches an input or an output until it is bound again. Outputs must not overlap other bound tensors.
  /// A GPU engine takes host and device memory; a CPU engine takes host memory.
  /// A state that is bound, by its input's name, is kept in that tensor instead of in the context, and runs write it.
  void bind(std::string_view name, const Tensor& tensor);
  /// The same for an output only. A name that an input and an output share means the input to bind().
  void bind_output(std::string_view name, const Tensor& tensor);
  /// Detaches every tensor.
  void unbind();
  /// For the random operators of later runs: one seed, from which each sample gets its own, or one for each sample.
  /// At first the seed is 0. On a GPU, the first run with other seeds waits for its stream, so it cannot be captured.
  void set_seeds(std::span<const std::uint64_t> seeds);
  /// The shape that an output will have for the bound inputs; an upper bound where it depends on their values.
  [[nodiscard]] std::vector<std::int64_t> output_shape(std::string_view name);

  /// Runs the engine. If every tensor is in device memory, the work is only queued on `stream`; otherwise it is
  /// complete on return. An output that is not bound gets fresh memory of the kind `fresh`.
  /// After a few runs, binding and running allocate nothing but such outputs, also at a new shape. Only memory that
  /// could not be reserved for a profile's largest shapes still grows, and then by half at least.
  /// If `stream` is being captured, the engine must outlive the graph.
  void enqueue(Stream stream = nullptr, Memory fresh = Memory::host);
  /// Waits for the stream of the latest run.
  void synchronize() const;
  /// An output of the latest run. No later run overwrites one that was not bound.
  [[nodiscard]] Tensor output(std::string_view name) const;

  /// Returns the context's own state to zeros, as at first. An open size of it then follows the next run's inputs, or
  /// else is the least allowed.
  void reset();
  /// A copy in host memory. This and the next two wait for the latest run.
  [[nodiscard]] Tensor read_state(std::string_view name);
  /// Copies `tensor`, whose shape the state takes.
  void write_state(std::string_view name, const Tensor& tensor);
  /// Copies all the state that another context of the same engine keeps.
  void copy_state(const Context& source);

  /// Milliseconds per run on the bound inputs: `samples` means, each over `runs` runs, without host transfers.
  [[nodiscard]] std::vector<double> time(int samples, int runs);
  /// Milliseconds per kernel on the bound inputs, in the order of Engine::describe(); 0 for other profiles' kernels.
  [[nodiscard]] std::vector<double> time_kernels();

 private:
  std::unique_ptr<State> state_;
};

/// A compiled model. It never changes, so copies and threads share it freely. On a GPU it lives in the CUDA context
/// that was current when it was built or loaded, or else in the primary one. Its streams must belong to that context.
class ISOBIT_API Engine {
 public:
  struct State;
  explicit Engine(std::shared_ptr<const State> state);

  [[nodiscard]] const std::vector<TensorInfo>& inputs() const;
  [[nodiscard]] const std::vector<TensorInfo>& outputs() const;
  /// The tensors that a context keeps between runs, by the names of their inputs.
  [[nodiscard]] const std::vector<TensorInfo>& states() const;
  /// "cpu", or the GPU architecture, such as "sm_90".
  [[nodiscard]] const std::string& target() const;
  [[nodiscard]] const std::string& arithmetic() const;
  /// Engines with equal fingerprints give equal bits for the model's outputs.
  [[nodiscard]] const std::string& fingerprint() const;
  /// What `load` needs for this engine, sorted by name.
  [[nodiscard]] const std::vector<PluginInfo>& plugins() const;
  /// JSON: inputs, outputs, each profile's kernels with what they fused, and the memory plan.
  [[nodiscard]] std::string describe() const;

  [[nodiscard]] Context create_context() const;
  /// Writes the engine file atomically.
  void save(const std::filesystem::path& path) const;
  [[nodiscard]] std::string serialize() const;

  /// For isobit's own use.
  [[nodiscard]] const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// Compiles an ONNX model. A model in memory cannot have external data.
ISOBIT_API Engine build(const std::filesystem::path& model, const BuildOptions& options = {});
ISOBIT_API Engine build(std::span<const std::byte> model, const BuildOptions& options = {});

/// A new engine for a model that differs from `engine`'s in its weights. It has the bits of a fresh build, and takes
/// the kernels of `engine` instead of tuning again.
ISOBIT_API Engine refit(const Engine& engine, const std::filesystem::path& model, const RefitOptions& options = {});
ISOBIT_API Engine refit(const Engine& engine, std::span<const std::byte> model, const RefitOptions& options = {});

/// Opens a saved engine. It holds GPU code: trust it as you would a program.
ISOBIT_API Engine load(const std::filesystem::path& engine, const LoadOptions& options = {});
ISOBIT_API Engine load(std::span<const std::byte> engine, const LoadOptions& options = {});

/// The architecture of a GPU, such as "sm_90"; nothing unless it is there and isobit can use it.
ISOBIT_API std::optional<std::string> gpu_architecture(int device = 0);
ISOBIT_API std::string_view version();

}  // namespace isobit
