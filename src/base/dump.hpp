// What ISOBIT_DUMP=folder writes. docs/developing.md lists the files.
#pragma once

#include <filesystem>
#include <string_view>

namespace isobit {

/// The files of one build or load, numbered in their order, in a new numbered folder. For one thread at a time.
class Dump {
 public:
  /// One that writes nothing.
  Dump() = default;
  static Dump from_environment();

  [[nodiscard]] bool is_enabled() const { return !root_.empty(); }
  /// Only if it is enabled. Throws if the folder cannot be written.
  void write(std::string_view name, std::string_view text) const;

 private:
  std::filesystem::path root_;
  /// Made by the first write.
  mutable std::filesystem::path folder_;
  mutable int files_ = 0;
};

}  // namespace isobit
