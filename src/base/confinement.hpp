#pragma once

#include <filesystem>
#include <string_view>

namespace isobit {

/// The real path of a file that belongs to the model in `folder`. Throws if `location` leads out of that folder, by
/// its text or through a link, unless to a blob of the Hugging Face cache that the folder is in. `what` is for
/// messages.
std::filesystem::path locate_beside_model(const std::filesystem::path& folder, std::string_view location,
                                          std::string_view what);

}  // namespace isobit
