// The fast Fourier transform in float64: by radix 2 if the length is a power of 2, and otherwise as Bluestein's
// convolution with a chirp, whose length is one.
//
// `each(count, step)` calls step(i) for every i below `count`, in any order or side by side, and returns when all are
// done.
#pragma once

#include "math/ops.hpp"

namespace isobit::math {

struct alignas(16) Complex {
  double real, imaginary;
};

// For each element of a row: the most that the tables take, and the most that the row does while it is transformed.
constexpr int kFourierTablesPerElement = 7, kFourierWorkPerElement = 4;

struct Fourier {
  i64 length;
  // The transforms by radix 2 have `size` elements, which is 2 to the power of `levels`.
  int levels;
  i64 size;
  // size / 2 roots of unity; for a convolution also the chirp, and the transform of its conjugate.
  Complex *roots, *chirp, *filter;
};

ISOBIT_FN int fourier_levels(i64 length) {
  const i64 least = (length & (length - 1)) == 0 ? length : 2 * length - 1;
  int levels = 0;
  while (i64(1) << levels < least) ++levels;
  return levels;
}

ISOBIT_FN Fourier fourier_of(i64 length, Complex* tables) {
  const int levels = fourier_levels(length);
  const i64 size = i64(1) << levels;
  return {length, levels, size, tables, tables + size / 2, tables + size / 2 + length};
}

namespace detail {

ISOBIT_FN Complex plus(Complex a, Complex b) { return {a.real + b.real, a.imaginary + b.imaginary}; }
ISOBIT_FN Complex minus(Complex a, Complex b) { return {a.real - b.real, a.imaginary - b.imaginary}; }
ISOBIT_FN Complex times(Complex a, Complex b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}
ISOBIT_FN Complex conjugate(Complex a) { return {a.real, -a.imaginary}; }

// exp(-2πi step / steps), for a step below `steps`. Quarter turns are exact.
ISOBIT_FN Complex root_of_unity(i64 step, i64 steps) {
  const i64 quarter = 4 * step / steps;
  const double angle = 1.5707963267948966 * (double(4 * step - quarter * steps) / double(steps));
  const double c = math::cos(angle), s = math::sin(angle);
  return quarter == 0 ? Complex{c, -s} : quarter == 1 ? Complex{-s, -c} : quarter == 2 ? Complex{-c, s} : Complex{s, c};
}

ISOBIT_FN i64 with_bits_reversed(i64 position, int bits) {
  u64 x = u64(position);
  x = (x >> 1 & 0x5555555555555555) | (x & 0x5555555555555555) << 1;
  x = (x >> 2 & 0x3333333333333333) | (x & 0x3333333333333333) << 2;
  x = (x >> 4 & 0x0f0f0f0f0f0f0f0f) | (x & 0x0f0f0f0f0f0f0f0f) << 4;
  x = (x >> 8 & 0x00ff00ff00ff00ff) | (x & 0x00ff00ff00ff00ff) << 8;
  x = (x >> 16 & 0x0000ffff0000ffff) | (x & 0x0000ffff0000ffff) << 16;
  return i64((x >> 32 | x << 32) >> 1 >> (63 - bits));
}

// Transforms rows in place. The bits of the positions are reversed in the result if `kScrambles`, and otherwise in x.
template <bool kScrambles, class Each>
ISOBIT_FN void butterflies(const Fourier& fourier, Complex* x, i64 rows, const Each& each) {
  for (int turn = 0; turn < fourier.levels; ++turn) {
    const int level = kScrambles ? fourier.levels - 1 - turn : turn, coarseness = fourier.levels - 1 - level;
    const i64 half = i64(1) << level;
    const Complex* roots = fourier.roots;
    each(rows * fourier.size / 2, [=](i64 i) {
      const i64 within = i & (half - 1);
      Complex* pair = x + (2 * i - within);
      const Complex root = roots[within << coarseness];
      const Complex a = pair[0], b = kScrambles ? pair[half] : times(pair[half], root);
      pair[0] = plus(a, b);
      pair[half] = kScrambles ? times(minus(a, b), root) : minus(a, b);
    });
  }
}

}  // namespace detail

template <class Each>
ISOBIT_FN void fill_tables(const Fourier& fourier, const Each& each) {
  const i64 length = fourier.length, size = fourier.size;
  each(size / 2, [&](i64 i) { fourier.roots[i] = detail::root_of_unity(i, size); });
  if (size == length) return;
  each(length, [&](i64 i) { fourier.chirp[i] = detail::root_of_unity(i * i % (2 * length), 2 * length); });
  each(size, [&](i64 i) {
    const i64 distance = min(i, size - i);
    fourier.filter[i] = distance < length ? detail::conjugate(fourier.chirp[distance]) : Complex{0, 0};
  });
  detail::butterflies<true>(fourier, fourier.filter, 1, each);
}

// From x[rows, 1 or 2, length] to result[rows, 2, length]. `work` has room for rows × size elements.
template <class Each>
ISOBIT_FN void transform(const Fourier& fourier, const double* x, bool is_complex, bool inverse, i64 rows,
                         Complex* work, double* result, const Each& each) {
  using namespace detail;
  const i64 length = fourier.length, size = fourier.size;
  const int levels = fourier.levels;
  // The inverse is the conjugate of the conjugate's transform.
  const double sign = inverse ? -1 : 1;
  const auto element = [=](i64 row, i64 at) {
    return is_complex ? Complex{x[2 * row * length + at], sign * x[(2 * row + 1) * length + at]}
                      : Complex{x[row * length + at], 0};
  };
  if (size == length) {
    each(rows * size, [&](i64 i) { work[i] = element(i >> levels, with_bits_reversed(i & (size - 1), levels)); });
  } else {
    each(rows * size, [&](i64 i) {
      const i64 at = i & (size - 1);
      work[i] = at < length ? times(element(i >> levels, at), fourier.chirp[at]) : Complex{0, 0};
    });
    butterflies<true>(fourier, work, rows, each);
    each(rows * size, [&](i64 i) { work[i] = conjugate(times(work[i], fourier.filter[i & (size - 1)])); });
  }
  butterflies<false>(fourier, work, rows, each);
  const double scale = 1 / double(size);
  each(rows * size, [&](i64 i) {
    const i64 row = i >> levels, at = i & (size - 1);
    if (at >= length) return;
    const Complex y =
        size == length ? work[i] : times({work[i].real * scale, work[i].imaginary * -scale}, fourier.chirp[at]);
    // Like other sums, it gives +0 rather than -0.
    result[2 * row * length + at] = y.real + 0.0;
    result[(2 * row + 1) * length + at] = sign * y.imaginary + 0.0;
  });
}

}  // namespace isobit::math
