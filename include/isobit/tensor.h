// Tensors as the C API and plugins see them.
#ifndef ISOBIT_TENSOR_H
#define ISOBIT_TENSOR_H

#include <stddef.h>
#include <stdint.h>

/// The numbers of isobit::DType.
typedef enum isobit_dtype {
  ISOBIT_FLOAT32,
  ISOBIT_FLOAT16,
  ISOBIT_BFLOAT16,
  ISOBIT_FLOAT64,
  ISOBIT_INT8,
  ISOBIT_INT16,
  ISOBIT_INT32,
  ISOBIT_INT64,
  ISOBIT_UINT8,
  ISOBIT_UINT16,
  ISOBIT_UINT32,
  ISOBIT_UINT64,
  ISOBIT_BOOL
} isobit_dtype;

typedef enum isobit_memory { ISOBIT_HOST, ISOBIT_CUDA } isobit_memory;

/// A view of a dense row-major array. It owns neither its elements nor its shape.
typedef struct isobit_tensor {
  void* data;
  isobit_dtype dtype;
  isobit_memory memory;
  size_t rank;
  const int64_t* shape;
} isobit_tensor;

#endif
