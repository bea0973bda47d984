// Kernels that treat each number by itself.
#pragma once

#include <vector>

#include "matrix.h"
#include "threads.h"

namespace stackwise {

void gelu(const Threads& threads, Index size, const float* x, float* y);
void gelu_gradient(const Threads& threads, Index size, const float* x, const float* dy, float* dx);

struct AdamRates {
  float learning_rate, b1, b2, eps, decay;
};

// Updates `w`, `m` and `v` in place.
void adam(const Threads& threads, Index size, const float* g, float* w, float* m, float* v, int t,
          AdamRates rates, bool scales_decay);

// Each of the arrays is one row.
float sum_of_squares(const Threads& threads, const std::vector<Input>& arrays);

}  // namespace stackwise
