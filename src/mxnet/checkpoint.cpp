// Finds the two files of a checkpoint.
#include <algorithm>

#include "base/confinement.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "mxnet/reader.hpp"

namespace isobit::mxnet {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSymbolEnding = "-symbol.json";

/// NAME, if the file is NAME-EPOCH.params.
std::optional<std::string> model_of_weights(const fs::path& path) {
  const std::string stem = path.stem().string();
  const std::size_t dash = stem.find_last_not_of("0123456789");
  if (path.extension() != ".params" || dash == std::string::npos || stem[dash] != '-' || dash + 1 == stem.size())
    return std::nullopt;
  return stem.substr(0, dash);
}

std::vector<std::string> weights_beside(const fs::path& folder, std::string_view model) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (model_of_weights(entry->path()) == model) names.push_back(entry->path().filename().string());
  }
  if (error)
    fail("cannot look for the weights in '{}': {}. Give the path of the .params file.", folder.string(),
         error.message());
  std::ranges::sort(names);
  return names;
}

ir::Model read_with(const MappedFile& symbol, const MappedFile& weights, const ir::ReadOptions& options) {
  if (weights.bytes().empty()) fail("the file of the weights is empty. Export or download it again.");
  return read(symbol.bytes(), weights.bytes(), options);
}

}  // namespace

bool is_checkpoint(const fs::path& path) { return path.extension() == ".json" || path.extension() == ".params"; }

ir::Model read_checkpoint(const fs::path& path, const ir::ReadOptions& options) {
  const fs::path folder = fs::absolute(path).parent_path();
  const MappedFile given(path);
  if (path.extension() == ".params") {
    const std::string symbol = model_of_weights(path).value_or(path.stem().string()).append(kSymbolEnding);
    return read_with(MappedFile(locate_beside_model(folder, symbol, "the symbol")), given, options);
  }
  const std::string name = path.filename().string();
  const std::string model =
      name.ends_with(kSymbolEnding) ? name.substr(0, name.size() - kSymbolEnding.size()) : path.stem().string();
  const std::vector<std::string> epochs = weights_beside(folder, model);
  if (epochs.size() > 1) {
    fail("there are weights of {} epochs, from '{}' to '{}'. Give the path of one of them in place of the symbol's.",
         epochs.size(), epochs.front(), epochs.back());
  }
  if (epochs.empty()) return read(given.bytes(), {}, options);
  return read_with(given, MappedFile(locate_beside_model(folder, epochs[0], "the file of weights")), options);
}

}  // namespace isobit::mxnet
