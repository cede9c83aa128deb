#include "syntax.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <filesystem>
#include <numeric>
#include <utility>

#include "base/text.hpp"

namespace isobit::exec {
namespace {

std::size_t edits_between(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < b.size(); ++j) {
      const bool differs = std::tolower(letter) != std::tolower(static_cast<unsigned char>(b[j]));
      diagonal = std::exchange(row[j + 1], std::min({row[j] + 1, row[j + 1] + 1, diagonal + (differs ? 1 : 0)}));
    }
  }
  return row.back();
}

std::map<std::string, std::string> parse_pairs(std::string_view flag, std::string_view text,
                                               bool (*is_value)(std::string_view) = nullptr) {
  std::map<std::string, std::string> pairs;
  if (text.ends_with(',')) text.remove_suffix(1);
  if (text.empty()) return pairs;
  for (const std::string_view pair : split(text, ',')) {
    const std::vector<std::string_view> parts = split(pair, ':');
    std::string_view value = parts.back();
    // A name may hold colons, and so may a value that can be recognised.
    for (std::size_t i = parts.size() - 1; is_value != nullptr && i > 0; --i) {
      const std::string_view ending(parts[i].begin(), pair.end());
      if (is_value(ending)) value = ending;
    }
    if (value.empty() || value.size() + 1 >= pair.size())
      fail("{} cannot be read at '{}'. Write NAME:VALUE, with commas between several.", flag, pair);
    std::string name(pair.substr(0, pair.size() - value.size() - 1));
    std::erase(name, '\'');
    if (!pairs.emplace(name, value).second) fail("{} names '{}' twice. Name it once.", flag, name);
  }
  return pairs;
}

DType type_named(std::string_view flag, std::string_view name) {
  static const std::map<std::string_view, DType> kTypes{
      {"fp32", DType::f32},  {"fp16", DType::f16}, {"bf16", DType::bf16}, {"int64", DType::i64},
      {"int32", DType::i32}, {"int8", DType::i8},  {"uint8", DType::u8},  {"bool", DType::boolean}};
  if (!kTypes.contains(name)) {
    fail("{} has the type '{}'. Use one of {}.", flag, name,
         join(kTypes, ", ", [](const auto& entry) { return std::string(entry.first); }));
  }
  return kTypes.at(name);
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  bool is_quoted = false;
  std::size_t start = 0;
  for (std::size_t i = 0; i <= text.size(); ++i) {
    if (i < text.size() && text[i] == '\'') is_quoted = !is_quoted;
    if (i < text.size() && (is_quoted || text[i] != separator)) continue;
    parts.push_back(text.substr(start, i - start));
    start = i + 1;
  }
  return parts;
}

std::map<std::string, std::string> parse_files(std::string_view flag, std::string_view text) {
  return parse_pairs(flag, text, [](std::string_view path) {
    std::error_code missing;
    return std::filesystem::exists(path, missing);
  });
}

Shapes parse_shapes(std::string_view flag, std::string_view text) {
  Shapes shapes;
  for (const auto& [name, sizes] : parse_pairs(flag, text)) {
    Ints& shape = shapes[name];
    if (sizes == "scalar") continue;
    for (const std::string_view size : split(sizes, 'x')) {
      const auto [end, error] = std::from_chars(size.begin(), size.end(), shape.emplace_back());
      if (error != std::errc() || end != size.end() || shape.back() < 0)
        fail("{} gives '{}' the shape '{}'. Write one like 1x3x224x224.", flag, name, sizes);
    }
  }
  return shapes;
}

std::map<std::string, std::string> parse_layer_types(std::string_view flag, std::string_view text) {
  std::map<std::string, std::string> pairs = parse_pairs(flag, text);
  for (const auto& [name, types] : pairs) {
    for (const std::string_view type : split(types, '+')) {
      if (type != "fp8" && type != "int4") type_named(flag, type);
    }
  }
  return pairs;
}

std::vector<DType> parse_formats(std::string_view flag, std::string_view text) {
  std::vector<DType> types;
  if (text.ends_with(',')) text.remove_suffix(1);
  if (text.empty()) return types;
  for (const std::string_view entry : split(text, ',')) {
    const std::vector<std::string_view> parts = split(entry, ':');
    // TensorRT 11 takes no type, and means the model's.
    if (parts.size() > 1) types.push_back(type_named(flag, parts[0]));
    if (std::ranges::count(split(parts.back(), '+'), "chw") == 0)
      fail("{} has '{}', but tensors are always row-major. Write it like fp16:chw.", flag, entry);
  }
  return types;
}

bool matches(std::string_view pattern, std::string_view name) {
  const std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  for (std::size_t rest = star; rest <= name.size(); ++rest) {
    if (matches(pattern.substr(star + 1), name.substr(rest))) return true;
  }
  return false;
}

void check_pool_sizes(std::string_view flag, std::string_view text) {
  for (const auto& [pool, size] : parse_pairs(flag, text)) {
    double amount = 0;
    const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), amount);
    std::string unit = end;
    std::ranges::transform(unit, unit.begin(), [](unsigned char c) { return std::toupper(c); });
    const std::initializer_list<std::string_view> units{"", "B", "K", "M", "G", "KB", "MB", "GB", "KIB", "MIB", "GIB"};
    if (error != std::errc() || amount < 0 || std::ranges::count(units, unit) == 0)
      fail("{} gives '{}' the size '{}'. Write one like 2G.", flag, pool, size);
  }
}

std::string nearest(std::string_view word, std::span<const std::string> names) {
  if (names.empty()) return {};
  return *std::ranges::min_element(names, {}, [&](const std::string& name) { return edits_between(word, name); });
}

}  // namespace isobit::exec
