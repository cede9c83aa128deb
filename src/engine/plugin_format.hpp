// A plugin's call as a protobuf message.
#pragma once

#include <string>
#include <string_view>

#include "ir/plugin.hpp"

namespace isobit::engine {

std::string encode_call(const ir::PluginCall& call);
/// Throws Error or protozero::exception on a message that is malformed.
ir::PluginCall decode_call(std::string_view bytes);

}  // namespace isobit::engine
