#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <filesystem>

#include "base/file.hpp"
#include "onnx/operators.hpp"

namespace isobit::onnx {
namespace {

TEST(Onnx, TheDocumentedTableIsTheOneInTheCode) {
  const std::filesystem::path path = std::filesystem::path(ISOBIT_SOURCE_DIR) / "docs" / "operators.md";
  const std::string page(MappedFile(path).bytes());
  const std::string table = operators().to_markdown();
  const std::size_t start = page.find(table.substr(0, table.find('\n')));
  ASSERT_NE(start, std::string::npos);
  if (std::getenv("ISOBIT_UPDATE_DOCS") != nullptr) {
    write_atomically(path, std::array<std::string_view, 2>{std::string_view(page).substr(0, start), table},
                     Durability::process_crash);
  }
  EXPECT_EQ(page.substr(start), table) << "Run this test with ISOBIT_UPDATE_DOCS=1 to rewrite the table.";
}

}  // namespace
}  // namespace isobit::onnx
