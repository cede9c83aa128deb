#include "plugin.hpp"

#include <nanobind/operators.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/text.hpp"
#include "gil.hpp"
#include "ir/plugin.hpp"

namespace isobit::python {
namespace {

namespace nb = nanobind;

/// Any thread may drop the last copy, also after the interpreter has ended.
std::shared_ptr<PyObject> share(nb::object object) {
  return {object.release().ptr(), [](PyObject* owned) {
            if (!nb::is_alive()) return;
            with_gil([&] { Py_DECREF(owned); });
          }};
}

template <class Value>
nb::object to_python(const Value& value) {
  return nb::cast(value, nb::rv_policy::copy);
}

/// ONNX's strings are bytes. Those that are not UTF-8 come back with str.encode(errors="surrogateescape").
nb::object to_python(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
}

nb::object to_python(const Expr& size) {
  const std::optional<std::int64_t> known = size.constant();
  return known ? nb::cast(*known) : nb::cast(size, nb::rv_policy::copy);
}

template <class Range>
nb::object to_tuple(const Range& range) {
  nb::list list;
  for (const auto& element : range) list.append(to_python(element));
  return nb::tuple(list);
}

template <class Element>
nb::object to_python(const std::vector<Element>& list) {
  return to_tuple(list);
}

nb::dict to_dict(const ir::Attributes& attributes) {
  nb::dict dict;
  for (const auto& [name, value] : attributes)
    dict[to_python(name)] = std::visit([](const auto& content) { return to_python(content); }, value);
  return dict;
}

DType dtype_named(std::string_view name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail("its plugin declared an output of the type {}, which isobit does not have. Correct the plugin.", name);
}

class PythonPlugin : public Plugin {
 public:
  PythonPlugin(std::string name, std::string version, nb::object results, nb::object prepare)
      : Plugin(std::move(name), std::move(version)),
        results_(share(std::move(results))),
        prepare_(share(std::move(prepare))) {}

  [[nodiscard]] std::vector<ir::TensorType> results(std::span<const ir::TensorType> inputs,
                                                    const ir::Attributes& attributes) const override {
    return with_gil([&] {
      nb::list types;
      for (const ir::TensorType& input : inputs)
        types.append(nb::make_tuple(name_of(input.dtype), to_tuple(input.shape)));
      std::vector<ir::TensorType> outputs;
      for (const nb::handle output : nb::handle(results_.get())(types, to_dict(attributes))) {
        auto [dtype, shape] = nb::cast<std::pair<std::string, Shape>>(output);
        outputs.push_back({dtype_named(dtype), std::move(shape)});
      }
      return outputs;
    });
  }

  [[nodiscard]] Kernel prepare(const ir::Attributes& attributes, Memory memory) const override {
    return with_gil([&]() -> Kernel {
      nb::object run = nb::handle(prepare_.get())(to_dict(attributes), memory == Memory::cuda);
      if (run.is_none()) return {};
      return [run = share(std::move(run))](std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                                           Stream stream) {
        with_gil([&] {
          nb::handle(run.get())(to_tuple(inputs), to_tuple(outputs), reinterpret_cast<std::uintptr_t>(stream));
        });
      };
    });
  }

 private:
  std::shared_ptr<PyObject> results_, prepare_;
};

void bind_size(nb::module_& module) {
  nb::class_<Expr> size(module, "Size", "A size that varies between runs. It takes +, -, *, //, %, min() and max().");
  size.def(nb::init_implicit<std::int64_t>());
  using Operation = Expr (*)(const Expr&, const Expr&);
  const auto define = [&](const char* name, const char* reflected, Operation operation) {
    size.def(name, [operation](const Expr& a, const Expr& b) { return to_python(operation(a, b)); }, nb::is_operator());
    size.def(
        reflected, [operation](const Expr& a, const Expr& b) { return to_python(operation(b, a)); }, nb::is_operator());
  };
  define("__add__", "__radd__", [](const Expr& a, const Expr& b) { return a + b; });
  define("__sub__", "__rsub__", [](const Expr& a, const Expr& b) { return a - b; });
  define("__mul__", "__rmul__", [](const Expr& a, const Expr& b) { return a * b; });
  define("__floordiv__", "__rfloordiv__", ir::divided);
  define("__mod__", "__rmod__", [](const Expr& a, const Expr& b) { return a - b * ir::divided(a, b); });
  size.def_static("min", [](const Expr& a, const Expr& b) { return to_python(min(a, b)); })
      .def_static("max", [](const Expr& a, const Expr& b) { return to_python(max(a, b)); })
      .def("__repr__", [](const Expr& self) { return format("Size({})", to_string(self)); })
      // A plugin that branched on a size would be right for some runs only.
      .def("__eq__",
           [](const Expr& self, nb::handle other) {
             Expr given;
             if (nb::try_cast(other, given) && given == self) return true;
             fail("a plugin compared a size that varies between runs. Compare the tensors' shapes when it runs.");
           })
      .def("__bool__", [](const Expr& /*self*/) -> bool {
        fail("a plugin tested a size that varies between runs. Test the tensors' shapes when it runs.");
      });
}

}  // namespace

void bind_plugins(nb::module_& module) {
  bind_size(module);
  nb::class_<PluginHandle>(module, "Plugin")
      .def_static("create",
                  [](std::string name, std::string version, nb::object results, nb::object prepare) {
                    return PluginHandle{std::make_shared<const PythonPlugin>(std::move(name), std::move(version),
                                                                             std::move(results), std::move(prepare))};
                  })
      .def_static("load", [](const std::filesystem::path& library) {
        std::vector<PluginHandle> handles;
        for (auto& plugin : load_plugins(library)) handles.push_back({std::move(plugin)});
        return handles;
      });
}

}  // namespace isobit::python
