#include "cuda/selection.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <map>
#include <set>
#include <utility>

#include "base/text.hpp"
#include "cuda/launch.hpp"
#include "cuda/nvrtc.hpp"
#include "cuda/shortlist.hpp"
#include "cuda/tuner.hpp"

namespace isobit::cuda {
namespace {

/// Kernels that differ only in their buffers, like the layers of a transformer, are one problem.
struct Problem {
  int kernel;
  Hash key;
  /// Those still in the running.
  std::vector<Candidate> candidates;
  /// How many of the plan's kernels it stands for.
  int uses = 0;
  std::vector<Variant> variants{};
};

struct Cubin {
  /// In the engine file and in the cache.
  Hash key;
  std::string bytes;
};

/// The tuner's random data would make such a kernel write places twice, or leave them out.
bool needs_true_indices(const schedule::Kernel& kernel) {
  const auto is_indexed = [&](int store) { return kernel.program[store].operands.size() > 1; };
  return kernel.is<schedule::PagedAttention>() || std::ranges::any_of(schedule::stores_of(kernel), is_indexed);
}

class Selector {
 public:
  Selector(const schedule::Plan& plan, std::span<const std::int64_t> typical, const Options& options,
           bool& has_reported_loss)
      : plan_(plan),
        options_(options),
        has_reported_loss_(has_reported_loss),
        typical_(typical.begin(), typical.end()),
        can_time_(options.device && options.tune != Tune::none && typical.size() == plan.symbols.size()) {
    constexpr std::int64_t kGuess = 64;
    typical_.resize(plan.symbols.size(), kGuess);
    // Candidates depend on the size of the GPU. Planning for the one that an engine was built for finds its code again.
    const Hash key = code_key("multiprocessors", options.target);
    if (const std::optional<std::string> count = options.artifacts->kept(key)) {
      std::from_chars(count->data(), count->data() + count->size(), planned_for_.multiprocessors);
    }
    options.artifacts->keep(key, std::to_string(planned_for_.multiprocessors));
    for (const schedule::Kernel& kernel : plan.kernels) {
      for (const std::int64_t symbol : symbols_defined_by(kernel)) measured_.insert(symbol);
    }
  }

  std::vector<CompiledKernel> run() {
    std::vector<std::size_t> problem_of;
    problem_of.reserve(plan_.kernels.size());
    for (int step = 0; step < std::ssize(plan_.kernels); ++step)
      problem_of.push_back(plan_.kernels[step].is_host_step() ? 0 : find_problem(step));
    keep_shortlists();
    const bool tunes =
        std::ranges::any_of(problems_, [](const Problem& problem) { return problem.candidates.size() > 1; });
    if (tunes) require_code(Tuner::source());
    for (Problem& problem : problems_) {
      for (const Candidate& candidate : problem.candidates)
        require_code(problem.variants.emplace_back(candidate.generate()).source);
    }
    compile_missing();
    if (tunes) tune();
    if (has_lost_choices_) report_lost_choices();

    std::vector<CompiledKernel> kernels(plan_.kernels.size());
    std::map<std::pair<Hash, bool>, Owned> functions;
    for (int step = 0; step < std::ssize(kernels); ++step) {
      if (plan_.kernels[step].is_host_step()) continue;
      const Problem& problem = problems_[problem_of[step]];
      const std::string& name = problem.candidates[0].name;
      // A problem's kernels share their text, but each has its own sizes and symbols.
      Variant variant =
          problem.kernel == step ? problem.variants[0] : named(candidates_for(task(step)), name).at(0).generate();
      const Hash key = require_code(variant.source);
      compile_missing();
      options_.artifacts->keep(problem.key, name);
      const Cubin& code = code_.at(key);
      options_.artifacts->keep(code.key, code.bytes);
      if (options_.dump->is_enabled() && problem.kernel == step)
        options_.dump->write(variant.name + ".cu",
                             format("// {}\n// NVRTC: {}\n{}", name, options_text(options_.target), variant.source));
      Owned& function = functions[{key, variant.wants_cache}];
      if (options_.device && !function)
        function = options_.device->load_kernel(
            code.bytes, variant.name, most_shared_bytes(variant, options_.device->target()), variant.wants_cache);
      kernels[step] = {name, std::move(variant), function};
    }
    return kernels;
  }

 private:
  [[nodiscard]] Task task(int step) const { return {plan_, plan_.kernels[step], planned_for_, typical_}; }

  static std::vector<Candidate> named(std::vector<Candidate> candidates, const std::optional<std::string>& name) {
    std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.name != name; });
    return candidates;
  }

  [[nodiscard]] Hash tuning_key(const Hash& problem, const std::vector<Candidate>& timed) const {
    return hash_text(format("tuned {} on {} among {}", problem.hex(), options_.device->name(),
                            join(timed, ";", [](const Candidate& candidate) { return candidate.name; })));
  }

  std::size_t find_problem(int step) {
    std::vector<Candidate> candidates = candidates_for(task(step));
    const Variant plain = candidates[0].generate();
    std::string identity = code_key(plain.source, options_.target).hex() +
                           join(candidates, ";", [](const Candidate& candidate) { return candidate.name; });
    for (const int symbol : plain.symbols) identity += format(" {}", typical_[symbol]);
    const Hash key = hash_text(identity);
    const auto [position, is_new] = positions_.emplace(key, problems_.size());
    if (is_new) problems_.push_back({step, key, eligible(std::move(candidates), key, step, plain)});
    ++problems_[position->second].uses;
    return position->second;
  }

  [[nodiscard]] std::vector<Candidate> eligible(std::vector<Candidate> candidates, const Hash& key, int step,
                                                const Variant& plain) {
    if (auto stored = named(candidates, options_.artifacts->kept(key)); !stored.empty()) return stored;
    if (options_.seed) return {candidates[mix(*options_.seed, key.low) % candidates.size()]};
    std::ranges::stable_sort(candidates, {}, &Candidate::cost);
    // A file from another release has its choices under other keys, so any of them may have been this kernel's.
    const auto is_mentioned = [&](const Candidate& candidate) { return was_chosen(candidate); };
    has_lost_choices_ = has_lost_choices_ || (candidates.size() > 1 && std::ranges::any_of(candidates, is_mentioned));
    if (!can_time_ || !has_known_sizes(step, plain) || needs_true_indices(plan_.kernels[step])) return {candidates[0]};
    return candidates;
  }

  [[nodiscard]] bool was_chosen(const Candidate& candidate) const {
    return options_.artifacts->mentions(candidate.name);
  }

  void keep_shortlists() {
    double total = 0;
    for (const Problem& problem : problems_) total += problem.uses * problem.candidates[0].cost;
    for (Problem& problem : problems_) {
      std::vector<Candidate>& candidates = problem.candidates;
      const double share = problem.uses * candidates[0].cost / total;
      candidates = shortlist(task(problem.kernel), std::move(candidates), options_.tune, share,
                             [&](const Candidate& candidate) { return was_chosen(candidate); });
      if (candidates.size() == 1) continue;
      if (auto tuned = named(candidates, options_.artifacts->cached(tuning_key(problem.key, candidates)));
          !tuned.empty())
        candidates = std::move(tuned);
    }
  }

  /// A size that is found while running has no typical value for which a kernel surely stays inside its buffers.
  [[nodiscard]] bool has_known_sizes(int step, const Variant& plain) const {
    bool known = std::ranges::none_of(plain.symbols, [&](int symbol) { return measured_.contains(symbol); });
    for (const int buffer : plan_.kernels[step].buffers) {
      plan_.buffers[buffer].elements.for_each_variable(
          [&](const Atom& symbol) { known = known && !measured_.contains(symbol.id); });
    }
    return known;
  }

  Hash require_code(const std::string& source) {
    const Hash key = code_key(source, options_.target);
    if (code_.contains(key)) return key;
    if (std::optional<Cubin> kept = kept_code(key, newest_cuda_)) {
      code_[key] = std::move(*kept);
      return key;
    }
    if (!options_.may_compile) refuse_to_compile(key);
    // The cache gives only what this NVRTC would, so that the choice of NVRTC decides which drivers run a saved engine.
    const Hash stored = cubin_key(key, cuda_of(nvrtc()));
    const std::optional<std::string> cached = options_.artifacts->cached(stored);
    if (!cached) missing_.emplace_back(key, source);
    code_[key] = {stored, cached.value_or("")};
    return key;
  }

  [[nodiscard]] const Nvrtc& nvrtc() const {
    try {
      return find_nvrtc(options_.nvrtc, newest_cuda_);
    } catch (const Error& error) {
      if (!has_lost_choices_ || options_.tune == Tune::none) throw;
      fail(
          "the engine file's code is for another release of isobit or another GPU, and must be compiled again. {} Or "
          "load "
          "and save the file on a machine that has NVRTC and this kind of GPU.",
          error.what());
    }
  }

  [[nodiscard]] std::optional<Cubin> kept_code(const Hash& code, int newest_cuda) const {
    for (int cuda = newest_cuda; cuda >= kOldestCuda; --cuda) {
      const Hash key = cubin_key(code, cuda);
      if (std::optional<std::string> bytes = options_.artifacts->kept(key)) return Cubin{key, std::move(*bytes)};
    }
    return std::nullopt;
  }

  [[noreturn]] void refuse_to_compile(const Hash& code) const {
    if (kept_code(code, kNewestCuda)) {
      fail(
          "the engine file's code needs a newer driver than this one, which supports CUDA {0}, and strict=True "
          "forbids compiling. Update the driver, or install 'isobit[cu{0}]', load the file here without strict, and "
          "save it again.",
          newest_cuda_);
    }
    fail(
        "the engine file holds no code for this GPU ({}) and this release of isobit, and strict=True forbids "
        "compiling. Load it on such a GPU without strict, and save it again.",
        options_.target.name());
  }

  void report(std::string_view stage, std::size_t done, std::size_t total) const {
    if (options_.observer->progress)
      options_.observer->progress(stage, static_cast<int>(done), static_cast<int>(total));
  }

  void compile_missing() {
    if (missing_.empty()) return;
    std::atomic<std::size_t> next = 0;
    std::atomic<std::size_t> done = 0;
    report("compiling kernels", 0, missing_.size());
    options_.pool->run(std::ssize(missing_), [&](std::int64_t, int worker) {
      const auto& [key, source] = missing_[next++];
      Cubin& code = code_.at(key);
      code.bytes = compile(nvrtc(), source, options_.target);
      options_.artifacts->cache(code.key, code.bytes);
      ++done;
      if (worker == 0) report("compiling kernels", done, missing_.size());
    });
    report("compiling kernels", missing_.size(), missing_.size());
    missing_.clear();
  }

  void tell(Severity severity, const std::string& text) const {
    if (options_.observer->message) options_.observer->message(severity, text);
  }

  void report_lost_choices() {
    if (options_.tune == Tune::none || std::exchange(has_reported_loss_, true)) return;
    if (options_.device) {
      tell(Severity::note,
           "The engine file's kernels are for another release of isobit or another GPU, so they were "
           "compiled and tuned again. Save the engine to load it faster.");
    } else {
      tell(Severity::warning,
           format("The engine file's tuning is for another release of isobit or another GPU, and there "
                  "is no {} here to tune on. Load and save the original file on one: what is saved from "
                  "here is untuned, and may be slower.",
                  options_.target.name()));
    }
  }

  std::vector<Tuner::Result> measure(Tuner& tuner, const Problem& problem) {
    std::vector<const std::string*> code;
    code.reserve(problem.variants.size());
    for (const Variant& variant : problem.variants) code.push_back(&code_.at(require_code(variant.source)).bytes);
    compile_missing();
    return tuner.measure(task(problem.kernel), problem.variants, code);
  }

  void tune() {
    report("tuning", 0, problems_.size());
    Tuner tuner(*options_.device, code_.at(require_code(Tuner::source())).bytes);
    for (std::size_t done = 0; done < problems_.size(); report("tuning", ++done, problems_.size())) {
      Problem& problem = problems_[done];
      if (problem.candidates.size() == 1) continue;
      const Hash key = tuning_key(problem.key, problem.candidates);
      std::vector<Tuner::Result> results = measure(tuner, problem);
      // The candidates check each other, and the plain one is compiled only to settle a dispute.
      if (std::ranges::any_of(results, [&](const auto& result) { return result.checksum != results[0].checksum; })) {
        problem.candidates.insert(problem.candidates.begin(), candidates_for(task(problem.kernel))[0]);
        problem.variants.insert(problem.variants.begin(), problem.candidates[0].generate());
        results = measure(tuner, problem);
      }
      const schedule::Kernel& kernel = plan_.kernels[problem.kernel];
      std::size_t best = 0;
      for (std::size_t i = 0; i < results.size(); ++i) {
        const Candidate& candidate = problem.candidates[i];
        const std::string subject =
            format("{} {} as '{}'", name_of(kernel.kind()), schedule::shape_text(kernel, typical_), candidate.name);
        tell(Severity::detail, format("{}: {:.2f} us, estimated {:.0f}, {} uses", subject, results[i].microseconds,
                                      candidate.cost, problem.uses));
        if (results[i].checksum != results[0].checksum) {
          tell(Severity::warning, format("{} gives other bits than the plain kernel, and is not used. This is a bug in "
                                         "isobit: please report it.",
                                         subject));
        } else if (results[i].microseconds < results[best].microseconds) {
          best = i;
        }
      }
      options_.artifacts->cache(key, problem.candidates[best].name);
      problem.candidates = {problem.candidates[best]};
      problem.variants = {problem.variants[best]};
    }
  }

  const schedule::Plan& plan_;
  const Options& options_;
  bool& has_reported_loss_;
  Ints typical_;
  bool can_time_;
  bool has_lost_choices_ = false;
  Target planned_for_ = options_.target;
  int newest_cuda_ = options_.device ? std::min(driver().version / 1000, kNewestCuda) : kNewestCuda;
  std::set<std::int64_t> measured_;
  std::vector<Problem> problems_;
  std::map<Hash, std::size_t> positions_;
  std::map<Hash, Cubin> code_;
  std::vector<std::pair<Hash, std::string>> missing_;
};

}  // namespace

std::vector<CompiledKernel> select_kernels(const schedule::Plan& plan, std::span<const std::int64_t> typical,
                                           const Options& options, bool& has_reported_loss) {
  return Selector(plan, typical, options, has_reported_loss).run();
}

}  // namespace isobit::cuda
