// Loads an engine of the demo's LeNet-5 through the C++ API, and has it read a vertical stroke.
// Usage: classify_cpp ENGINE [TARGET]
#include <algorithm>
#include <iostream>
#include <vector>

#include "isobit/isobit.hpp"

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) throw isobit::Error("pass an engine of lenet5.onnx, and optionally cpu or cuda");
  constexpr std::int64_t kSide = 28;
  std::vector<float> image(kSide * kSide);
  for (std::int64_t row = 4; row < 24; ++row) std::fill_n(&image[row * kSide + 13], 3, 1.0F);
  std::vector<float> scores(10);

  // A strict load compiles nothing, and so needs no NVRTC.
  const isobit::Engine engine = isobit::load(argv[1], {.target = argc == 3 ? argv[2] : "auto", .strict = true});
  isobit::Context context = engine.create_context();
  context.bind("image", {.data = image.data(), .shape = {1, 1, kSide, kSide}});
  context.bind("scores", {.data = scores.data(), .shape = {1, 10}});
  context.enqueue();

  std::cout << "read as " << std::ranges::max_element(scores) - scores.begin() << " on " << engine.target() << '\n';
  for (const float score : scores) std::cout << std::hexfloat << score << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
