#include "engine/front_ends.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "mxnet/reader.hpp"
#include "onnx/reader.hpp"

namespace isobit::engine {

Reader reader_of_file(const std::filesystem::path& path) {
  return [path](ir::ReadOptions options) {
    const MappedFile file(path);
    options.folder = std::filesystem::absolute(path).parent_path();
    options.copied = file.forgetter();
    try {
      return mxnet::is_checkpoint(path) ? mxnet::read_checkpoint(path, options) : onnx::read(file.bytes(), options);
    } catch (Error& error) {
      rethrow_at(format("'{}'", path.string()), error);
    }
  };
}

Reader reader_of_bytes(std::string_view bytes, const std::filesystem::path& folder) {
  return [bytes, folder](ir::ReadOptions options) {
    options.folder = folder;
    return onnx::read(bytes, options);
  };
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
