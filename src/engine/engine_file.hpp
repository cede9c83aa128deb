// What an engine file holds, and its format, which docs/engine-file.md describes.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.hpp"
#include "base/thread_pool.hpp"
#include "engine/settings.hpp"
#include "ir/graph.hpp"
#include "isobit/isobit.hpp"

namespace isobit::engine {

/// Everything from which an engine can be made again, on any machine.
struct Module {
  /// Canonical, and not yet narrowed to the profiles.
  ir::Graph graph{};
  /// The outputs that the model itself names come first.
  std::size_t own_outputs = 0;
  Settings settings{};
  std::vector<Profile> profiles{};
  std::optional<std::uint64_t> seed{};
  std::size_t workspace = 0;
  /// Tuning results and compiled code. They only save time.
  std::map<Hash, std::string> artifacts{};
  /// As in ir::Model.
  std::vector<ir::Graph> variants{};
};

/// A file as pieces that refer to `head` and to the graphs, so that weights are not copied.
class Encoded {
 public:
  /// `graphs` stand in for the module's graph and its variants.
  Encoded(const Module& module, std::span<const ir::Graph> graphs);
  Encoded(const Encoded&) = delete;
  Encoded& operator=(const Encoded&) = delete;
  ~Encoded() = default;

  [[nodiscard]] const std::vector<std::string_view>& pieces() const { return pieces_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::string head_;
  std::vector<std::string_view> pieces_;
  std::size_t size_ = 0;
};

/// Checks every byte. `name` is what messages call the file, and `copied` is told of the weights that are done with.
Module decode(std::string_view bytes, std::string_view name, ThreadPool* pool = nullptr,
              const CopiedBytes& copied = {});

}  // namespace isobit::engine
