// Engines and contexts behind C handles.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <new>

#include "c_api/boundary.hpp"

using namespace isobit;
using namespace isobit::c_api;

namespace {

std::vector<isobit_port> ports_of(const std::vector<TensorInfo>& infos) {
  std::vector<isobit_port> ports;
  ports.reserve(infos.size());
  for (const TensorInfo& info : infos)
    ports.push_back({info.name.c_str(), static_cast<isobit_dtype>(info.dtype), info.shape.size(), info.shape.data()});
  return ports;
}

}  // namespace

struct isobit_engine {
  Engine engine;
  std::vector<isobit_port> inputs = ports_of(engine.inputs()), outputs = ports_of(engine.outputs());
  std::vector<isobit_port> states = ports_of(engine.states());
};

struct isobit_context {
  Context context;
  /// Kept between calls for the sake of its shape's memory.
  Tensor binding{};
  /// The outputs of the latest run that the caller has views of.
  std::map<std::string, Tensor, std::less<>> viewed{};
  /// The same for copies of the state.
  std::map<std::string, Tensor, std::less<>> states{};
};

namespace {

template <class Make>
isobit_error* create_engine(isobit_engine** engine, const Make& make) {
  return guarded([&] {
    required(engine, "engine");
    *engine = new isobit_engine{make()};
  });
}

std::span<const std::byte> span_of(const void* data, std::size_t bytes, std::string_view argument) {
  return {static_cast<const std::byte*>(required(data, argument)), bytes};
}

/// With a zero after it.
char* copy_for_caller(const std::string& text) {
  void* copy = std::malloc(text.size() + 1);
  if (copy == nullptr) throw std::bad_alloc();
  return static_cast<char*>(std::memcpy(copy, text.c_str(), text.size() + 1));
}

isobit_tensor view_of(const Tensor& tensor) {
  return {tensor.data, static_cast<isobit_dtype>(tensor.dtype), static_cast<isobit_memory>(tensor.memory),
          tensor.shape.size(), tensor.shape.data()};
}

const isobit_port* listed(const std::vector<isobit_port>* ports, size_t* count) {
  if (count != nullptr) *count = ports == nullptr ? 0 : ports->size();
  return ports == nullptr ? nullptr : ports->data();
}

}  // namespace

const char* isobit_version() {
  return version().data();
}  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal

isobit_error* isobit_build(const char* path, const isobit_options* options, isobit_engine** engine) {
  return create_engine(engine, [&] { return build(required(path, "path"), for_building(options)); });
}

isobit_error* isobit_build_from_memory(const void* model, size_t bytes, const isobit_options* options,
                                       isobit_engine** engine) {
  return create_engine(engine, [&] { return build(span_of(model, bytes, "model"), for_building(options)); });
}

isobit_error* isobit_load(const char* path, const isobit_options* options, isobit_engine** engine) {
  return create_engine(engine, [&] { return load(required(path, "path"), for_loading(options)); });
}

isobit_error* isobit_load_from_memory(const void* file, size_t bytes, const isobit_options* options,
                                      isobit_engine** engine) {
  return create_engine(engine, [&] { return load(span_of(file, bytes, "file"), for_loading(options)); });
}

void isobit_engine_destroy(isobit_engine* engine) { delete engine; }

isobit_error* isobit_engine_save(const isobit_engine* engine, const char* path) {
  return guarded([&] { required(engine, "engine")->engine.save(required(path, "path")); });
}

isobit_error* isobit_engine_serialize(const isobit_engine* engine, void** file, size_t* bytes) {
  return guarded([&] {
    required(file, "file");
    required(bytes, "bytes");
    const std::string serialized = required(engine, "engine")->engine.serialize();
    *file = copy_for_caller(serialized);
    *bytes = serialized.size();
  });
}

isobit_error* isobit_engine_describe(const isobit_engine* engine, char** json) {
  return guarded([&] {
    required(json, "json");
    *json = copy_for_caller(required(engine, "engine")->engine.describe());
  });
}

const isobit_port* isobit_engine_inputs(const isobit_engine* engine, size_t* count) {
  return listed(engine == nullptr ? nullptr : &engine->inputs, count);
}

const isobit_port* isobit_engine_outputs(const isobit_engine* engine, size_t* count) {
  return listed(engine == nullptr ? nullptr : &engine->outputs, count);
}

const isobit_port* isobit_engine_states(const isobit_engine* engine, size_t* count) {
  return listed(engine == nullptr ? nullptr : &engine->states, count);
}

const char* isobit_engine_target(const isobit_engine* engine) {
  return engine == nullptr ? nullptr : engine->engine.target().c_str();
}

const char* isobit_engine_arithmetic(const isobit_engine* engine) {
  return engine == nullptr ? nullptr : engine->engine.arithmetic().c_str();
}

const char* isobit_engine_fingerprint(const isobit_engine* engine) {
  return engine == nullptr ? nullptr : engine->engine.fingerprint().c_str();
}

isobit_error* isobit_context_create(const isobit_engine* engine, isobit_context** context) {
  return guarded([&] {
    required(context, "context");
    *context = new isobit_context{required(engine, "engine")->engine.create_context()};
  });
}

void isobit_context_destroy(isobit_context* context) { delete context; }

isobit_error* isobit_context_bind(isobit_context* context, const char* name, const isobit_tensor* tensor) {
  return guarded([&] {
    assign(required(context, "context")->binding, tensor);
    context->context.bind(required(name, "name"), context->binding);
  });
}

isobit_error* isobit_context_bind_output(isobit_context* context, const char* name, const isobit_tensor* tensor) {
  return guarded([&] {
    assign(required(context, "context")->binding, tensor);
    context->context.bind_output(required(name, "name"), context->binding);
  });
}

isobit_error* isobit_context_unbind(isobit_context* context) {
  return guarded([&] { required(context, "context")->context.unbind(); });
}

isobit_error* isobit_context_set_seeds(isobit_context* context, const uint64_t* seeds, size_t count) {
  return guarded([&] { required(context, "context")->context.set_seeds({required(seeds, "seeds"), count}); });
}

isobit_error* isobit_context_output_shape(isobit_context* context, const char* name, size_t rank, int64_t* shape) {
  return guarded([&] {
    const std::vector<std::int64_t> sizes = required(context, "context")->context.output_shape(required(name, "name"));
    if (sizes.size() != rank) fail("output '{}' has {} axes, and rank is {}. Pass its rank.", name, sizes.size(), rank);
    if (rank != 0) std::ranges::copy(sizes, required(shape, "shape"));
  });
}

isobit_error* isobit_context_enqueue(isobit_context* context, void* stream) {
  return guarded([&] {
    required(context, "context")->viewed.clear();
    context->context.enqueue(stream);
  });
}

isobit_error* isobit_context_synchronize(isobit_context* context) {
  return guarded([&] { required(context, "context")->context.synchronize(); });
}

isobit_error* isobit_context_output(isobit_context* context, const char* name, isobit_tensor* tensor) {
  return guarded([&] {
    required(tensor, "tensor");
    Tensor output = required(context, "context")->context.output(required(name, "name"));
    *tensor = view_of(context->viewed.try_emplace(name, std::move(output)).first->second);
  });
}

isobit_error* isobit_context_reset(isobit_context* context) {
  return guarded([&] { required(context, "context")->context.reset(); });
}

isobit_error* isobit_context_read_state(isobit_context* context, const char* name, isobit_tensor* tensor) {
  return guarded([&] {
    required(tensor, "tensor");
    Tensor copy = required(context, "context")->context.read_state(required(name, "name"));
    *tensor = view_of(context->states[name] = std::move(copy));
  });
}

isobit_error* isobit_context_write_state(isobit_context* context, const char* name, const isobit_tensor* tensor) {
  return guarded([&] {
    assign(required(context, "context")->binding, tensor);
    context->context.write_state(required(name, "name"), context->binding);
  });
}

isobit_error* isobit_context_copy_state(isobit_context* context, const isobit_context* source) {
  return guarded([&] { required(context, "context")->context.copy_state(required(source, "source")->context); });
}
