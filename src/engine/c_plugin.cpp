// Plugins that are written against isobit/plugin.h.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <deque>

#include "base/text.hpp"
#include "ir/plugin.hpp"
#include "isobit/plugin.h"

namespace isobit {
namespace {

isobit_tensor view_of(const Tensor& tensor) {
  return {tensor.data, static_cast<isobit_dtype>(tensor.dtype), static_cast<isobit_memory>(tensor.memory),
          tensor.shape.size(), tensor.shape.data()};
}

/// Views of attributes, which must outlive them.
class AttributeViews {
 public:
  explicit AttributeViews(const ir::Attributes& attributes) {
    for (const auto& [name, value] : attributes) {
      isobit_attribute& view = views_.emplace_back();
      view.name = name.c_str();
      std::visit([&](const auto& content) { fill(view, content); }, value);
    }
  }

  [[nodiscard]] std::size_t size() const { return views_.size(); }
  [[nodiscard]] const isobit_attribute* data() const { return views_.data(); }

 private:
  static void fill(isobit_attribute& view, std::span<const std::int64_t> list) {
    view.kind = ISOBIT_INTEGERS;
    view.count = list.size();
    view.integers = list.data();
  }
  static void fill(isobit_attribute& view, std::span<const double> list) {
    view.kind = ISOBIT_REALS;
    view.count = list.size();
    view.reals = list.data();
  }
  void fill(isobit_attribute& view, std::span<const std::string> list) {
    std::vector<isobit_string>& strings = strings_.emplace_back();
    for (const std::string& text : list) strings.push_back({text.c_str(), text.size()});
    view.kind = ISOBIT_STRINGS;
    view.count = list.size();
    view.strings = strings.data();
  }
  static void fill(isobit_attribute& view, const Tensor& tensor) {
    view.kind = ISOBIT_TENSOR;
    view.count = 1;
    view.tensor = view_of(tensor);
  }
  static void fill(isobit_attribute& view, const std::int64_t& one) { fill(view, std::span(&one, 1)); }
  static void fill(isobit_attribute& view, const double& one) { fill(view, std::span(&one, 1)); }
  void fill(isobit_attribute& view, const std::string& one) { fill(view, std::span(&one, 1)); }

  std::vector<isobit_attribute> views_;
  std::deque<std::vector<isobit_string>> strings_;
};

class Inference : public isobit_inference {
 public:
  Inference(std::span<const ir::TensorType> types, const AttributeViews& views) : isobit_inference{} {
    for (const ir::TensorType& type : types) {
      std::vector<isobit_size>& shape = shapes_.emplace_back();
      for (const Expr& size : type.shape) shape.push_back(handle_of(size));
      inputs_.push_back({static_cast<isobit_dtype>(type.dtype), shape.size(), shape.data()});
    }
    input_count = inputs_.size();
    inputs = inputs_.data();
    attribute_count = views.size();
    attributes = views.data();
    constant = [](isobit_inference* base, std::int64_t number) {
      return guarded(base, [&](Inference& self) { return self.handle_of(number); });
    };
    combine = [](isobit_inference* base, isobit_size_operation operation, isobit_size a, isobit_size b) {
      return guarded(base,
                     [&](Inference& self) { return self.handle_of(combined(operation, self.size(a), self.size(b))); });
    };
    value = [](isobit_inference* base, isobit_size size) {
      return guarded(base, [&](Inference& self) { return self.size(size).constant().value_or(-1); });
    };
    add_output = [](isobit_inference* base, isobit_type type) {
      guarded(base, [&](Inference& self) { self.add(type); });
    };
  }

  std::vector<ir::TensorType> finish() && {
    if (failure_) std::rethrow_exception(failure_);
    return std::move(outputs_);
  }

 private:
  /// No exception may pass through the plugin's C.
  template <class Action>
  static std::invoke_result_t<Action, Inference&> guarded(isobit_inference* base, const Action& action) noexcept {
    auto& self = *static_cast<Inference*>(base);
    try {
      return action(self);
    } catch (...) {
      if (!self.failure_) self.failure_ = std::current_exception();
      return std::invoke_result_t<Action, Inference&>();
    }
  }

  static Expr combined(isobit_size_operation operation, const Expr& a, const Expr& b) {
    switch (operation) {
      case ISOBIT_SIZE_ADD: return a + b;
      case ISOBIT_SIZE_SUBTRACT: return a - b;
      case ISOBIT_SIZE_MULTIPLY: return a * b;
      case ISOBIT_SIZE_DIVIDE: return ir::divided(a, b);
      case ISOBIT_SIZE_MIN: return min(a, b);
      case ISOBIT_SIZE_MAX: return max(a, b);
    }
    fail("its plugin used an unknown operation on sizes. Correct the plugin.");
  }

  isobit_size handle_of(Expr size) {
    sizes_.push_back(std::move(size));
    return {sizes_.size() - 1};
  }

  [[nodiscard]] Expr size(isobit_size handle) const {
    if (handle.id >= sizes_.size()) fail("its plugin used a size that it was not given. Correct the plugin.");
    return sizes_[handle.id];
  }

  void add(const isobit_type& type) {
    if (static_cast<unsigned>(type.dtype) >= kDTypeCount || type.rank > ir::kHighestRank)
      fail("its plugin declared an output of an unknown type, or with too many axes. Correct the plugin.");
    ir::TensorType& output = outputs_.emplace_back(ir::TensorType{static_cast<DType>(type.dtype), {}});
    for (const isobit_size handle : std::span(type.shape, type.rank)) output.shape.push_back(size(handle));
  }

  Shape sizes_;
  std::deque<std::vector<isobit_size>> shapes_;
  std::vector<isobit_type> inputs_;
  std::vector<ir::TensorType> outputs_;
  std::exception_ptr failure_;
};

void expect_success(const char* message) {
  if (message != nullptr) fail("its plugin failed: {}. Check the node's inputs and attributes.", valid_utf8(message));
}

class CPlugin : public Plugin {
 public:
  explicit CPlugin(const isobit_plugin& definition)
      : Plugin(definition.name, definition.version), definition_(definition) {}

  [[nodiscard]] std::vector<ir::TensorType> results(std::span<const ir::TensorType> inputs,
                                                    const ir::Attributes& attributes) const override {
    const AttributeViews views(attributes);
    Inference inference(inputs, views);
    expect_success(definition_.outputs(definition_.self, &inference));
    return std::move(inference).finish();
  }

  [[nodiscard]] Kernel prepare(const ir::Attributes& attributes, Memory memory) const override {
    const auto run = memory == Memory::host ? definition_.cpu : definition_.cuda;
    if (run == nullptr) return {};
    return [run, self = definition_.self, views = std::make_shared<const AttributeViews>(attributes)](
               std::span<const Tensor> inputs, std::span<const Tensor> outputs, Stream stream) {
      std::array<isobit_tensor, 32> few;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled below
      const std::size_t count = inputs.size() + outputs.size();
      std::vector<isobit_tensor> many(count > few.size() ? count : 0);
      isobit_tensor* const first = many.empty() ? few.data() : many.data();
      isobit_tensor* const results = std::ranges::transform(inputs, first, view_of).out;
      std::ranges::transform(outputs, results, view_of);
      const isobit_invocation call{inputs.size(), first, outputs.size(), results, views->size(), views->data(), stream};
      expect_success(run(self, &call));
    };
  }

 private:
  isobit_plugin definition_;
};

}  // namespace

std::shared_ptr<const Plugin> make_plugin(const isobit_plugin& definition) {
  if (definition.interface_version != ISOBIT_PLUGIN_INTERFACE) {
    fail("a plugin is written for interface {}, and this release has {}. Compile it with this release's plugin.h.",
         definition.interface_version, ISOBIT_PLUGIN_INTERFACE);
  }
  if (definition.name == nullptr || definition.version == nullptr || definition.outputs == nullptr)
    fail("a plugin lacks its name, its version or its outputs. Set all three.");
  return std::make_shared<const CPlugin>(definition);
}

Plugins load_plugins(const std::filesystem::path& library) {
  // An absolute path keeps dlopen from searching. The library is never closed, as its kernels may still be queued.
  void* handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
    fail("cannot load the plugins of '{}': {}. Give the path of a shared library.", library.string(), dlerror());
  }
  const auto list = reinterpret_cast<decltype(&isobit_plugins)>(dlsym(handle, "isobit_plugins"));
  if (list == nullptr)
    fail("'{}' does not export isobit_plugins. Define it as isobit/plugin.h declares it.", library.string());
  Plugins plugins;
  try {
    for (const isobit_plugin* const* next = list(); next != nullptr && *next != nullptr; ++next)
      plugins.push_back(make_plugin(**next));
  } catch (const Error& error) {
    fail("'{}': {}", library.string(), error.what());
  }
  return plugins;
}

}  // namespace isobit
