#include "engine/front_ends.hpp"

#include "base/file.hpp"
#include "base/text.hpp"
#include "onnx/reader.hpp"

namespace isobit::engine {

Reader reader_of_file(const std::filesystem::path& path) {
  return [path](ir::ReadOptions options) {
    const MappedFile file(path);
    options.folder = std::filesystem::absolute(path).parent_path();
    try {
      return onnx::read(file.bytes(), options);
    } catch (const Error& error) {
      fail("'{}': {}", path.string(), error.what());
    }
  };
}

Reader reader_of_bytes(std::string_view bytes) {
  return [bytes](const ir::ReadOptions& options) { return onnx::read(bytes, options); };
}

}  // namespace isobit::engine
