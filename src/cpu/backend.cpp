#include "cpu/backend.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "base/text.hpp"
#include "cpu/kernel.hpp"
#include "cpu/spare_tensors.hpp"
#include "cpu/sparse_product.hpp"

namespace isobit::cpu {
namespace {

using Kind = schedule::Kernel::Kind;

double milliseconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

/// A program with one map at most keeps little in the cache between its steps, so it can take larger tiles.
std::int64_t tile_size_for(const schedule::Kernel& kernel) {
  const bool is_short =
      std::ranges::count(kernel.program, schedule::Instruction::Kind::map, &schedule::Instruction::kind) <= 1;
  const bool is_float32 =
      std::ranges::count(kernel.program, DType::f32, &schedule::Instruction::dtype) == std::ssize(kernel.program);
  // A reduction runs several programs on each tile, and each run has a fixed cost.
  return (is_short && is_float32) || kernel.is<schedule::Reduction>() ? 8192 : 2048;
}

std::unique_ptr<Kernel> prepare(const schedule::Plan& plan, const schedule::Kernel& kernel,
                                const KernelOptions& options) {
  switch (kernel.kind()) {
    case Kind::pointwise: return prepare_pointwise(kernel, options);
    case Kind::reduction: return prepare_reduction(kernel, options);
    case Kind::contraction:
      if (kernel.as<schedule::Contraction>().order.summation == ir::Summation::exact)
        return prepare_integer_product(kernel, options);
      return prepare_contraction(kernel, options, plan.buffers[kernel.buffers[kernel.as<schedule::Contraction>().b]]);
    case Kind::attention:
      return kernel.as<schedule::Attention>().order.summation == ir::Summation::fma
                 ? prepare_float32_attention(kernel, options)
                 : prepare_hopper_attention(kernel, options);
    case Kind::paged_attention: return prepare_paged_attention(kernel, options);
    case Kind::scan: return prepare_scan(kernel, options);
    case Kind::sort: return prepare_sort(kernel);
    case Kind::suppress: return prepare_suppress(kernel);
    case Kind::pool_bins: return prepare_pool_bins(kernel);
    case Kind::fft: return prepare_fft(kernel);
    case Kind::scatter: return prepare_scatter(kernel);
    default: return nullptr;  // a host step
  }
}

class Executable : public schedule::Executable {
 public:
  Executable(const schedule::Plan& plan, const Isa& isa, ThreadPool& pool, std::optional<std::uint64_t> seed)
      : plan_(plan), pool_(pool) {
    for (const schedule::Kernel& kernel : plan.kernels) {
      KernelOptions options{.isa = isa, .tile_size = tile_size_for(kernel), .block_rows = 216};
      if (seed) {
        const std::uint64_t random = mix(*seed, kernels_.size());
        options.tile_size = std::int64_t{64} << (random % 6);
        options.block_rows = 7 + static_cast<std::int64_t>((random >> 8U) % 200);
        options.epilogues_in_registers = (random >> 32U) % 4 != 0;
      }
      kernels_.push_back(prepare(plan, kernel, options));
      configurations_.push_back(format("{}, tiles of {}", isa.name, options.tile_size));
      if (kernel.is<schedule::Contraction>())
        configurations_.back() += format(", blocks of {}x{}", options.block_rows,
                                         traits_of(isa).panel_width_for(kernel.extents[schedule::kColumnIndex]));
    }
  }

  [[nodiscard]] std::unique_ptr<schedule::Launcher> create_launcher() const override {
    return std::make_unique<Launcher>(*this);
  }
  [[nodiscard]] std::string configuration(int kernel) const override { return configurations_[kernel]; }

 private:
  class Launcher : public schedule::Launcher {
   public:
    explicit Launcher(const Executable& executable) : executable_(executable), workers_(executable.pool_.size()) {}

    void launch(const schedule::Stretch& stretch) override {
      const IeeeMode mode;
      schedule::Stretch turn = stretch.turn(0);
      for (std::int64_t number = 0; number < stretch.turns; ++number) {
        const auto advance = [number](auto all, auto one) { return all.subspan(number * one.size(), one.size()); };
        turn.buffers = advance(stretch.buffers, turn.buffers);
        turn.symbols = advance(stretch.symbols, turn.symbols);
        for (int step = turn.first; step < turn.end; ++step) {
          slots_.clear();
          for (const int buffer : executable_.plan_.kernels[step].buffers) slots_.push_back(turn.buffers[buffer]);
          executable_.kernels_[step]->run({slots_, turn.symbols, executable_.pool_, workers_});
        }
      }
    }

    std::vector<double> profile(const schedule::Stretch& stretch) override {
      constexpr int kRounds = 5;
      std::vector<double> times(stretch.end - stretch.first, std::numeric_limits<double>::infinity());
      for (int round = 0; round < kRounds; ++round) {
        for (int step = stretch.first; step < stretch.end; ++step) {
          double& least = times[step - stretch.first];
          least = std::min(least,
                           milliseconds([&] { launch({step, step + 1, stretch.buffers, stretch.symbols, nullptr}); }));
        }
      }
      return times;
    }

   private:
    const Executable& executable_;
    std::vector<Worker> workers_;
    std::vector<void*> slots_;
  };

  const schedule::Plan& plan_;
  ThreadPool& pool_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::vector<std::string> configurations_;
};

class Backend : public schedule::Backend {
 public:
  Backend(const Isa& isa, std::shared_ptr<ThreadPool> pool, std::optional<std::uint64_t> seed)
      : isa_(isa), pool_(std::move(pool)), seed_(seed) {}

  std::unique_ptr<schedule::Executable> compile(const schedule::Plan& plan,
                                                std::span<const std::int64_t> /*typical*/) override {
    return std::make_unique<Executable>(plan, isa_, *pool_, seed_);
  }

  [[nodiscard]] bool can_run() const override { return true; }
  [[nodiscard]] Memory memory() const override { return Memory::host; }

  [[nodiscard]] bool can_address(const Tensor& tensor) const override {
    if (tensor.memory != Memory::host)
      fail("it is in GPU memory, and the engine runs on the CPU. Move it to the host, or build with target=\"cuda\"");
    return reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
  }

  [[nodiscard]] Tensor allocate(DType dtype, Ints shape, Stream /*stream*/) const override {
    return spares_.allocate(dtype, std::move(shape));
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) const override {
    if (bytes != 0) std::memcpy(to, from, bytes);
  }

  [[nodiscard]] Tensor allocate_workspace(std::int64_t bytes, Stream /*stream*/, bool /*is_limited*/) const override {
    return allocate_lasting(bytes);
  }
  [[nodiscard]] Tensor allocate_lasting(std::int64_t bytes) const override {
    return Tensor::allocate(DType::u8, {bytes});
  }
  void synchronize(Stream /*stream*/) const override {}
  [[nodiscard]] bool drain(Stream /*next*/) const override { return false; }

  [[nodiscard]] double time(Stream /*stream*/, const std::function<void()>& work) const override {
    return milliseconds(work);
  }

 private:
  const Isa& isa_;
  std::shared_ptr<ThreadPool> pool_;
  std::optional<std::uint64_t> seed_;
  SpareTensors spares_;
};

}  // namespace

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> isas{&kPortable};
#ifdef __x86_64__
  // Every processor with both also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  static const Isa kWithSparseProducts = [] {
    Isa isa = kAvx2;
    isa.multiply_sparse = multiply_sparse_avx2;
    return isa;
  }();
  isas.push_back(&kWithSparseProducts);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    isas.push_back(&kAvx512);
  static const Isa kWithVnni = [] {
    Isa isa = kAvx512;
    isa.name = "avx512vnni";
    isa.narrow = &kAvx512VnniProducts;
    // Zen 4 takes a vector of 512 bits in two halves.
    if (__builtin_cpu_is("amdfam19h")) isa.multiply_sparse = multiply_sparse_avx2;
    return isa;
  }();
  if (isas.back() == &kAvx512 && __builtin_cpu_supports("avx512vnni")) isas.push_back(&kWithVnni);
#endif
  return isas;
}

const Isa& select_isa() {
  const std::vector<const Isa*> isas = supported_isas();
  const char* wanted = std::getenv("ISOBIT_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): nothing here sets variables
  if (wanted == nullptr || *wanted == '\0') return *isas.back();
  for (const Isa* isa : isas) {
    if (std::string_view(wanted) == isa->name) return *isa;
  }
  fail("ISOBIT_CPU_ISA is '{}', which this CPU does not have. Unset it, or set it to one of: {}.", wanted,
       join(isas, ", ", [](const Isa* isa) { return isa->name; }));
}

schedule::Traits traits_of(const Isa& isa) {
  return {.tensor_cores = false,
          .panel_width = isa.panel_width,
          .panel_lanes = isa.lanes,
          .depthwise_products = true,
          .pads_reductions = false,
          .float32_attention = true,
          .half_weights = true,
          .interleaved_scans = true};
}

std::unique_ptr<schedule::Backend> create_backend(const Isa& isa, std::shared_ptr<ThreadPool> pool,
                                                  std::optional<std::uint64_t> seed) {
  return std::make_unique<Backend>(isa, std::move(pool), seed);
}

}  // namespace isobit::cpu
