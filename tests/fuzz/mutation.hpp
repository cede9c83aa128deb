// Changing bytes blindly seldom keeps a nested message readable, so most mutations change one of its fields.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace isobit::fuzz {

/// A protobuf message with one field, at any depth, changed, dropped or doubled.
std::string mutate_message(std::string_view message, unsigned seed);

/// For LLVMFuzzerCustomMutator: puts `mutated` in place of `data`. If it is too long, and for a share of the seeds,
/// libFuzzer changes bytes instead.
std::size_t replace_input(char* data, std::size_t size, std::size_t room, unsigned seed, std::string_view mutated);

}  // namespace isobit::fuzz
