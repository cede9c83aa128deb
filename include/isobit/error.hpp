#pragma once

#include <stdexcept>

#define ISOBIT_API __attribute__((visibility("default")))

namespace isobit {

/// Every failure that isobit reports. The message names the node, input or file at fault, and the remedy.
class ISOBIT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace isobit
