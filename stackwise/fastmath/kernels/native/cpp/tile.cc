#include "tile.h"

namespace stackwise {
namespace {

// Computes the tile of the result that starts at `(row, column)`.
template <int kRows, int kVectors>
void multiply_tile(const Input& a, const Input& b, const Output& result, const Input& addend,
                   Index row, Index column) {
  const Index a_down = a.row_stride, a_across = a.column_stride, b_down = b.row_stride;
  const float *left = a.at(row), *right = b.data + column;
  float* const corner = result.at(row, column);
  const Index result_down = result.row_stride;
  Floats sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = Floats{};
      __builtin_prefetch(corner + r * result_down + v * kLanes, 1);
    }
  }

#pragma GCC unroll 2
  for (Index n_left = a.columns; n_left > 0; --n_left, left += a_across, right += b_down) {
    Floats factors[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) factors[v] = load(right + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Floats x = splat(left[r * a_down]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += x * factors[v];
    }
  }

  const float* const start = addend.data ? addend.at(row, column) : nullptr;
  const Index start_down = addend.row_stride, n_columns = result.columns - column;
  if (n_columns >= kVectors * kLanes) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        if (start) sums[r][v] += load(start + r * start_down + v * kLanes);
        store(corner + r * result_down + v * kLanes, sums[r][v]);
      }
    }
    return;
  }
  float edge[kRows][kVectors * kLanes];  // The last vector of each row is partial.
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(&edge[r][v * kLanes], sums[r][v]);
  }
  for (int r = 0; r < kRows; ++r) {
    for (Index j = 0; j < n_columns; ++j) {
      corner[r * result_down + j] = start ? edge[r][j] + start[r * start_down + j] : edge[r][j];
    }
  }
}

// Calls the largest instance of `multiply_tile` that the rest of the result has room for.
template <int kRows = kTileRows, int kVectors = kTileVectors>
void multiply_fitting_tile(const Input& a, const Input& b, const Output& result,
                           const Input& addend, Index row, Index column) {
  if constexpr (kRows > 1) {
    if (result.rows - row < kRows) {
      return multiply_fitting_tile<kRows - 1, kVectors>(a, b, result, addend, row, column);
    }
  }
  if constexpr (kVectors > 1) {
    if (result.columns - column <= (kVectors - 1) * kLanes) {
      return multiply_fitting_tile<kRows, kVectors - 1>(a, b, result, addend, row, column);
    }
  }
  multiply_tile<kRows, kVectors>(a, b, result, addend, row, column);
}

}  // namespace

void multiply_tiles(const Input& a, const Input& b, const Output& result, const Input& addend) {
  for (Index column = 0; column < result.columns; column += kTileColumns) {
    for (Index row = 0; row < result.rows; row += kTileRows) {
      multiply_fitting_tile(a, b, result, addend, row, column);
    }
  }
}

}  // namespace stackwise
