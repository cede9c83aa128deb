// The way from an engine file to an engine.
#include "base/file.hpp"
#include "base/text.hpp"
#include "engine/assemble.hpp"

namespace isobit {
namespace engine {
namespace {

Engine load_from(std::string_view bytes, std::string_view name, const LoadOptions& options,
                 const CopiedBytes& copied = {}) {
  const Host host(options.threads);
  Module module = decode(bytes, name, host.pool().get(), copied);
  const Processor processor = find_processor(options.target, options.device);
  std::string& arithmetic = module.settings.arithmetic;
  if (!options.arithmetic.empty()) arithmetic = options.arithmetic;
  const bool matters = !options.arithmetic.empty() || uses_tensor_cores(module);
  if (!matters) arithmetic = processor.own_arithmetic();
  if (!processor.can_follow(arithmetic, has_float8_products(module))) {
    fail(
        R"({} is to follow the arithmetic "{}", which the target {} cannot. Pass arithmetic="{}" to accept other bits.{})",
        name, arithmetic, processor.name(), processor.own_arithmetic(), processor.obstacle_note());
  }
  const bool is_slow = !processor.target && arithmetic != kIeee && options.arithmetic.empty();
  warn_of_cpu(processor, options.observer,
              is_slow ? format(R"({} keeps its bits by emulating {} on the CPU, which is slow. arithmetic="ieee" is )"
                               "faster and gives other bits.",
                               name, arithmetic)
                      : "");
  return assemble(std::move(module), processor, host, options, Tune::fast);
}

}  // namespace
}  // namespace engine

Engine load(const std::filesystem::path& engine, const LoadOptions& options) {
  const MappedFile file(engine);
  return engine::load_from(file.bytes(), format("'{}'", engine.string()), options, file.forgetter());
}
Engine load(std::span<const std::byte> engine, const LoadOptions& options) {
  return engine::load_from({reinterpret_cast<const char*>(engine.data()), engine.size()}, "the engine", options);
}

}  // namespace isobit
