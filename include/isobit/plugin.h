// The C interface of plugins: operators that isobit does not implement itself. A plugin links against nothing of
// isobit's. docs/plugins.md is the manual, and examples/plugin a complete library.
#ifndef ISOBIT_PLUGIN_H
#define ISOBIT_PLUGIN_H

#include "isobit/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/// Rises whenever a struct of this file changes. isobit refuses a plugin of an interface that it does not know.
#define ISOBIT_PLUGIN_INTERFACE 1

typedef enum isobit_attribute_kind {
  ISOBIT_INTEGERS,
  ISOBIT_REALS,
  ISOBIT_STRINGS,
  ISOBIT_TENSOR
} isobit_attribute_kind;

/// A string of bytes, which may hold zeros. One more zero follows them.
typedef struct isobit_string {
  const char* data;
  size_t size;
} isobit_string;

/// An attribute of a node. A single number or string is a list of one. Only the member that `kind` names is set.
typedef struct isobit_attribute {
  const char* name;
  isobit_attribute_kind kind;
  size_t count;
  const int64_t* integers;
  const double* reals;
  const isobit_string* strings;
  /// In host memory.
  isobit_tensor tensor;
} isobit_attribute;

/// Stands for a size that may vary between runs. It is valid within one isobit_inference.
typedef struct isobit_size {
  size_t id;
} isobit_size;

typedef enum isobit_size_operation {
  ISOBIT_SIZE_ADD,
  ISOBIT_SIZE_SUBTRACT,
  ISOBIT_SIZE_MULTIPLY,
  /// Rounds down. The divisor must be positive.
  ISOBIT_SIZE_DIVIDE,
  ISOBIT_SIZE_MIN,
  ISOBIT_SIZE_MAX
} isobit_size_operation;

typedef struct isobit_type {
  isobit_dtype dtype;
  size_t rank;
  const isobit_size* shape;
} isobit_type;

/// The question what a node's outputs are, and the means to answer it. A mistake in the use of its functions fails the
/// build once the plugin has returned.
typedef struct isobit_inference isobit_inference;
struct isobit_inference {
  size_t input_count;
  const isobit_type* inputs;
  size_t attribute_count;
  const isobit_attribute* attributes;

  isobit_size (*constant)(isobit_inference* inference, int64_t value);
  isobit_size (*combine)(isobit_inference* inference, isobit_size_operation operation, isobit_size a, isobit_size b);
  /// The value of a size, or -1 if it varies.
  int64_t (*value)(isobit_inference* inference, isobit_size size);
  /// Declares the next output. The shape is copied.
  void (*add_output)(isobit_inference* inference, isobit_type type);
};

/// One run of a node. The plugin fills every output and changes no input. Tensors may be empty, do not overlap an
/// output, and are aligned to their element only. Nothing here outlives the work that the call puts on `stream`.
typedef struct isobit_invocation {
  size_t input_count;
  const isobit_tensor* inputs;
  size_t output_count;
  const isobit_tensor* outputs;
  size_t attribute_count;
  const isobit_attribute* attributes;
  /// A CUstream or cudaStream_t of the current context. It may be under capture.
  void* stream;
} isobit_invocation;

/// Each function returns null, or else a message that is valid until the thread calls the plugin again. Several threads
/// may call them at once.
typedef struct isobit_plugin {
  /// ISOBIT_PLUGIN_INTERFACE
  uint32_t interface_version;
  /// "domain::Operator", as in the ONNX node.
  const char* name;
  /// It enters the fingerprint, and must change whenever the results do.
  const char* version;
  /// The first argument of the functions below.
  void* self;
  const char* (*outputs)(void* self, isobit_inference* inference);
  /// Either may be null. `cuda` only queues work on the stream: it neither waits nor allocates.
  const char* (*cpu)(void* self, const isobit_invocation* call);
  const char* (*cuda)(void* self, const isobit_invocation* call);
} isobit_plugin;

/// What a library of plugins defines: a list that ends with null, and that lives as long as the library.
__attribute__((visibility("default"))) const isobit_plugin* const* isobit_plugins(void);

#ifdef __cplusplus
}
#endif

#endif
