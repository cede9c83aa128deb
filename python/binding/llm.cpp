#include "llm.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "engine/graph_cache.hpp"
#include "gil.hpp"
#include "llm/build.hpp"
#include "llm/generator.hpp"
#include "observer.hpp"

namespace isobit::python {
namespace {

namespace nb = nanobind;
using llm::Generator;

/// A request that is cancelled when nobody can read it any more.
class Ticket {
 public:
  Ticket(std::shared_ptr<Generator> generator, llm::Request request)
      : generator_(std::move(generator)), sequence_(generator_->submit(std::move(request))) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() { cancel(); }

  void cancel() { generator_->cancel(*sequence_); }

  /// The tokens, their log-probabilities, and the reason for the end or else "".
  nb::tuple read(std::int64_t known, std::int64_t wanted) {
    static constexpr std::array kReasons{"", "stop", "length", "cancelled"};
    const llm::News news = [&] {
      const ReleasedGil released;
      return generator_->read(*sequence_, known, wanted);
    }();
    return nb::make_tuple(news.tokens, news.logprobs, kReasons.at(static_cast<std::size_t>(news.finish)));
  }

 private:
  std::shared_ptr<Generator> generator_;
  std::shared_ptr<llm::Sequence> sequence_;
};

struct GeneratorHandle {
  std::shared_ptr<Generator> generator;
};

void create_generator(GeneratorHandle* self, const Engine& engine, std::int64_t vocabulary, std::int64_t length,
                      std::optional<std::int64_t> cache_tokens, std::int64_t chunk, std::int64_t sequences,
                      bool reuses) {
  const ReleasedGil released;
  new (self) GeneratorHandle{std::make_shared<Generator>(
      engine, llm::GeneratorOptions{vocabulary, length, cache_tokens, chunk, sequences, reuses})};
}

struct SpellingsHandle {
  std::shared_ptr<const llm::Spellings> spellings;
};

std::vector<std::string> strings_of(const std::vector<nb::bytes>& given) {
  std::vector<std::string> strings;
  strings.reserve(given.size());
  for (const nb::bytes& bytes : given) strings.emplace_back(bytes.c_str(), bytes.size());
  return strings;
}

void create_spellings(SpellingsHandle* self, const std::vector<nb::bytes>& spellings) {
  new (self) SpellingsHandle{std::make_shared<const llm::Spellings>(strings_of(spellings))};
}

Ticket* submit(const GeneratorHandle& self, std::vector<llm::Token> prompt, std::int64_t max_tokens, float temperature,
               float top_p, std::int64_t top_k, std::uint64_t seed, std::vector<llm::Token> stop,
               const std::vector<nb::bytes>& stop_strings, const std::optional<SpellingsHandle>& spellings) {
  return new Ticket(self.generator,
                    {std::move(prompt), false, max_tokens, temperature, top_p, top_k, seed, std::move(stop),
                     strings_of(stop_strings), spellings ? spellings->spellings : nullptr});
}

Ticket* score(const GeneratorHandle& self, std::vector<llm::Token> tokens) {
  return new Ticket(self.generator, {.prompt = std::move(tokens), .scores = true});
}

nb::dict statistics_of(const GeneratorHandle& self) {
  const llm::Statistics now = self.generator->statistics();
  nb::dict counts;
  counts["steps"] = now.steps;
  counts["computed_tokens"] = now.computed_tokens;
  counts["reused_tokens"] = now.reused_tokens;
  counts["evictions"] = now.evictions;
  counts["held_tokens"] = now.held_pages * llm::kPageSize;
  return counts;
}

Engine build_llm(const aten::Program& model, std::int64_t longest, const BuildOptions& options, nb::handle message,
                 nb::handle progress) {
  const BuildOptions watched = observed(options, message, progress);
  const ReleasedGil released;
  return llm::build(model, longest, watched);
}

Engine refit_llm(const Engine& engine, const aten::Program& model, nb::handle message) {
  const RefitOptions watched = observed(RefitOptions{}, message, nb::none());
  const ReleasedGil released;
  return llm::refit(engine, model, watched);
}

}  // namespace

void bind_llm(nb::module_& module) {
  using nb::arg;
  module.attr("LLM_MOST_TOKENS") = llm::kMostTokens;
  module.attr("LLM_MOST_ROWS") = llm::kMostRows;
  module.def("build_llm", &build_llm, arg(), arg(), arg(), arg(), arg().none());
  module.def("refit_llm", &refit_llm);
  module.def("cache_entry", &engine::cache_entry, WithoutGil());
  nb::class_<Ticket>(module, "Ticket").def("read", &Ticket::read).def("cancel", &Ticket::cancel);
  nb::class_<SpellingsHandle>(module, "Spellings").def("__init__", &create_spellings);
  nb::class_<GeneratorHandle>(module, "Generator")
      .def("__init__", &create_generator, arg(), arg(), arg(), arg().none(), arg(), arg(), arg())
      .def_prop_ro("length", [](const GeneratorHandle& self) { return self.generator->length(); })
      .def("submit", &submit, arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg(), arg().none())
      .def("score", &score)
      .def("statistics", &statistics_of);
}

}  // namespace isobit::python
