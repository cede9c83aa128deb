// isobit._core: the C++ API, one to one. python/isobit makes it convenient.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "aten.hpp"
#include "base/errors.hpp"
#include "check.hpp"
#include "dlpack.hpp"
#include "engine/doctor.hpp"
#include "engine/tensor_core_probe.hpp"
#include "gil.hpp"
#include "isobit/isobit.hpp"
#include "llm.hpp"
#include "observer.hpp"
#include "plugin.hpp"
#include "reference.hpp"
#include "serving.hpp"
#include "tensorrt.hpp"

namespace isobit::python {
namespace {

namespace nb = nanobind;
using Path = std::filesystem::path;

std::span<const std::byte> span_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

/// Calls `action` without the GIL on `source`, which is bytes or a path.
template <class Action>
auto with_source(nb::handle source, const Action& action) {
  if (nb::isinstance<nb::bytes>(source)) {
    const auto bytes = span_of(nb::borrow<nb::bytes>(source));
    const ReleasedGil released;
    return action(bytes);
  }
  const auto path = nb::cast<Path>(source);
  const ReleasedGil released;
  return action(path);
}

void bind_error(nb::module_& module) {
  PyObject* type = PyErr_NewExceptionWithDoc(
      "isobit.Error", "Every failure that isobit reports. It names the node, input or file, and the remedy.",
      PyExc_RuntimeError, nullptr);
  module.attr("Error") = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* error_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetObject(static_cast<PyObject*>(error_type), to_text(error.what()).ptr());
        }
      },
      type);

  PyObject* structural = PyErr_NewException("isobit._core.StructuralInputsError", type, nullptr);
  module.attr("StructuralInputsError") = nb::handle(structural);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* error_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const StructuralInputs& error) {
          const nb::object raised = nb::handle(static_cast<PyObject*>(error_type))(to_text(error.what()));
          raised.attr("names") = error.names();
          PyErr_SetObject(static_cast<PyObject*>(error_type), raised.ptr());
        }
      },
      structural);
}

void bind_tensors(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def_static("view", &import_tensor)
      .def_ro("shape", &Tensor::shape)
      .def_prop_ro("dtype", [](const Tensor& self) { return name_of(self.dtype); })
      .def_prop_ro("on_gpu", [](const Tensor& self) { return self.memory == Memory::cuda; })
      .def("as_bfloat16",
           [](Tensor self) {
             if (self.dtype != DType::u16) throw Error("only uint16 elements can be read as bfloat16");
             self.dtype = DType::bf16;
             return self;
           })
      .def("capsule", &export_tensor)
      .def("numpy", &to_numpy);
  nb::class_<TensorInfo>(module, "TensorInfo")
      .def_prop_ro("name", [](const TensorInfo& self) { return to_text(self.name); })
      .def_prop_ro("dtype", [](const TensorInfo& self) { return name_of(self.dtype); })
      .def_ro("shape", &TensorInfo::shape);
}

template <class Options>
nb::class_<Options> bind_shared_options(nb::module_& module, const char* name) {
  return nb::class_<Options>(module, name)
      .def(nb::init<>())
      .def_rw("target", &Options::target)
      .def_rw("arithmetic", &Options::arithmetic)
      .def_rw("cache", &Options::cache)
      .def_rw("use_cache", &Options::use_cache)
      .def_rw("device", &Options::device)
      .def_rw("threads", &Options::threads)
      .def_rw("nvrtc", &Options::nvrtc)
      .def("set_plugins", [](Options& self, const std::vector<PluginHandle>& handles) {
        self.plugins.clear();
        for (const PluginHandle& handle : handles) self.plugins.push_back(handle.plugin);
      });
}

void bind_options(nb::module_& module) {
  nb::enum_<Precision>(module, "Precision")
      .value("model", Precision::model)
      .value("fp16", Precision::fp16)
      .value("bf16", Precision::bf16)
      .value("tf32", Precision::tf32);
  nb::enum_<Quantize>(module, "Quantize")
      .value("none", Quantize::none)
      .value("int8", Quantize::int8)
      .value("fp8", Quantize::fp8)
      .value("int4", Quantize::int4);
  nb::enum_<Tune>(module, "Tune").value("none", Tune::none).value("fast", Tune::fast).value("full", Tune::full);
  using Sizes = std::vector<std::int64_t>;
  nb::class_<ShapeRange>(module, "ShapeRange").def(nb::init<Sizes, Sizes, Sizes>());
  bind_shared_options<LoadOptions>(module, "LoadOptions").def_rw("strict", &LoadOptions::strict);
  bind_shared_options<BuildOptions>(module, "BuildOptions")
      .def_rw("emulate", &BuildOptions::emulate)
      .def_rw("precision", &BuildOptions::precision)
      .def_rw("quantize", &BuildOptions::quantize)
      .def_rw("shapes", &BuildOptions::shapes)
      .def_rw("outputs", &BuildOptions::outputs)
      .def_rw("all_outputs", &BuildOptions::all_outputs)
      .def_rw("tune", &BuildOptions::tune)
      .def_rw("schedule_seed", &BuildOptions::schedule_seed)
      .def_rw("keep_fp32", &BuildOptions::keep_fp32)
      .def_rw("check_indices", &BuildOptions::check_indices)
      .def_rw("overridable", &BuildOptions::overridable)
      .def_rw("state", &BuildOptions::state)
      .def_rw("calibrate", &BuildOptions::calibrate)
      .def_rw("engine_cache_size", &BuildOptions::engine_cache_size)
      .def_rw("workspace", &BuildOptions::workspace);
}

void bind_engine(nb::module_& module) {
  nb::class_<Context>(module, "Context")
      .def("bind", &Context::bind)
      .def("bind_output", &Context::bind_output)
      .def("unbind", &Context::unbind)
      .def("set_seeds", [](Context& self, const std::vector<std::uint64_t>& seeds) { self.set_seeds(seeds); })
      .def("output", &Context::output)
      .def("output_shape", &Context::output_shape)
      .def(
          "enqueue",
          [](Context& self, std::uintptr_t stream, bool keep_on_gpu) {
            self.enqueue(reinterpret_cast<Stream>(stream), keep_on_gpu ? Memory::cuda : Memory::host);
          },
          WithoutGil())
      .def("synchronize", &Context::synchronize, WithoutGil())
      .def("reset", &Context::reset)
      .def("read_state", &Context::read_state, WithoutGil())
      .def("write_state", &Context::write_state, WithoutGil())
      .def("copy_state", &Context::copy_state, WithoutGil())
      .def("time", &Context::time, WithoutGil())
      .def("time_kernels", &Context::time_kernels, WithoutGil());
  nb::class_<Engine>(module, "Engine")
      .def_prop_ro("inputs", &Engine::inputs, nb::rv_policy::copy)
      .def_prop_ro("outputs", &Engine::outputs, nb::rv_policy::copy)
      .def_prop_ro("states", &Engine::states, nb::rv_policy::copy)
      .def_prop_ro("target", &Engine::target)
      .def_prop_ro("arithmetic", &Engine::arithmetic)
      .def_prop_ro("fingerprint", &Engine::fingerprint)
      .def("describe", [](const Engine& self) { return to_text(self.describe()); })
      .def("create_context", &Engine::create_context, WithoutGil())
      .def("save", &Engine::save, WithoutGil())
      .def("serialize", [](const Engine& self) {
        const std::string bytes = self.serialize();
        return nb::bytes(bytes.data(), bytes.size());
      });
}

Engine build_engine(nb::handle model, const BuildOptions& options, nb::handle message, nb::handle progress) {
  const BuildOptions watched = observed(options, message, progress);
  return with_source(model, [&](const auto& source) { return build(source, watched); });
}

Engine load_engine(nb::handle engine, const LoadOptions& options, nb::handle message, nb::handle progress) {
  const LoadOptions watched = observed(options, message, progress);
  return with_source(engine, [&](const auto& source) { return load(source, watched); });
}

Engine refit_engine(const Engine& engine, nb::handle model, std::vector<Sample> calibrate, nb::handle message,
                    nb::handle progress) {
  const RefitOptions watched = observed(RefitOptions{.calibrate = std::move(calibrate)}, message, progress);
  return with_source(model, [&](const auto& source) { return refit(engine, source, watched); });
}

void bind_functions(nb::module_& module) {
  using nb::arg;
  module.def("build", &build_engine, arg("model"), arg("options"), arg("message"), arg("progress").none());
  module.def("load", &load_engine, arg("engine"), arg("options"), arg("message"), arg("progress").none());
  module.def("refit", &refit_engine, arg("engine"), arg("model"), arg("calibrate"), arg("message"),
             arg("progress").none());
  module.def("gpu_architecture", &gpu_architecture, arg("device") = 0, WithoutGil());
  module.def(
      "diagnose",
      [](const BuildOptions& options) {
        const engine::Diagnosis diagnosis = engine::diagnose(options);
        return std::pair(diagnosis.findings, diagnosis.is_healthy);
      },
      WithoutGil());
  module.def("replay_instructions", &engine::replay_instructions, WithoutGil());
  module.def("version", &version);
  module.def("reference", &run_reference, arg("model"), arg("inputs"));
}

}  // namespace
}  // namespace isobit::python

NB_MODULE(_core, module) {
  // An engine in a global or on a daemon thread is still alive at exit, which is no leak.
  nanobind::set_leak_warnings(false);
  isobit::python::bind_error(module);
  isobit::python::bind_tensors(module);
  isobit::python::bind_plugins(module);
  isobit::python::bind_options(module);
  isobit::python::bind_engine(module);
  isobit::python::bind_functions(module);
  isobit::python::bind_tensorrt(module);
  isobit::python::bind_aten(module);
  isobit::python::bind_llm(module);
  isobit::python::bind_check(module);
  isobit::python::bind_serving(module);
}
