// Products of a few rows with a large matrix, as in decoding.
//
// They are as fast as the matrix can be read. So it is not packed, but read once, in the order in
// which it is stored, and narrow numbers are widened in registers.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace stackwise {

inline constexpr Index kMaxThinRows = 4;  // With more, packing the matrix pays.
inline constexpr Index kRowsAtOnce = 8;   // Of the matrix.

// Asks for the memory at `(row, column)`, once per cache line. It may lie beyond the matrix.
template <class T>
ALWAYS_INLINE inline void prefetch(const Matrix<const T>& w, Index row, Index column) {
  if (column * sizeof(T) % 64 == 0) __builtin_prefetch(w.data + row * w.row_stride + column, 0, 2);
}

// Computes `y += x @ w` for one row `x`, and `kRows` contiguous rows of `w`.
template <Index kRows, class T>
void add_weighted_rows(const float* x, Matrix<const T> w, float* y) {
  Floats weights[kRows];
  for (Index r = 0; r < kRows; ++r) weights[r] = splat(x[r]);
  for_vectors(w.columns, [&](Index j, Index count) ALWAYS_INLINE {
    Floats sum = load(y + j, count);
#pragma GCC unroll 8
    for (Index r = 0; r < kRows; ++r) {
      prefetch(w, r + 2 * kRows, j);
      sum += weights[r] * load(w.at(r) + j, count);
    }
    store(y + j, sum, count);
  });
}

// Computes `y += x @ w.T` for one row `x`, and `kRows` contiguous rows of `w`.
template <Index kRows, class T>
void add_dot_products(const float* x, Matrix<const T> w, float* y) {
  Floats sums[kRows] = {};
  for_vectors(w.columns, [&](Index j, Index count) ALWAYS_INLINE {
    const Floats factor = load(x + j, count);
#pragma GCC unroll 8
    for (Index r = 0; r < kRows; ++r) {
      prefetch(w, r + 2 * kRows, j);
      sums[r] += factor * load(w.at(r) + j, count);
    }
  });
#pragma GCC unroll 8
  for (Index r = 0; r < kRows; ++r) y[r] += sum_of_lanes(sums[r]);
}

// Computes `y += x @ w` on one thread.
template <class T>
void add_thin_product(Input x, Matrix<const T> w, Output y) {
  const bool is_transposed = w.column_stride != 1;
  const Matrix<const T> stored = is_transposed ? w.transposed() : w;
  const auto add = [&](auto n_rows, Index first) {
    const Matrix<const T> rows = stored.some_rows(first, n_rows);
    for (Index i = 0; i < x.rows; ++i) {
      is_transposed ? add_dot_products<n_rows>(x.at(i), rows, y.at(i, first))
                    : add_weighted_rows<n_rows>(x.at(i, first), rows, y.at(i));
    }
  };
  Index first = 0;
  for (; first + kRowsAtOnce <= stored.rows; first += kRowsAtOnce) {
    add(std::integral_constant<Index, kRowsAtOnce>(), first);
  }
  for (; first < stored.rows; ++first) add(std::integral_constant<Index, 1>(), first);
}

// Computes `y = x @ w + bias`, where `bias` may be null.
template <class T>
void thin_product(const Threads& threads, Input x, Matrix<const T> w, const float* bias, Output y) {
  constexpr Index kCostOfReading = 8, kMaxParts = 8;
  // A task reads whole stored rows, or long stretches of them. Unless `w` is transposed, that
  // divides the sum into parts.
  const bool is_transposed = w.column_stride != 1;
  const Index depth = is_transposed ? w.rows : round_up(divide_up(w.rows, kMaxParts), kRowsAtOnce);
  const Index width = is_transposed ? 256 : 4096;
  const Index n_parts = divide_up(w.rows, depth), n_across = divide_up(w.columns, width);
  float* const parts = scratch(n_parts * y.size());
  threads.run(n_parts * n_across, kCostOfReading * w.size(), [&](Index task) {
    const Index part = task / n_across, column = task % n_across * width;
    const Output sums =
        Output{parts + part * y.size(), y.rows, y.columns}.block(0, column, y.rows, width);
    fill(sums, 0);
    add_thin_product(x.block(0, part * depth, x.rows, depth),
                     w.block(part * depth, column, depth, width), sums);
  });
  for (Index i = 0; i < y.rows; ++i) {
    for_vectors(y.columns, [&](Index j, Index count) ALWAYS_INLINE {
      Floats sum = bias ? load(bias + j, count) : Floats{};
      for (Index part = 0; part < n_parts; ++part) {
        sum += load(parts + part * y.size() + i * y.columns + j, count);
      }
      store(y.at(i, j), sum, count);
    });
  }
}

}  // namespace stackwise
