// Hopper's ex2.approx.ftz.f32, and the same bits on a CPU. The table was fitted to an H100's results for all 2^23
// fractions, and gives each of them exactly.
#pragma once

#include "math/ieee.hpp"

namespace isobit::math {

#if ISOBIT_GPU_ARCH

ISOBIT_FN float hopper_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#else

namespace detail {

// One parabola for each 64th of the unit interval.
struct Parabola {
  i32 constant, linear, quadratic;
};

ISOBIT_TABLE Parabola hopper_exp2_parabolas[64] = {
    {3, 22713, 494},        {365386, 22960, 501},   {734750, 23210, 506},   {1108133, 23463, 511},
    {1485586, 23718, 518},  {1867145, 23977, 521},  {2252860, 24238, 527},  {2642777, 24502, 532},
    {3036940, 24768, 541},  {3435393, 25038, 546},  {3838184, 25311, 551},  {4245365, 25586, 559},
    {4656977, 25865, 564},  {5073072, 26147, 568},  {5493699, 26431, 577},  {5918905, 26719, 583},
    {6348741, 27010, 589},  {6783258, 27304, 596},  {7222505, 27602, 600},  {7666538, 27902, 609},
    {8115404, 28206, 615},  {8569160, 28513, 622},  {9027854, 28824, 627},  {9491545, 29138, 633},
    {9960285, 29455, 641},  {10434129, 29776, 647}, {10913133, 30100, 655}, {11397354, 30428, 661},
    {11886846, 30759, 670}, {12381669, 31094, 677}, {12881882, 31432, 686}, {13387539, 31775, 691},
    {13898703, 32121, 699}, {14415435, 32471, 705}, {14937793, 32824, 715}, {15465837, 33182, 721},
    {15999633, 33543, 730}, {16539242, 33908, 739}, {17084727, 34277, 748}, {17636150, 34651, 753},
    {18193579, 35028, 763}, {18757078, 35409, 773}, {19326714, 35795, 779}, {19902551, 36185, 787},
    {20484659, 36579, 796}, {21073106, 36977, 806}, {21667961, 37380, 813}, {22269293, 37787, 822},
    {22877175, 38198, 833}, {23491674, 38614, 842}, {24112865, 39035, 849}, {24740822, 39460, 858},
    {25375616, 39889, 870}, {26017322, 40324, 877}, {26666015, 40763, 887}, {27321773, 41207, 896},
    {27984672, 41655, 909}, {28654788, 42109, 917}, {29332202, 42568, 925}, {30016992, 43031, 938},
    {30709240, 43500, 946}, {31409026, 43973, 959}, {32116431, 44452, 969}, {32831540, 44936, 980}};

// The square of 17 bits over 2^19, without the partial products that lie below that.
ISOBIT_FN i64 truncated_square(i64 x) {
  i64 square = 0;
  for (int bit = 10; bit < 17; ++bit) {
    const i64 lower = x & ((i64(1) << bit) - 1);
    square += (x >> bit & 1) * ((lower << (bit + 1) >> 19) + (i64(1) << 2 * bit >> 19));
  }
  return square;
}

}  // namespace detail

ISOBIT_FN float hopper_exp2(float x) {
  if (is_nan(x)) return x;
  if (x < -126.0f) return 0.0f;
  if (x >= 128.0f) return float_from_bits(0x7f800000);
  constexpr i32 fraction_mask = (1 << 23) - 1;
  // The argument is cut to 23 fraction bits. A negative one with a fraction is complemented rather than negated.
  i32 fixed = i32(x * 0x1p23f);
  if (fixed < 0 && (fixed & fraction_mask) != 0) --fixed;
  const detail::Parabola& parabola = detail::hopper_exp2_parabolas[fixed >> 17 & 63];
  const i64 rest = fixed & 0x1ffff;
  const i64 sum = i64(parabola.constant) * 8192 + 6114 + parabola.linear * rest +
                  parabola.quadratic * detail::truncated_square(rest);
  return float_from_bits(u32(0x3f800000 + (fixed & ~fraction_mask) + (sum >> 15)));
}

#endif

}  // namespace isobit::math
