#include "ir/model.hpp"

#include <set>

#include "base/text.hpp"

namespace isobit::ir {

std::optional<std::size_t> ReadOptions::rank_of(const std::string& input) const {
  for (const InputRanges& profile : profiles) {
    if (const auto found = profile.find(input); found != profile.end()) return found->second.size();
  }
  return std::nullopt;
}

Fp32Choice::Fp32Choice(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) matched_[entry] = false;
}

bool Fp32Choice::keeps(const Origin& origin) {
  bool keep = false;
  for (const std::string& key : {origin.name, origin.type}) {
    if (const auto entry = matched_.find(key); entry != matched_.end()) keep = entry->second = true;
  }
  return keep;
}

void Fp32Choice::expect_all_matched() const {
  for (const auto& [entry, matched] : matched_) {
    if (!matched)
      fail("keep_fp32 names '{}', which is neither a node nor an operator of the model. Check the spelling.", entry);
  }
}

void add_extra_outputs(Builder& builder, const TensorNames& names, const ReadOptions& options) {
  std::set<std::string_view> added(names.outputs.begin(), names.outputs.end());
  const auto add = [&](std::string_view name) {
    const std::optional<Id> id = names.find(name);
    if (id && added.insert(name).second)
      builder.output(valid_utf8(name), is_quantised(builder.dtype(*id)) ? builder.cast(*id, DType::f32) : *id);
    return id.has_value();
  };
  for (const std::string& name : options.outputs) {
    if (!add(name)) fail("outputs names '{}', which is no tensor of the model's main graph. Check the spelling.", name);
  }
  if (!options.all_outputs) return;
  for (const std::string_view name : names.produced) add(name);
}

}  // namespace isobit::ir
