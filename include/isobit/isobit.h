// isobit's C API: build an engine from a model, save and load it, and run it.
//
// Errors. A function that can fail returns an isobit_error*, which is NULL on success and is otherwise the caller's
// to destroy. It then leaves its results untouched, and every handle usable. No C++ exception leaves a function.
//
// Ownership. Each handle is destroyed once, in any order: a context keeps what it needs of its engine. Destroying NULL
// does nothing. No function keeps a pointer that it is given, unless it says so. Strings are UTF-8, ending in a zero.
//
// Threads. A handle that a function takes as const may be in use by any number of threads at once, so an engine is
// shared freely. Any other is for one thread at a time, though not always the same one.
#ifndef ISOBIT_ISOBIT_H
#define ISOBIT_ISOBIT_H

#include "isobit/tensor.h"

#define ISOBIT_C_API __attribute__((visibility("default")))
#define ISOBIT_C_RESULT ISOBIT_C_API __attribute__((warn_unused_result)) isobit_error*

#ifdef __cplusplus
extern "C" {
#endif

typedef struct isobit_error isobit_error;
typedef struct isobit_options isobit_options;
typedef struct isobit_engine isobit_engine;
typedef struct isobit_context isobit_context;
struct isobit_plugin;

/// Such as "0.1.0". It is never freed.
ISOBIT_C_API const char* isobit_version(void);

// Errors

/// Names the node, input or file at fault, and the remedy. It lives as long as the error.
ISOBIT_C_API const char* isobit_error_message(const isobit_error* error);
ISOBIT_C_API void isobit_error_destroy(isobit_error* error);

// Options for building and loading

typedef enum isobit_severity { ISOBIT_DETAIL, ISOBIT_NOTE, ISOBIT_WARNING } isobit_severity;
/// Both are called on the thread that builds or loads, and their strings live until they return.
typedef void (*isobit_message_callback)(void* user, isobit_severity severity, const char* text);
/// Any result but 0 ends the build with an error.
typedef int (*isobit_progress_callback)(void* user, const char* stage, int done, int total);

ISOBIT_C_RESULT isobit_options_create(isobit_options** options);
ISOBIT_C_API void isobit_options_destroy(isobit_options* options);

/// Sets an option by the name that it has in C++ and Python. Numbers are decimal, and switches "true" or "false".
///
///   building and loading: target, arithmetic, cache, use_cache, device, threads, nvrtc*, plugins* (a shared library)
///   building only:        precision, quantize, emulate, tune, schedule_seed, workspace, engine_cache_size,
///                         all_outputs, check_indices, outputs*, keep_fp32*, overridable*, state* ("input=output")
///   loading only:         strict
///
/// Those with a star are lists, to which each call adds a value. An option for one of the two fails in the other.
ISOBIT_C_RESULT isobit_options_set(isobit_options* options, const char* name, const char* value);
/// The shapes that an input may take in a profile. Profiles are numbered from 0, without gaps.
ISOBIT_C_RESULT isobit_options_set_shapes(isobit_options* options, size_t profile, const char* input, size_t rank,
                                          const int64_t* min, const int64_t* opt, const int64_t* max);
/// Copies an input of a calibration sample from host memory. Samples are numbered from 0, without gaps.
ISOBIT_C_RESULT isobit_options_set_sample(isobit_options* options, size_t sample, const char* input,
                                          const isobit_tensor* tensor);
/// A plugin of this program; see isobit/plugin.h. Its functions and its `self` must outlive the engines that use it.
ISOBIT_C_RESULT isobit_options_add_plugin(isobit_options* options, const struct isobit_plugin* plugin);
/// Keeps all three, and passes `user` on. Either callback may be NULL. No engine calls them later.
ISOBIT_C_RESULT isobit_options_set_callbacks(isobit_options* options, isobit_message_callback message,
                                             isobit_progress_callback progress, void* user);

// Engines
//
// `options` may be NULL for the defaults. On a GPU an engine lives in the CUDA context that is current when it is built
// or loaded, or else in the primary one.

/// Compiles a model. One in memory cannot have external data.
ISOBIT_C_RESULT isobit_build(const char* path, const isobit_options* options, isobit_engine** engine);
ISOBIT_C_RESULT isobit_build_from_memory(const void* model, size_t bytes, const isobit_options* options,
                                         isobit_engine** engine);
/// Opens a saved engine. It holds GPU code: trust it as you would a program.
ISOBIT_C_RESULT isobit_load(const char* path, const isobit_options* options, isobit_engine** engine);
ISOBIT_C_RESULT isobit_load_from_memory(const void* file, size_t bytes, const isobit_options* options,
                                        isobit_engine** engine);
ISOBIT_C_API void isobit_engine_destroy(isobit_engine* engine);

/// Writes the engine file atomically.
ISOBIT_C_RESULT isobit_engine_save(const isobit_engine* engine, const char* path);
/// The engine file in memory, for the caller to pass to free().
ISOBIT_C_RESULT isobit_engine_serialize(const isobit_engine* engine, void** file, size_t* bytes);
/// JSON, for the caller to pass to free(): inputs, outputs, profiles, kernels and the memory plan.
ISOBIT_C_RESULT isobit_engine_describe(const isobit_engine* engine, char** json);

/// An input or an output.
typedef struct isobit_port {
  const char* name;
  isobit_dtype dtype;
  size_t rank;
  /// -1 where a size varies between runs.
  const int64_t* shape;
} isobit_port;

// What these six return lives as long as the handle. For a NULL engine it is NULL, and the count is 0.
ISOBIT_C_API const isobit_port* isobit_engine_inputs(const isobit_engine* engine, size_t* count);
ISOBIT_C_API const isobit_port* isobit_engine_outputs(const isobit_engine* engine, size_t* count);
/// The tensors that a context keeps between runs, by the names of their inputs.
ISOBIT_C_API const isobit_port* isobit_engine_states(const isobit_engine* engine, size_t* count);
/// "cpu", or the GPU architecture, such as "sm_90".
ISOBIT_C_API const char* isobit_engine_target(const isobit_engine* engine);
ISOBIT_C_API const char* isobit_engine_arithmetic(const isobit_engine* engine);
/// Engines with equal fingerprints give equal bits for the model's outputs.
ISOBIT_C_API const char* isobit_engine_fingerprint(const isobit_engine* engine);

// Contexts: the memory and the bindings for one run at a time

ISOBIT_C_RESULT isobit_context_create(const isobit_engine* engine, isobit_context** context);
/// Work that is still queued must be waited for first.
ISOBIT_C_API void isobit_context_destroy(isobit_context* context);

/// Attaches an input or an output, and keeps `tensor->data` until it is bound again.
/// Outputs must not overlap other bound tensors. A GPU engine takes host and device memory; a CPU engine host memory.
/// A state that is bound is kept in that tensor instead of in the context, and runs write it.
ISOBIT_C_RESULT isobit_context_bind(isobit_context* context, const char* name, const isobit_tensor* tensor);
/// The same for an output only. A name that an input and an output share means the input to isobit_context_bind.
ISOBIT_C_RESULT isobit_context_bind_output(isobit_context* context, const char* name, const isobit_tensor* tensor);
/// Detaches every tensor.
ISOBIT_C_RESULT isobit_context_unbind(isobit_context* context);
/// For the random operators of later runs: one seed, from which each sample gets its own, or one for each sample.
/// At first the seed is 0. On a GPU, the first run with other seeds waits for its stream, so it cannot be captured.
ISOBIT_C_RESULT isobit_context_set_seeds(isobit_context* context, const uint64_t* seeds, size_t count);
/// Writes an output's sizes for the bound inputs, or upper bounds where they depend on values. `rank` is the room in
/// `shape`, and must be the output's.
ISOBIT_C_RESULT isobit_context_output_shape(isobit_context* context, const char* name, size_t rank, int64_t* shape);

/// Runs the engine. If every input and output is bound to device memory, the work is only queued on `stream`, a
/// CUstream or cudaStream_t; otherwise it is complete on return. An output that is not bound gets host memory.
/// If `stream` is being captured, the engine must outlive the graph.
ISOBIT_C_RESULT isobit_context_enqueue(isobit_context* context, void* stream);
/// Waits for the stream of the latest run.
ISOBIT_C_RESULT isobit_context_synchronize(isobit_context* context);
/// An output of the latest run, with its real shape. The view is valid until the context runs again or is destroyed.
ISOBIT_C_RESULT isobit_context_output(isobit_context* context, const char* name, isobit_tensor* tensor);

/// Returns the context's own state to zeros, as at first.
ISOBIT_C_RESULT isobit_context_reset(isobit_context* context);
/// A copy of a state in host memory. The view is valid until that state is read again or the context is destroyed.
ISOBIT_C_RESULT isobit_context_read_state(isobit_context* context, const char* name, isobit_tensor* tensor);
/// Copies `tensor`, whose shape the state takes.
ISOBIT_C_RESULT isobit_context_write_state(isobit_context* context, const char* name, const isobit_tensor* tensor);
/// Copies all the state that another context of the same engine keeps.
ISOBIT_C_RESULT isobit_context_copy_state(isobit_context* context, const isobit_context* source);

#ifdef __cplusplus
}
#endif

#undef ISOBIT_C_RESULT
#undef ISOBIT_C_API

#endif
