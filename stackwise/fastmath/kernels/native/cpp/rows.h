// Kernels that treat each row of a matrix by itself, while it is in the cache.
//
// The Python kernels of the same names define the results. All rows are contiguous.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace stackwise {

struct LayerNorm {
  const float *scale, *bias;  // Without a bias, the rows are not centred either.
  float epsilon;
};

void layer_norm(const Threads& threads, const LayerNorm& norm, Input x, Output y);
void layer_norm_gradients(const Threads& threads, const LayerNorm& norm, Input x, Input dy,
                          Output dx, float* dscale, float* dbias);

struct CrossEntropy {
  Input logits;
  const std::int32_t* labels;
  float smoothing;
};

// Writes `losses`, and for the gradient `softmax`, which is `[rows, 2]`: each row's largest logit,
// and the inverse of its sum of `exp(logit - largest)`.
void cross_entropy(const Threads& threads, const CrossEntropy& loss, float* losses, Output softmax);
void cross_entropy_gradient(const Threads& threads, const CrossEntropy& loss, Input softmax,
                            const float* dlosses, Output dlogits);

}  // namespace stackwise
