// Options by name. Unlike a struct, they can grow without breaking a compiled program.
#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <limits>

#include "c_api/boundary.hpp"

namespace isobit::c_api {
namespace {

/// An option's value as text.
struct Value {
  std::string_view name, text;

  template <class Number>
  [[nodiscard]] Number number() const {
    Number result = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), result);
    if (error != std::errc() || end != text.end() || text.starts_with('-'))
      fail("{} is '{}'. Pass an integer from 0 to {}.", name, text, std::numeric_limits<Number>::max());
    return result;
  }

  /// The words are in the order of their numbers.
  template <class Choice>
  [[nodiscard]] Choice choice(std::initializer_list<std::string_view> words) const {
    const auto* found = std::ranges::find(words, text);
    if (found == words.end()) fail("{} is '{}'. Pass one of: {}.", name, text, join(words));
    return static_cast<Choice>(found - words.begin());
  }

  [[nodiscard]] bool flag() const { return choice<bool>({"false", "true"}); }
};

struct Option {
  std::string_view name;
  bool is_for_loading;
  void (*set)(isobit_options&, Value);
};

// clang-format off
constexpr auto kOptions = std::to_array<Option>({
    {"target", true, [](isobit_options& o, Value v) { o.build.target = v.text; }},
    {"arithmetic", true, [](isobit_options& o, Value v) { o.build.arithmetic = v.text; }},
    {"cache", true, [](isobit_options& o, Value v) { o.build.cache = v.text; }},
    {"use_cache", true, [](isobit_options& o, Value v) { o.build.use_cache = v.flag(); }},
    {"device", true, [](isobit_options& o, Value v) { o.build.device = v.number<int>(); }},
    {"threads", true, [](isobit_options& o, Value v) { o.build.threads = v.number<int>(); }},
    {"nvrtc", true, [](isobit_options& o, Value v) { o.build.nvrtc.emplace_back(v.text); }},
    {"plugins", true, [](isobit_options& o, Value v) {
       std::ranges::move(load_plugins(v.text), std::back_inserter(o.build.plugins)); }},
    {"strict", true, [](isobit_options& o, Value v) { o.strict = v.flag(); }},
    {"precision", false, [](isobit_options& o, Value v) {
       o.build.precision = v.choice<Precision>({"model", "fp16", "bf16", "tf32"}); }},
    {"quantize", false, [](isobit_options& o, Value v) {
       o.build.quantize = v.choice<Quantize>({"none", "int8", "fp8", "int4"}); }},
    {"emulate", false, [](isobit_options& o, Value v) { o.build.emulate = v.text; }},
    {"tune", false, [](isobit_options& o, Value v) { o.build.tune = v.choice<Tune>({"none", "fast", "full"}); }},
    {"schedule_seed", false, [](isobit_options& o, Value v) { o.build.schedule_seed = v.number<std::uint64_t>(); }},
    {"workspace", false, [](isobit_options& o, Value v) { o.build.workspace = v.number<std::size_t>(); }},
    {"engine_cache_size", false, [](isobit_options& o, Value v) {
       o.build.engine_cache_size = v.number<std::uint64_t>(); }},
    {"all_outputs", false, [](isobit_options& o, Value v) { o.build.all_outputs = v.flag(); }},
    {"check_indices", false, [](isobit_options& o, Value v) { o.build.check_indices = v.flag(); }},
    {"outputs", false, [](isobit_options& o, Value v) { o.build.outputs.emplace_back(v.text); }},
    {"overridable", false, [](isobit_options& o, Value v) { o.build.overridable.emplace_back(v.text); }},
    {"state", false, [](isobit_options& o, Value v) {
       const std::size_t sign = v.text.find('=');
       if (sign == std::string_view::npos) fail("state is '{}'. Pass input=output.", v.text);
       o.build.state[std::string(v.text.substr(0, sign))] = v.text.substr(sign + 1); }},
    {"keep_fp32", false, [](isobit_options& o, Value v) { o.build.keep_fp32.emplace_back(v.text); }},
});
// clang-format on

/// An entry of a list that is filled in order.
template <class Entry>
Entry& entry_of(std::vector<Entry>& list, std::size_t position, std::string_view what) {
  if (position > list.size())
    fail("there is no {} {}. Number them from 0: the next is {}.", what, position, list.size());
  return position == list.size() ? list.emplace_back() : list[position];
}

}  // namespace

BuildOptions for_building(const isobit_options* options) {
  if (options == nullptr) return {};
  if (options->strict) fail("the option 'strict' is for loading an engine. Leave it out when building one.");
  return options->build;
}

LoadOptions for_loading(const isobit_options* options) {
  if (options == nullptr) return {};
  if (!options->for_building.empty())
    fail("the option '{}' is fixed in a saved engine. Leave it out, or build from the model.", options->for_building);
  const BuildOptions& all = options->build;
  return {.target = all.target,
          .arithmetic = all.arithmetic,
          .strict = options->strict,
          .cache = all.cache,
          .use_cache = all.use_cache,
          .device = all.device,
          .threads = all.threads,
          .nvrtc = all.nvrtc,
          .plugins = all.plugins,
          .observer = all.observer};
}

}  // namespace isobit::c_api

using namespace isobit;
using namespace isobit::c_api;

isobit_error* isobit_options_create(isobit_options** options) {
  return guarded([&] {
    required(options, "options");
    *options = new isobit_options;
  });
}

void isobit_options_destroy(isobit_options* options) { delete options; }

isobit_error* isobit_options_set(isobit_options* options, const char* name, const char* value) {
  return guarded([&] {
    const Value given{required(name, "name"), required(value, "value")};
    const auto* option = std::ranges::find(kOptions, given.name, &Option::name);
    if (option == kOptions.end()) {
      fail("there is no option '{}'. Pass one of: {}.", given.name,
           join(kOptions, ", ", [](const Option& known) { return known.name; }));
    }
    option->set(*required(options, "options"), given);
    if (!option->is_for_loading) options->for_building = option->name;
  });
}

isobit_error* isobit_options_set_shapes(isobit_options* options, size_t profile, const char* input, size_t rank,
                                        const int64_t* min, const int64_t* opt, const int64_t* max) {
  return guarded([&] {
    const auto sizes = [&](const int64_t* given, std::string_view argument) {
      return std::vector(rank == 0 ? given : required(given, argument), rank == 0 ? given : given + rank);
    };
    const std::string name = required(input, "input");
    ShapeRange range{sizes(min, "min"), sizes(opt, "opt"), sizes(max, "max")};
    entry_of(required(options, "options")->build.shapes, profile, "profile")[name] = std::move(range);
    options->for_building = "shapes";
  });
}

isobit_error* isobit_options_set_sample(isobit_options* options, size_t sample, const char* input,
                                        const isobit_tensor* tensor) {
  return guarded([&] {
    const std::string name = required(input, "input");
    Tensor view;
    assign(view, tensor);
    if (view.memory != Memory::host) fail("input '{}' of sample {} is on a GPU. Move it to the host.", name, sample);
    Tensor copy = Tensor::allocate(view.dtype, view.shape);
    if (copy.bytes() != 0) std::memcpy(copy.data, required(view.data, "tensor->data"), copy.bytes());
    entry_of(required(options, "options")->build.calibrate, sample, "sample")[name] = std::move(copy);
    options->for_building = "calibrate";
  });
}

isobit_error* isobit_options_add_plugin(isobit_options* options, const isobit_plugin* plugin) {
  return guarded(
      [&] { required(options, "options")->build.plugins.push_back(make_plugin(*required(plugin, "plugin"))); });
}

isobit_error* isobit_options_set_callbacks(isobit_options* options, isobit_message_callback message,
                                           isobit_progress_callback progress, void* user) {
  return guarded([&] {
    Observer& observer = required(options, "options")->build.observer;
    observer.message = [=](Severity severity, std::string_view text) {
      if (message != nullptr) message(user, static_cast<isobit_severity>(severity), valid_utf8(text).c_str());
    };
    observer.progress = [=](std::string_view stage, int done, int total) {
      if (progress != nullptr && progress(user, std::string(stage).c_str(), done, total) != 0)
        fail("the progress callback ended the build while {}.", stage);
    };
  });
}
