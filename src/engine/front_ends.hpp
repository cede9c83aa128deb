// Chooses the front end that reads a model.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "ir/model.hpp"
#include "isobit/isobit.hpp"
#include "onnx/network.hpp"

namespace isobit::engine {

/// Translates one model. The engine cache is keyed on the graph that it returns, so it needs no hash of its source.
using Reader = std::function<ir::Model(const ir::ReadOptions&)>;

/// An ONNX model or, by its name, an MXNet checkpoint. It sets ReadOptions::folder itself, and its errors name the
/// file.
Reader reader_of_file(const std::filesystem::path& path, const onnx::PortEdits& edits = {});
/// An ONNX model. The bytes must outlive the reader. It may have external data only if `folder` is given.
Reader reader_of_bytes(std::string_view bytes, const std::filesystem::path& folder = {},
                       const onnx::PortEdits& edits = {});

std::vector<TensorInfo> infos_of(const ir::Graph& graph, const std::vector<ir::Port>& ports);

/// For ReadOptions::profiles.
std::vector<ir::InputRanges> input_ranges(const std::vector<Profile>& profiles);

}  // namespace isobit::engine
