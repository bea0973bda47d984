// Dot-product attention and its gradients, in memory that is linear in the length.
//
// `kernels/dot_product.py` defines the result. The scores exist only for one block of queries and
// one of keys at a time, and the gradients compute them again.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace stackwise {

// An array `[batch, length, heads, depth]`.
template <class T>
struct Heads {
  T* data;
  Index batch, length, heads, depth;

  // Returns `[length, depth]`.
  Matrix<T> of(Index example, Index head) const {
    return {data + (example * length * heads + head) * depth, length, depth, heads * depth};
  }
};

// Booleans `[batch, heads, queries, keys]`. An axis that is broadcast has the stride 0.
struct Mask {
  const bool* data = nullptr;  // Without it, nothing is hidden.
  Index strides[4] = {};

  const bool* at(Index example, Index head, Index query) const {
    return data + example * strides[0] + head * strides[1] + query * strides[2];
  }
};

struct Attention {
  Heads<const float> queries, keys, values;
  Mask mask;
  bool is_causal;
  Index start;  // The position of the first query, if attention is causal.
  double dropout;
  std::uint32_t dropout_key[2];
};

// Writes `y`, and for the gradients `softmax`, which is `[batch, heads, 2, queries]`: each query's
// largest score, and the inverse of its sum of `exp(score - largest)`.
void attend(const Threads& threads, const Attention& attention, Heads<float> y, float* softmax);

struct AttentionGradients {
  Heads<float> queries, keys, values;
};

void attention_gradients(const Threads& threads, const Attention& attention, Heads<const float> y,
                         const float* softmax, Heads<const float> dy, AttentionGradients gradients);

}  // namespace stackwise
