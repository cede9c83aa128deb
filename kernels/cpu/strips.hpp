// Elementwise loops over tiles that fit the first-level cache. They are plain loops, written to vectorise.
#pragma once

#include <type_traits>

#include "cpu/activations.hpp"
#include "cpu/branchless.hpp"
#include "cpu/halves.hpp"
#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

using ir::Fn;

template <class T>
ISOBIT_FN const T* row_of(const Rows& rows, std::int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

/// `Function` takes a First and then up to two T.
template <class Function, int kArity, class T, class First = T>
void map_loop(void* result, const Rows* operands, std::int64_t rows, std::int64_t columns) {
  const auto call = [](auto... x) __attribute__((always_inline)) { return Function{}(x...); };
  bool dense = true;
  for (int i = 0; i < kArity; ++i) dense = dense && operands[i].stride == columns;
  if (dense) {
    columns *= rows;
    rows = 1;
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto* a = row_of<First>(operands[0], row);
    const auto* b = row_of<T>(operands[kArity > 1 ? 1 : 0], row);
    const auto* c = row_of<T>(operands[kArity - 1], row);
    const auto at = [&](std::int64_t i) __attribute__((always_inline)) {
      if constexpr (kArity == 1) {
        return call(a[i]);
      } else if constexpr (kArity == 2) {
        return call(a[i], b[i]);
      } else {
        return call(a[i], b[i], c[i]);
      }
    };
    auto* out = static_cast<decltype(at(0))*>(result) + row * columns;
#pragma GCC ivdep
    for (std::int64_t i = 0; i < columns; ++i) out[i] = at(i);
  }
}

#define ISOBIT_LOOP(operands, expression)                                                      \
  {                                                                                            \
    const auto function = [](auto... x) __attribute__((always_inline)) { return expression; }; \
    return map_loop<decltype(function), operands, T>;                                          \
  }
#define ISOBIT_CASE(name) \
  case Fn::name: ISOBIT_LOOP(ir::arity(Fn::name), math::name(x...))
#define ISOBIT_COARSE_CASE(name) \
  case Fn::name: ISOBIT_LOOP(1, math::coarse::name(x...))
#define ISOBIT_PREDICATE_CASE(name) \
  case Fn::name: ISOBIT_LOOP(ir::arity(Fn::name), Flag::from(math::name(x...)))

inline void round_to_f16_loop(void* result, const Rows* operands, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto* in = row_of<float>(operands[0], row);
    float* out = static_cast<float*>(result) + row * columns;
    i64 i = 0;
    for (; i + kLanes <= columns; i += kLanes) store(out + i, from_f16(nearest_f16(load(in + i))));
    const Part last(columns - i);
    if (i < columns) last.store(out + i, from_f16(nearest_f16(last.load(in + i))));
  }
}

/// A bool's value is a float32, so that a comparison of floats fills one vector and not two.
struct Flag {
  using Stored = math::u8;
  using Value = float;
  ISOBIT_FN Value decode(Stored x) { return x != 0 ? 1 : 0; }
  ISOBIT_FN Stored encode(Value x) { return static_cast<Stored>(static_cast<int>(x)); }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return x != 0 ? 1 : 0;
  }
};

/// For the functions of branchless.hpp. A stretch with an unusual operand takes the library's form.
template <class Function, int kArity, class T>
void mostly_usual_loop(void* result, const Rows* operands, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kStretch = 256;
  if (operands[0].stride == columns && operands[kArity - 1].stride == columns) {
    columns *= rows;
    rows = 1;
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    const T *a = row_of<T>(operands[0], row), *b = row_of<T>(operands[kArity - 1], row);
    T* out = static_cast<T*>(result) + row * columns;
#define ISOBIT_AT(name, i)               \
  [&]() __attribute__((always_inline)) { \
    if constexpr (kArity == 1)           \
      return Function::name(a[i]);       \
    else                                 \
      return Function::name(a[i], b[i]); \
  }()
    for (std::int64_t first = 0; first < columns; first += kStretch) {
      const std::int64_t end = first + kStretch < columns ? first + kStretch : columns;
      std::conditional_t<sizeof(T) == 4, int, i64> unusual = 0;
      for (std::int64_t i = first; i < end; ++i) unusual |= !ISOBIT_AT(is_usual, i);
      if (unusual != 0) {
        for (std::int64_t i = first; i < end; ++i) out[i] = ISOBIT_AT(any, i);
      } else {
#pragma GCC ivdep
        for (std::int64_t i = first; i < end; ++i) out[i] = ISOBIT_AT(usual, i);
      }
    }
#undef ISOBIT_AT
  }
}

/// Calls `select` with a value of the element type that `dtype` names.
template <class Select>
auto with_element(DType dtype, Select select) {
  if (dtype == DType::boolean) return select(Flag{});
  int position = 0;
#define ISOBIT_TRY(Element) \
  if (position++ == static_cast<int>(dtype)) return select(math::Element{});
  ISOBIT_ELEMENTS(ISOBIT_TRY)
#undef ISOBIT_TRY
  __builtin_unreachable();
}

/// As To::from. Only AVX-512 converts vectors to 64-bit integers, and through 32 bits it does twice as many at once.
template <class To, class T>
ISOBIT_FN typename To::Value cast_to(T x) {
  using Stored = typename To::Stored;
  if constexpr (std::is_same_v<T, float> && std::is_same_v<typename To::Value, i64> &&
                (sizeof(Stored) < 4 || std::is_same_v<Stored, int>)) {
    constexpr bool kIsSigned = std::is_signed_v<Stored>;
    constexpr i64 kEnd = i64{1} << (8 * sizeof(Stored) - (kIsSigned ? 1 : 0));
    constexpr float kLeast = kIsSigned ? -kEnd : 0;
    const float fitting = x < kEnd ? (x > kLeast ? x : kLeast) : 0;
    return x >= kEnd ? static_cast<int>(kEnd - 1) : static_cast<int>(fitting);
  } else {
    return To::from(x);
  }
}

template <class T>
MapLoop select_map(Fn fn, DType result) {
  if (fn == Fn::cast && result == DType::f16 && std::is_same_v<T, float>) return round_to_f16_loop;
  if (fn == Fn::cast) return with_element(result, []<class To>(To)->MapLoop ISOBIT_LOOP(1, cast_to<To>(x...)));
  if (fn == Fn::select) {
    // By bits: g++ would otherwise load only the chosen operand, one element at a time.
    const auto pick = [](float condition, T a, T b) {
      using Bits = std::conditional_t<sizeof(T) == 4, math::u32, math::u64>;
      const auto mask = static_cast<Bits>(condition == 0 ? -1LL : 0LL);
      return __builtin_bit_cast(T, (__builtin_bit_cast(Bits, a) & ~mask) | (__builtin_bit_cast(Bits, b) & mask));
    };
    return map_loop<decltype(pick), 3, T, float>;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (result == DType::f16 || result == DType::bf16) {
      switch (fn) {
        ISOBIT_COARSE_FUNCTIONS(ISOBIT_COARSE_CASE)
        default: break;
      }
    }
    if (const MapLoop loop = select_activation(fn)) return loop;
    if (fn == Fn::pow) return mostly_usual_loop<Power, 2, T>;
  }
  if constexpr (std::is_same_v<T, i64>) {
    if (fn == Fn::div) return mostly_usual_loop<Division<false>, 2, T>;
    if (fn == Fn::rem) return mostly_usual_loop<Division<true>, 2, T>;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (fn == Fn::sin) return mostly_usual_loop<Sinusoid<T, 0>, 1, T>;
    if (fn == Fn::cos) return mostly_usual_loop<Sinusoid<T, 1>, 1, T>;
    switch (fn) {
      ISOBIT_COARSE_FUNCTIONS(ISOBIT_CASE)
      ISOBIT_FLOAT_FUNCTIONS(ISOBIT_CASE)
      ISOBIT_PREDICATE_CASE(is_nan)
      default: break;
    }
  } else {
    switch (fn) {
      ISOBIT_BIT_FUNCTIONS(ISOBIT_CASE)
      default: break;
    }
  }
  switch (fn) {
    ISOBIT_UNARY_FUNCTIONS(ISOBIT_CASE)
    ISOBIT_BINARY_FUNCTIONS(ISOBIT_CASE)
    ISOBIT_CASE(fma)
    ISOBIT_COMPARISONS(ISOBIT_PREDICATE_CASE)
    default: return nullptr;
  }
}

/// Logic on bools, and casts of them.
inline MapLoop select_flag_map(Fn fn, DType result) {
  using T = float;
  switch (fn) {
    case Fn::cast:
      return with_element(result,
                          []<class To>(To)->MapLoop ISOBIT_LOOP(1, (typename To::Value(static_cast<int>(x)), ...)));
    case Fn::bit_and: ISOBIT_LOOP(2, (x * ...))
    case Fn::bit_or: return select_map<T>(Fn::max, result);
    case Fn::bit_xor: ISOBIT_LOOP(2, math::abs((x - ...)))
    default: return select_map<T>(fn, result);
  }
}

template <class T>
void spread_loop(void* result, const Rows* operands, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row) {
    const T value = *row_of<T>(operands[0], row);
    T* out = static_cast<T*>(result) + row * columns;
    for (std::int64_t i = 0; i < columns; ++i) out[i] = value;
  }
}

template <int kStep>
ISOBIT_FN Vector load_every(const float* memory) {
  if constexpr (kStep == 1) {
    return load(memory);
  } else {
    return evens(load_every<kStep / 2>(memory), load_every<kStep / 2>(memory + kStep / 2 * kLanes));
  }
}

template <class Element>
void load_loop(void* values, const void* memory, std::int64_t stride, std::int64_t count) {
  auto* __restrict out = static_cast<typename Element::Value*>(values);
  const auto* in = static_cast<const typename Element::Stored*>(memory);
  if (stride == 1) {
    std::int64_t i = 0;
    if constexpr (std::is_same_v<Element, math::F16> || kIsCode<Element>) {
      for (; i + kLanes <= count; i += kLanes) store(out + i, load_as<Element>(in + i));
    }
    for (; i < count; ++i) out[i] = Element::decode(in[i]);
  } else {
    std::int64_t i = 0;
    if constexpr (std::is_same_v<Element, math::F32>) {
      // The last vector would read beyond the last element.
      for (; stride == 4 && i + kLanes < count; i += kLanes) store(out + i, load_every<4>(in + 4 * i));
      for (; stride == 8 && i + kLanes < count; i += kLanes) store(out + i, load_every<8>(in + 8 * i));
    }
#pragma GCC unroll 4
    for (; i < count; ++i) out[i] = Element::decode(in[i * stride]);
  }
}

template <class Element>
void store_loop(void* memory, std::int64_t stride, const void* values, std::int64_t count) {
  auto* __restrict out = static_cast<typename Element::Stored*>(memory);
  const auto* in = static_cast<const typename Element::Value*>(values);
  if (stride == 1) {
    std::int64_t i = 0;
    if constexpr (std::is_same_v<Element, math::F16>) {
      for (; i + kLanes <= count; i += kLanes) {
        const Halves x = to_f16(load(in + i));
        __builtin_memcpy(out + i, &x, sizeof x);
      }
    } else if constexpr (kIsCode<Element>) {
      for (; i + kLanes <= count; i += kLanes) {
        const Vector x = load(in + i);
        store_codes<Element, 1>(out + i, &x);
      }
    }
    for (; i < count; ++i) out[i] = Element::encode(in[i]);
  } else {
    std::int64_t i = 0;
    if constexpr (kIsCode<Element>) {
      for (; i + kLanes <= count; i += kLanes) {
        const Vector x = load(in + i);
        typename Element::Stored codes[kLanes];
        store_codes<Element, 1>(codes, &x);
        ISOBIT_UNROLL for (int lane = 0; lane < kLanes; ++lane) out[(i + lane) * stride] = codes[lane];
      }
    }
    for (; i < count; ++i) out[i * stride] = Element::encode(in[i]);
  }
}

}  // namespace
}  // namespace isobit::cpu
