// The recurrence of an LSTM, and its gradients. `kernels/recurrence.py` defines the result.
//
// A thread takes some of the sequences through all their steps, so threads never wait for a step.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace stackwise {

// An array `[batch, length, depth]`.
template <class T>
struct Sequences {
  T* data;
  Index batch, length, depth;

  // Returns `[batch, depth]`.
  Matrix<T> at(Index step) const { return {data + step * depth, batch, depth, length * depth}; }
};

// Writes each step's `carries`, and for the gradients its `gates`, after their activations.
void lstm(const Threads& threads, Sequences<const float> inputs, Input first_carry, Input w,
          Sequences<float> carries, Sequences<float> gates);

void lstm_gradients(const Threads& threads, Input first_carry, Input w,
                    Sequences<const float> carries, Sequences<const float> gates,
                    Sequences<const float> d_carries, Sequences<float> d_inputs,
                    Output d_first_carry);

}  // namespace stackwise
