// Kernels that treat each number by itself.
#pragma once

#include "threads.h"

namespace stackwise {

void gelu(const Threads& threads, Index size, const float* x, float* y);
void gelu_gradient(const Threads& threads, Index size, const float* x, const float* dy, float* dx);

}  // namespace stackwise
