// Errors that their catcher must tell apart. It does so by their type, never by their text.
#pragma once

#include <memory>
#include <vector>

#include "base/text.hpp"

namespace isobit {

/// A clause that says what is wrong with a model. It has no remedy: the reader of the model's format adds its own.
class Rejection : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void reject(std::string_view pattern, const Args&... arguments) {
  throw Rejection(format(pattern, arguments...));
}

/// A value that decides a graph's structure, such as the axes of a sum, depends on inputs of the model.
class StructuralInputs : public Error {
 public:
  StructuralInputs(const std::string& message, std::vector<std::string> names)
      : Error(message), names_(std::make_shared<const std::vector<std::string>>(std::move(names))) {}

  [[nodiscard]] const std::vector<std::string>& names() const { return *names_; }

 private:
  std::shared_ptr<const std::vector<std::string>> names_;  // copying an exception must not throw
};

/// In the handler of `error`: puts `place` before its message and throws it on, with its type and its fields.
[[noreturn]] inline void rethrow_at(std::string_view place, Error& error) {
  error = Error(format("{}: {}", place, error.what()));
  throw;
}

}  // namespace isobit
