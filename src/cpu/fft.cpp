// Fourier transforms. Each row is one thread's.
#include "cpu/elements.hpp"
#include "math/fourier.hpp"

namespace isobit::cpu {
namespace {

class Fft : public Kernel {
 public:
  explicit Fft(const schedule::Kernel& kernel) : kernel_(kernel) {}

  void run(const Invocation& invocation) const override {
    const auto& fft = kernel_.as<schedule::Fft>();
    const std::int64_t rows = kernel_.extents[0].evaluate(invocation.symbols);
    const std::int64_t length = kernel_.extents[1].evaluate(invocation.symbols);
    if (rows == 0 || length == 0) return;
    const auto each = [](std::int64_t count, const auto& step) {
      constexpr std::int64_t kLongLoop = 1 << 16;
      if (count >= kLongLoop) poll_interrupt();
      for (std::int64_t i = 0; i < count; ++i) step(i);
    };
    const math::Fourier fourier = math::fourier_of(
        length, invocation.workers[0].operands.get<math::Complex>(math::kFourierTablesPerElement * length));
    math::fill_tables(fourier, each);
    for_each_row(invocation, rows, length, [&](std::int64_t row, Worker& worker) {
      const double* x = static_cast<const double*>(invocation.slots[0]) + row * length * (fft.is_complex ? 2 : 1);
      math::transform(fourier, x, fft.is_complex, fft.inverse, 1, worker.results.get<math::Complex>(fourier.size),
                      static_cast<double*>(invocation.slots[1]) + row * length * 2, each);
    });
  }

 private:
  const schedule::Kernel& kernel_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_fft(const schedule::Kernel& kernel) { return std::make_unique<Fft>(kernel); }

}  // namespace isobit::cpu
