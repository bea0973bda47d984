// Vectors as wide as the processor's registers. All other files are written in terms of these, so
// one source serves AVX2, AVX-512 and NEON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

// For small helpers and lambdas, whose vectors must stay in registers.
#define ALWAYS_INLINE __attribute__((always_inline))

namespace stackwise {

using Index = std::int64_t;

#if defined(__AVX512F__)
inline constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr Index kLanes = 4, kRegisters = 32;
#else
#error "The kernels need AVX2, AVX-512 or NEON."
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));  // Comparisons give -1 or 0.
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

struct alignas(64) CacheLine {
  float numbers[16];
};

enum class BFloat16 : std::uint16_t {};  // The upper half of a float.

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index divide_up(Index n, Index step) { return (n + step - 1) / step; }
constexpr Index round_up(Index n, Index step) { return divide_up(n, step) * step; }

// Returns `x` in every lane.
ALWAYS_INLINE inline Floats splat(float x) { return x - Floats{}; }

// Returns 0, 1, 2 and so on.
ALWAYS_INLINE inline Ints lane_numbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Reads a whole vector, and widens narrow numbers to floats.
ALWAYS_INLINE inline Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

ALWAYS_INLINE inline Floats load(const BFloat16* from) {
  Bits x = {};
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = static_cast<std::uint16_t>(from[lane]);
  return reinterpret_cast<Floats>(x << 16);
}

ALWAYS_INLINE inline Floats load(const std::int8_t* from) {
  Ints x = {};
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = from[lane];
  return __builtin_convertvector(x, Floats);
}

// Reads at most `count` numbers. The other lanes get `filler`.
template <class T>
ALWAYS_INLINE inline Floats load(const T* from, Index count, float filler = 0) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return lane_numbers() < static_cast<int>(count) ? load(padded) : splat(filler);
}

// Writes at most `count` lanes.
ALWAYS_INLINE inline void store(float* to, Floats x, Index count = kLanes) {
  if (count >= kLanes) {
    std::memcpy(to, &x, sizeof x);
  } else {
    float lanes[kLanes];
    std::memcpy(lanes, &x, sizeof x);
    std::copy_n(lanes, count, to);
  }
}

// Calls `body(start, count)` for each vector of a row of `size` numbers. The last may be partial.
template <class Body>
ALWAYS_INLINE inline void for_vectors(Index size, const Body& body) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) body(start, kLanes);
  if (start < size) body(start, size % kLanes);
}

// Returns `b` wherever it is larger. It thus ignores a NaN in `b`.
ALWAYS_INLINE inline Floats larger(Floats a, Floats b) { return b > a ? b : a; }

ALWAYS_INLINE inline Floats root(Floats x) {
  Floats roots = {};
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(x[lane]);
  return roots;
}

inline float sum_of_lanes(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4], sum = {};
  std::memcpy(parts, &x, sizeof x);
  for (Four part : parts) sum += part;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

inline float largest_lane(Floats x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = std::max(largest, x[lane]);
  return largest;
}

// Returns exp(x) for x <= 0, within 2e-7 of its value. NaN stays NaN.
//
// With x = n ln 2 + r, it is 2^n exp(r), and r is small enough for a Taylor series.
ALWAYS_INLINE inline Floats exp_of_negative(Floats x) {
  constexpr float kRounder = 12582912.0f + 127;  // Adding it leaves n + 127 in the lowest bits.
  constexpr float kLn2 = 0.693359375f, kRestOfLn2 = -2.12194440e-4f, kLog2OfE = 1.44269504f;
  const Floats rounded = x * kLog2OfE + kRounder, n = rounded - kRounder;
  const Floats r = x - n * kLn2 - n * kRestOfLn2;
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  const Floats power_of_2 = reinterpret_cast<Floats>(reinterpret_cast<Bits>(rounded) << 23);
  return x < -87.0f ? Floats{} : series * power_of_2;
}

}  // namespace stackwise
