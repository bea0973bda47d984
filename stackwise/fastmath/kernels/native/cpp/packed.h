// A right factor that is packed once, for many products.
#pragma once

#include <vector>

#include "tile.h"

namespace stackwise {

class Packed {
 public:
  explicit Packed(Input b) : lines_(b.rows * round_up(b.columns, kLanes) / 16 + 1) {
    for (Index j = 0; j < b.columns; j += kTileColumns) {
      panels_.push_back(pack(b.block(0, j, b.rows, kTileColumns), lines_[0].numbers + j * b.rows));
    }
  }

  // Computes `result = addend + a @ b` on one thread; see `multiply_tiles`.
  void multiply(Input a, Output result, Input addend = {}) const {
    for (Index j = 0; j < result.columns; j += kTileColumns) {
      multiply_tiles(a, panels_[j / kTileColumns], result.block(0, j, a.rows, kTileColumns),
                     addend.data ? addend.block(0, j, a.rows, kTileColumns) : addend);
    }
  }

 private:
  std::vector<CacheLine> lines_;
  std::vector<Input> panels_;
};

}  // namespace stackwise
