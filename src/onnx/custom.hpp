// Nodes that a plugin implements.
#pragma once

#include "onnx/call.hpp"

namespace isobit::onnx {

/// The plugin named "domain::Operator", or null. It goes before a function of the model and before isobit's own
/// operator.
std::shared_ptr<const Plugin> plugin_of(const Translation& translation, const proto::Node& node);

Items call_plugin(const Plugin& plugin, Scope& scope, Items inputs, const Attributes& attributes);

}  // namespace isobit::onnx
