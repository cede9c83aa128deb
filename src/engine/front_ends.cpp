#include "engine/front_ends.hpp"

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

std::map<std::string, std::size_t> input_ranks(const std::vector<Profile>& profiles) {
  std::map<std::string, std::size_t> ranks;
  for (const Profile& profile : profiles) {
    for (const auto& [name, range] : profile) ranks.emplace(name, range.opt.size());
  }
  return ranks;
}

}  // namespace isobit::engine
