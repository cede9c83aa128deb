#include "mxnet/attributes.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "ir/graph.hpp"

namespace isobit::mxnet {
namespace {

std::string_view trimmed(std::string_view text, std::string_view around) {
  text.remove_prefix(std::min(text.find_first_not_of(around), text.size()));
  return text.substr(0, text.find_last_not_of(around) + 1);
}

/// Hints for training and for MXNet's own scheduling, which any node may have.
bool is_hint(std::string_view name) {
  constexpr std::array<std::string_view, 8> kEndings{"lr_mult",         "wd_mult",   "ctx_group", "mirror_stage",
                                                     "force_mirroring", "workspace", "cudnn_off", "cudnn_tune"};
  return name.starts_with("__") ||
         std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace

std::optional<std::string_view> Attributes::find(std::string_view name) const {
  const auto found = node_.attributes.find(name);
  if (found == node_.attributes.end()) return std::nullopt;
  read_.insert(found->first);
  if (found->second == "None") return std::nullopt;
  return found->second;
}

template <class Number>
Number Attributes::parse(std::string_view name, std::string_view text) const {
  text = trimmed(text, " L");  // Python 2 marks long integers
  Number value{};
  const char* end = std::to_address(text.end());
  const std::from_chars_result parsed = std::from_chars(std::to_address(text.begin()), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end) refuse(name);
  return value;
}

template <class Number>
Number Attributes::number(std::string_view name, std::optional<Number> otherwise) const {
  if (const std::optional<std::string_view> text = find(name)) return parse<Number>(name, *text);
  if (!otherwise) reject("the attribute '{}' is missing", name);
  return *otherwise;
}

std::int64_t Attributes::integer(std::string_view name, std::optional<std::int64_t> otherwise) const {
  return number(name, otherwise);
}

double Attributes::real(std::string_view name, std::optional<double> otherwise) const {
  return number(name, otherwise);
}

bool Attributes::flag(std::string_view name, bool otherwise) const {
  if (!has(name)) return otherwise;
  return choice<bool>(name,
                      {{"True", true}, {"true", true}, {"1", true}, {"False", false}, {"false", false}, {"0", false}});
}

std::vector<std::optional<std::int64_t>> Attributes::optional_integers(std::string_view name) const {
  // A reshape can spend three numbers on an axis.
  constexpr std::size_t kLongest = 3 * ir::kHighestRank;
  std::vector<std::optional<std::int64_t>> values;
  for (std::string_view rest = trimmed(find(name).value_or(""), " ()[],"); !rest.empty();) {
    const std::string_view text = rest.substr(0, rest.find(','));
    values.push_back(trimmed(text, " ") == "None" ? std::nullopt : std::optional(parse<std::int64_t>(name, text)));
    if (values.size() > kLongest) reject("the attribute '{}' is past the limit of {} axes", name, ir::kHighestRank);
    rest.remove_prefix(std::min(text.size() + 1, rest.size()));
  }
  return values;
}

Ints Attributes::integers(std::string_view name) const {
  Ints values;
  for (const std::optional<std::int64_t>& value : optional_integers(name)) {
    if (!value) refuse(name);
    values.push_back(*value);
  }
  return values;
}

DType Attributes::dtype(std::string_view name, DType otherwise) const {
  const std::string_view text = find(name).value_or(name_of(otherwise));
  for (int type = 0; type < kDTypeCount; ++type) {
    if (name_of(static_cast<DType>(type)) == text) return static_cast<DType>(type);
  }
  refuse(name);
}

void Attributes::ignore(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) static_cast<void>(find(name));
}

void Attributes::refuse(std::string_view name) const {
  constexpr std::size_t kLongestShown = 100;
  fail("{}={} is not supported. Export the model without it; docs/mxnet.md lists what is.", name,
       valid_utf8(find(name).value_or("None").substr(0, kLongestShown)));
}

void Attributes::expect_all_read() const {
  for (const auto& [name, value] : node_.attributes) {
    if (!read_.contains(name) && !is_hint(name) && value != "None") refuse(name);
  }
}

}  // namespace isobit::mxnet
