// Loads an engine of the demo's LeNet-5 through the C API, and has it read a vertical stroke.
// Usage: classify_c ENGINE [TARGET]
#include <stdio.h>
#include <stdlib.h>

#include "isobit/isobit.h"

enum { kSide = 28, kDigits = 10 };

static void check(isobit_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "error: %s\n", isobit_error_message(error));
  isobit_error_destroy(error);
  exit(2);
}

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    fputs("error: pass an engine of lenet5.onnx, and optionally cpu or cuda\n", stderr);
    return 2;
  }
  float image[kSide][kSide] = {{0}};
  for (int row = 4; row < 24; ++row) image[row][13] = image[row][14] = image[row][15] = 1;
  float scores[kDigits];

  // A strict load compiles nothing, and so needs no NVRTC.
  isobit_options* options = NULL;
  isobit_engine* engine = NULL;
  check(isobit_options_create(&options));
  check(isobit_options_set(options, "target", argc == 3 ? argv[2] : "auto"));
  check(isobit_options_set(options, "strict", "true"));
  check(isobit_load(argv[1], options, &engine));
  isobit_options_destroy(options);

  const int64_t image_shape[] = {1, 1, kSide, kSide};
  const int64_t scores_shape[] = {1, kDigits};
  isobit_context* context = NULL;
  check(isobit_context_create(engine, &context));
  check(isobit_context_bind(context, "image", &(isobit_tensor){image, ISOBIT_FLOAT32, ISOBIT_HOST, 4, image_shape}));
  check(isobit_context_bind(context, "scores", &(isobit_tensor){scores, ISOBIT_FLOAT32, ISOBIT_HOST, 2, scores_shape}));
  check(isobit_context_enqueue(context, NULL));

  int best = 0;
  for (int digit = 1; digit < kDigits; ++digit) best = scores[digit] > scores[best] ? digit : best;
  printf("read as %d on %s\n", best, isobit_engine_target(engine));
  for (int digit = 0; digit < kDigits; ++digit) printf("%a\n", scores[digit]);
  isobit_context_destroy(context);
  isobit_engine_destroy(engine);
  return 0;
}
