// Small codes packed into bytes or words.
#pragma once

#include <string_view>

#include "ops/value.hpp"

namespace isobit::ops {

/// Each `group` codes are the digits of one number in base `radix`, lowest first. The numbers follow each other
/// with as few bits as they need, lowest first.
struct Packing {
  std::int64_t radix, group = 1;
};
Value pack(Value codes, std::int64_t axis, const Packing& packing, DType word);
/// The first `count` codes, as uint8.
Value unpack(Value words, std::int64_t axis, const Packing& packing, const Expr& count);

/// The float32 vector that a byte vector holds in a block format of GGUF, such as "q4_0".
Value decode_gguf(Value bytes, std::string_view format);

}  // namespace isobit::ops
