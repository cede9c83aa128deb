// Each folder includes only the folders above it in the architecture.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>

namespace isobit {
namespace {

namespace fs = std::filesystem;

/// By the folder's name in an include, so kernels/cpu is one with src/cpu. The public headers only declare.
const std::map<std::string, int>& levels() {
  static const std::map<std::string, int> kLevels{
      {"isobit", 0}, {"math", 0},   {"base", 1},   {"ir", 2},        {"ops", 3},      {"reference", 4},
      {"onnx", 5},   {"aten", 5},   {"mxnet", 5},  {"canonical", 6}, {"schedule", 7}, {"cpu", 8},
      {"cuda", 8},   {"engine", 9}, {"check", 10}, {"llm", 10},      {"c_api", 10}};
  return kLevels;
}

/// Calls `check(file, its folder, the folder that it includes)` for each quoted include below `top`.
template <class Check>
void for_each_include(const fs::path& top, Check check) {
  constexpr std::string_view kDirective = "#include \"";
  const fs::path root = ISOBIT_SOURCE_DIR / top;
  int found = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file()) continue;
    const fs::path file = entry.path().lexically_relative(root);
    std::ifstream text(entry.path());
    for (std::string line; std::getline(text, line);) {
      if (!line.starts_with(kDirective)) continue;
      ++found;
      check(top / file, file.begin()->string(), fs::path(line.substr(kDirective.size())).begin()->string());
    }
  }
  EXPECT_GT(found, 0) << top;
}

TEST(Layers, AFolderIncludesOnlyThoseAboveIt) {
  for (const char* top : {"include", "kernels", "src"}) {
    for_each_include(top, [](const fs::path& file, const std::string& own, const std::string& included) {
      ASSERT_TRUE(levels().contains(own)) << file << " is in no layer";
      ASSERT_TRUE(levels().contains(included)) << file << " includes " << included << ", which is no layer";
      EXPECT_TRUE(included == own || levels().at(included) < levels().at(own)) << file << " includes " << included;
    });
  }
}

TEST(Layers, TheReferenceSharesNoKernel) {
  for_each_include("src", [](const fs::path& file, const std::string& own, const std::string& included) {
    EXPECT_FALSE(own == "reference" && included == "math") << file;
  });
}

TEST(Layers, GpuKernelsIncludeOnlyWhatIsEmbedded) {
  for_each_include("kernels", [](const fs::path& file, const std::string& own, const std::string& included) {
    EXPECT_TRUE(own != "cuda" || included == "cuda" || included == "math") << file << " includes " << included;
  });
}

}  // namespace
}  // namespace isobit
