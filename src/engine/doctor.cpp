#include "engine/doctor.hpp"

#include <cstring>

#include "base/text.hpp"
#include "cpu/isa.hpp"
#include "cuda/nvrtc.hpp"
#include "engine/build.hpp"
#include "engine/processor.hpp"
#include "engine/tensor_core_probe.hpp"
#include "ops/convolution.hpp"
#include "ops/elementwise.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/reduction.hpp"

namespace isobit::engine {
namespace {

Tensor noise(const Ints& shape, double scale) {
  Tensor tensor = Tensor::allocate(DType::f32, shape);
  for (std::int64_t i = 0; i < tensor.elements(); ++i)
    set_real(tensor, i, scale * (static_cast<double>(mix(shape[0], i) >> 40U) * 0x1p-23 - 1));
  return tensor;
}

/// A convolution, an attention and a matmul.
ir::Model small_model(const Tensor& image) {
  ir::Builder b;
  const auto weights = [&](const Ints& shape) { return ops::Value(b, b.constant(noise(shape, 0.1))); };
  const ops::Value x(b, b.input("x", DType::f32, to_shape(image.shape)));
  const ops::Value features = relu(conv(x, weights({64, image.shape[1], 3, 3}), {}, {}, 1));
  const ops::Value tokens = transpose(reshape(features, {x.size(0), 64, -1}));
  const ops::Value mixed = matmul(softmax(matmul(tokens, transpose(tokens)) * 0.125, -1), tokens);
  b.output("y", matmul(mixed, weights({64, 48})).id());
  return {.graph = std::move(b).finish(), .own_outputs = 1};
}

Tensor run(const Tensor& image, const BuildOptions& options) {
  const Engine engine = build([&](const ir::ReadOptions&) { return small_model(image); }, options);
  Context context = engine.create_context();
  context.bind("x", image);
  context.enqueue();
  return context.output("y");
}

void compare_with_cpu(const Processor& processor, BuildOptions options, Diagnosis& diagnosis) {
  const Tensor image = noise({2, 32, 10, 10}, 1);
  options.tune = Tune::none;
  options.engine_cache_size = 0;
  const std::string arithmetic = processor.own_arithmetic();
  const auto compare = [&](std::string_view name, Precision precision, Quantize quantize) {
    options.precision = precision;
    options.quantize = quantize;
    options.calibrate.assign(quantize == Quantize::int8 ? 1 : 0, {{"x", image}});
    options.arithmetic = is_modelled(arithmetic) ? arithmetic : kIeee;
    options.target = "cuda";
    const Tensor found = run(image, options);
    options.target = "cpu";
    const bool matches = std::memcmp(found.data, run(image, options).data, found.bytes()) == 0;
    diagnosis.findings.emplace_back(format("a model in {}", name),
                                    matches ? "has the CPU's bits" : "DIFFERS from the CPU");
    diagnosis.is_healthy = diagnosis.is_healthy && matches;
  };
  compare("float32", Precision::model, Quantize::none);
  compare("int8", Precision::model, Quantize::int8);
  if (!is_modelled(arithmetic)) return;
  compare("float16", Precision::fp16, Quantize::none);
  compare("tf32", Precision::tf32, Quantize::none);
}

void examine(Processor processor, const BuildOptions& options, Diagnosis& diagnosis) {
  auto& findings = diagnosis.findings;
  const int version = cuda::driver().version;
  findings.emplace_back("GPU", format("{} ({})", processor.device->name(), processor.name()));
  findings.emplace_back("driver", format("CUDA {}.{}", version / 1000, version % 1000 / 10));
  if (processor.target->has_tensor_cores() && is_modelled(processor.name())) {
    const ProbeResult probe = probe_tensor_cores(*processor.device);
    if (probe.differing != 0) processor.deviation = probe.digest;
    diagnosis.is_healthy = probe.differing == 0;
    findings.emplace_back("tensor cores", format("{} of {} results follow the rule of {}",
                                                 probe.results - probe.differing, probe.results, processor.name()));
  }
  const std::string arithmetic = processor.own_arithmetic();
  findings.emplace_back("arithmetic",
                        arithmetic + (arithmetic == kIeee || is_modelled(arithmetic) ? "" : ", which no CPU replays"));
  findings.emplace_back("NVRTC", format("CUDA {}", cuda_of(cuda::find_nvrtc(options.nvrtc, version / 1000))));
  compare_with_cpu(processor, options, diagnosis);
}

}  // namespace

Diagnosis diagnose(const BuildOptions& options) {
  Diagnosis diagnosis{{{"isobit", std::string(version())}, {"CPU", cpu::select_isa().name}}};
  try {
    const Processor processor = find_processor("auto", options.device);
    if (processor.device) {
      examine(processor, options, diagnosis);
    } else {
      diagnosis.is_healthy = processor.obstacle.empty();
      diagnosis.findings.emplace_back("GPU",
                                      diagnosis.is_healthy ? "none" : "not usable, because " + processor.obstacle);
      diagnosis.findings.emplace_back("arithmetic", kIeee);
    }
  } catch (const Error& error) {
    diagnosis.is_healthy = false;
    diagnosis.findings.emplace_back("error", error.what());
  }
  return diagnosis;
}

}  // namespace isobit::engine
