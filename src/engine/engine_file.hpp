// What an engine file holds, and its format, which docs/architecture.md describes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.hpp"
#include "isobit/isobit.hpp"

namespace isobit::engine {

/// Everything from which an engine can be made again, on any machine.
struct Module {
  /// Canonical, and not yet narrowed to the profiles.
  ir::Graph graph;
  /// The outputs that the model itself names come first.
  std::size_t own_outputs = 0;
  Precision precision = Precision::model;
  std::string arithmetic{};
  std::vector<Profile> profiles{};
  std::optional<std::uint64_t> seed{};
  std::size_t workspace = 0;
  /// Tuning results and compiled code. They only save time.
  std::map<Hash, std::string> artifacts{};
};

/// A file as pieces that refer to `head` and to the module, so that weights are not copied.
class Encoded {
 public:
  explicit Encoded(const Module& module);
  Encoded(const Encoded&) = delete;
  Encoded& operator=(const Encoded&) = delete;
  ~Encoded() = default;

  [[nodiscard]] const std::vector<std::string_view>& pieces() const { return pieces_; }

 private:
  std::string head_;
  std::vector<std::string_view> pieces_;
};

/// Checks every byte. `name` is what messages call the file.
Module decode(std::string_view bytes, std::string_view name);

}  // namespace isobit::engine
