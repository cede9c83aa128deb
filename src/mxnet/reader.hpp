// Reads an MXNet checkpoint into a graph of primitives. docs/mxnet.md says what it accepts.
#pragma once

#include <filesystem>
#include <string_view>

#include "ir/model.hpp"

namespace isobit::mxnet {

/// Whether a file has the name of either part of a checkpoint: NAME-symbol.json or NAME-0000.params.
bool is_checkpoint(const std::filesystem::path& path);

/// Takes either part, and finds the other beside it.
ir::Model read_checkpoint(const std::filesystem::path& path, const ir::ReadOptions& options);

/// `params` is empty if there are no weights. The result refers to neither text. Throws Error on a model that is
/// damaged or out of scope, whatever its bytes.
ir::Model read(std::string_view json, std::string_view params, const ir::ReadOptions& options);

}  // namespace isobit::mxnet
