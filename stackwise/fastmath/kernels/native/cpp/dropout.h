// The masks of `hashed_dropout` in `kernels/noise.py`, bit for bit.
#pragma once

#include "vectors.h"

namespace stackwise {

class Dropout {
 public:
  Dropout(double rate, const std::uint32_t* key)
      : threshold_(static_cast<std::uint32_t>(rate * 4294967296.0)),
        factor_(static_cast<float>(1 / (1 - rate))),
        first_(key[0]),
        second_(key[1]) {}

  // Tells which of the elements with these flat indices are kept.
  ALWAYS_INLINE Ints keeps(Bits indices) const {
    Bits x = indices + first_;
    x = (x ^ x >> 17) * 0xED5AD4BBu + second_;
    x = (x ^ x >> 11) * 0xAC4C1B51u;
    x = (x ^ x >> 15) * 0x31848BABu;
    return x >= threshold_;
  }

  ALWAYS_INLINE Floats apply(Floats x, Ints is_kept) const {
    return is_kept ? x * factor_ : Floats{};
  }

 private:
  std::uint32_t threshold_;
  float factor_;
  std::uint32_t first_, second_;
};

}  // namespace stackwise
