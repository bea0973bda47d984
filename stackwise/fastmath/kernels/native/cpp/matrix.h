// Views of matrices, and copies between their layouts.
#pragma once

#include <type_traits>

#include "vectors.h"

namespace stackwise {

// A view of numbers that someone else owns. One of the two strides is 1.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index rows = 0, columns = 0, row_stride = columns, column_stride = 1;

  T* at(Index row, Index column = 0) const {
    return data + row * row_stride + column * column_stride;
  }

  // Returns the part that starts at `(row, column)`, cut off at the edges.
  Matrix block(Index row, Index column, Index max_rows, Index max_columns) const {
    return {at(row, column), std::min(max_rows, rows - row),
            std::min(max_columns, columns - column), row_stride, column_stride};
  }

  Matrix some_rows(Index row, Index max_rows) const { return block(row, 0, max_rows, columns); }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Index size() const { return rows * columns; }
  operator Matrix<const T>() const { return {data, rows, columns, row_stride, column_stride}; }
};

using Input = Matrix<const float>;
using Output = Matrix<float>;

inline void fill(Output matrix, float value) {
  for (Index row = 0; row < matrix.rows; ++row) std::fill_n(matrix.at(row), matrix.columns, value);
}

// Copies a matrix whose columns are contiguous to one whose rows are, in squares of 4 by 4.
inline void copy_transposing(Input from, Output to) {
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
  constexpr Index kAhead = 8;  // The processor does not foresee the jump to a later column.
  const Index rows = from.rows / 4 * 4, columns = from.columns / 4 * 4;
  for (Index j = 0; j < columns; j += 4) {
    for (Index i = 0; i < rows; i += 4) {
      const auto column = [&](Index k) {
        return *reinterpret_cast<const Four*>(from.at(i, j + k));
      };
      const auto row = [&](Index k) { return reinterpret_cast<Four*>(to.at(i + k, j)); };
      __builtin_prefetch(from.at(i / 16 * 16, j + kAhead + i / 4 % 4), 0, 2);
      const Four a = column(0), b = column(1), c = column(2), d = column(3);
      const Four ab01 = {a[0], b[0], a[1], b[1]}, ab23 = {a[2], b[2], a[3], b[3]};
      const Four cd01 = {c[0], d[0], c[1], d[1]}, cd23 = {c[2], d[2], c[3], d[3]};
      *row(0) = Four{ab01[0], ab01[1], cd01[0], cd01[1]};
      *row(1) = Four{ab01[2], ab01[3], cd01[2], cd01[3]};
      *row(2) = Four{ab23[0], ab23[1], cd23[0], cd23[1]};
      *row(3) = Four{ab23[2], ab23[3], cd23[2], cd23[3]};
    }
  }
  for (Index i = 0; i < from.rows; ++i) {
    for (Index j = i < rows ? columns : 0; j < from.columns; ++j) *to.at(i, j) = *from.at(i, j);
  }
}

// Copies a matrix to `room` as floats, with contiguous rows that zeros fill up to whole vectors.
// That is the form which a tile needs of its right factor.
template <class T>
Output pack(Matrix<T> from, float* room) {
  const Output to{room, from.rows, from.columns, round_up(from.columns, kLanes)};
  if (from.column_stride == 1) {
    for (Index i = 0; i < from.rows; ++i) {
      for_vectors(from.columns, [source = from.at(i), ahead = from.at(i + 16), target = to.at(i)](
                                    Index j, Index count) ALWAYS_INLINE {
        __builtin_prefetch(ahead + j, 0, 2);
        store(target + j, load(source + j, count));
      });
    }
    return to;
  }
  if (to.columns < to.row_stride) {
    for (Index i = 0; i < to.rows; ++i) store(to.at(i, to.row_stride - kLanes), Floats{});
  }
  if constexpr (std::is_same_v<const T, const float>) {
    copy_transposing(from, to);
  } else {  // Narrow numbers are widened first, in squares that fit on the stack.
    constexpr Index kSide = 64;
    alignas(64) float square[kSide * kSide];
    for (Index j = 0; j < from.columns; j += kSide) {
      for (Index i = 0; i < from.rows; i += kSide) {
        const Output wide = pack(from.block(i, j, kSide, kSide).transposed(), square);
        copy_transposing(wide.transposed(), to.block(i, j, kSide, kSide));
      }
    }
  }
  return to;
}

}  // namespace stackwise
