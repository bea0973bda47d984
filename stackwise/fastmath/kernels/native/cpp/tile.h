// The innermost product, whose result is a tile that fits in the registers.
#pragma once

#include "matrix.h"

namespace stackwise {

// A tile takes three quarters of the registers. The rest hold one row of the right factor.
inline constexpr Index kTileRows = 6, kTileVectors = kRegisters / 8;
inline constexpr Index kTileColumns = kTileVectors * kLanes;

// Computes `result = addend + a @ b` on one thread, tile by tile.
//
// `a` has any strides, and `b` is as `pack` returns it. `addend` may be empty, or be `result`, or
// repeat one row by a stride of 0.
void multiply_tiles(const Input& a, const Input& b, const Output& result, const Input& addend = {});

}  // namespace stackwise
