// Builds the demo's LeNet-5 through the C++ API and has it read a vertical stroke.
// Usage: classify examples/lenet5/lenet5.onnx
#include <algorithm>
#include <iostream>
#include <vector>

#include "isobit/isobit.hpp"

int main(int argc, char** argv) try {
  if (argc != 2) throw isobit::Error("pass the path of lenet5.onnx");
  constexpr std::int64_t kSide = 28;
  std::vector<float> image(kSide * kSide);
  for (std::int64_t row = 4; row < 24; ++row) std::fill_n(&image[row * kSide + 13], 3, 1.0F);
  std::vector<float> scores(10);

  const isobit::Engine engine = isobit::build(argv[1], {.precision = isobit::Precision::fp16, .use_cache = false});
  isobit::Context context = engine.create_context();
  context.bind("image", {.data = image.data(), .shape = {1, 1, kSide, kSide}});
  context.bind("scores", {.data = scores.data(), .shape = {1, 10}});
  context.enqueue();

  std::cout << "read as " << std::ranges::max_element(scores) - scores.begin() << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
