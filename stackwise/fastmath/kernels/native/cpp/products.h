// Matrix products, and the gradients of a dense layer.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace stackwise {

// Computes `y = x @ w + bias`. `T` is float, BFloat16 or int8_t, and `bias` may be null.
template <class T>
void dense(const Threads& threads, Input x, Matrix<const T> w, const float* bias, Output y);

// Computes `dx = dy @ w.T`, `dw = x.T @ dy` and `dbias = sum(dy, 0)`. It leaves out whichever is
// empty or null, but `dbias` comes only with a `dw` whose rows are contiguous.
template <class T>
void dense_gradients(const Threads& threads, Input x, Matrix<const T> w, Input dy, Output dx,
                     Output dw, float* dbias);

}  // namespace stackwise
