#include "engine/front_ends.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "mxnet/reader.hpp"
#include "onnx/reader.hpp"

namespace isobit::engine {

Reader reader_of_file(const std::filesystem::path& path, const onnx::PortEdits& edits) {
  return [path, edits](ir::ReadOptions options) {
    const MappedFile file(path);
    options.folder = std::filesystem::absolute(path).parent_path();
    options.copied = file.forgetter();
    try {
      if (!mxnet::is_checkpoint(path)) return onnx::read(file.bytes(), options, edits);
      if (!edits.empty()) fail("only the inputs and outputs of an ONNX model can be changed. Pass shapes instead.");
      return mxnet::read_checkpoint(path, options);
    } catch (Error& error) {
      rethrow_at(format("'{}'", path.string()), error);
    }
  };
}

Reader reader_of_bytes(std::string_view bytes, const std::filesystem::path& folder, const onnx::PortEdits& edits) {
  return [bytes, folder, edits](ir::ReadOptions options) {
    options.folder = folder;
    return onnx::read(bytes, options, edits);
  };
}

std::vector<TensorInfo> infos_of(const ir::Graph& graph, const std::vector<ir::Port>& ports) {
  std::vector<TensorInfo> infos;
  for (const ir::Port& port : ports) {
    TensorInfo& info = infos.emplace_back(TensorInfo{port.name, graph[port.id].dtype, {}});
    for (const Expr& size : graph[port.id].shape) info.shape.push_back(size.constant().value_or(-1));
  }
  return infos;
}

std::vector<ir::InputRanges> input_ranges(const std::vector<Profile>& profiles) {
  std::vector<ir::InputRanges> all;
  for (const Profile& profile : profiles) {
    ir::InputRanges& ranges = all.emplace_back();
    for (const auto& [name, range] : profile) {
      std::vector<Bounds>& axes = ranges[name] = std::vector<Bounds>(range.opt.size(), {0, kLargestSize});
      // A range that is malformed is reported later, beside the model's shape.
      for (std::size_t axis = 0; axis < std::min({axes.size(), range.min.size(), range.max.size()}); ++axis)
        axes[axis] = {range.min[axis], range.max[axis]};
    }
  }
  return all;
}

}  // namespace isobit::engine
