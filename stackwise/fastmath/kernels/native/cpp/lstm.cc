#include "lstm.h"

#include "packed.h"

namespace stackwise {
namespace {

ALWAYS_INLINE inline Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(-larger(x, -x));
  return (x < 0 ? small : splat(1)) / (1.0f + small);
}

// Near 0, `1 - exp(-2x)` would lose its digits, so there a Taylor series is used.
ALWAYS_INLINE inline Floats tanh(Floats x) {
  const Floats size = larger(x, -x), small = exp_of_negative(-2.0f * size), square = x * x;
  const Floats far = (1.0f - small) / (1.0f + small);
  const Floats series = -1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315));
  return size < 0.15f ? x + x * square * series : x < 0 ? -far : far;
}

// Applies one sequence's activations to its `gates`, and writes its new carry.
void advance(Index n, float* gates, const float* old_carry, float* carry) {
  for_vectors(n, [&](Index u, Index count) ALWAYS_INLINE {
    const auto gate = [&](Index k) ALWAYS_INLINE { return load(gates + k * n + u, count); };
    const Floats all[] = {sigmoid(gate(0)), tanh(gate(1)), sigmoid(gate(2)), sigmoid(gate(3))};
    const auto& [i, j, f, o] = all;
    const Floats c = f * load(old_carry + u, count) + i * j;
    for (Index k = 0; k < 4; ++k) store(gates + k * n + u, all[k], count);
    store(carry + u, c, count);
    store(carry + n + u, o * tanh(c), count);
  });
}

// Takes one sequence back through `advance`. `d_later` is what the next step adds to the gradient
// of the carry. Its first half is replaced with what this step adds to that of the old one.
void step_back(Index n, const float* gates, const float* old_carry, const float* carry,
               const float* d_carry, float* d_later, float* d_gates) {
  for_vectors(n, [&](Index u, Index count) ALWAYS_INLINE {
    const auto part = [&](const float* row, Index k)
                          ALWAYS_INLINE { return load(row + k * n + u, count); };
    const Floats i = part(gates, 0), j = part(gates, 1), f = part(gates, 2), o = part(gates, 3);
    const Floats tanh_c = tanh(part(carry, 0)), dh = part(d_carry, 1) + part(d_later, 1);
    const Floats dc = part(d_carry, 0) + part(d_later, 0) + dh * o * (1.0f - tanh_c * tanh_c);
    store(d_gates + u, dc * j * i * (1.0f - i), count);
    store(d_gates + n + u, dc * i * (1.0f - j * j), count);
    store(d_gates + 2 * n + u, dc * part(old_carry, 0) * f * (1.0f - f), count);
    store(d_gates + 3 * n + u, dh * tanh_c * o * (1.0f - o), count);
    store(d_later + u, dc * f, count);
  });
}

}  // namespace

void lstm(const Threads& threads, Sequences<const float> inputs, Input first_carry, Input w,
          Sequences<float> carries, Sequences<float> gates) {
  const Packed packed(w);
  const Index n = w.rows, share = divide_up(inputs.batch, threads.count);
  threads.run_ranges(inputs.batch, share, inputs.length * w.size(), [&](Index begin, Index end) {
    for (Index t = 0; t < inputs.length; ++t) {
      const Input old = t ? Input(carries.at(t - 1)) : first_carry;
      packed.multiply(old.block(begin, n, end - begin, n),
                      gates.at(t).some_rows(begin, end - begin),
                      inputs.at(t).some_rows(begin, end - begin));
      for (Index i = begin; i < end; ++i) {
        advance(n, gates.at(t).at(i), old.at(i), carries.at(t).at(i));
      }
    }
  });
}

void lstm_gradients(const Threads& threads, Input first_carry, Input w,
                    Sequences<const float> carries, Sequences<const float> gates,
                    Sequences<const float> d_carries, Sequences<float> d_inputs,
                    Output d_first_carry) {
  const Packed packed(w.transposed());
  const Index n = w.rows, share = divide_up(gates.batch, threads.count);
  fill(d_first_carry, 0);  // Until the end, it holds what later steps add to the gradient.
  threads.run_ranges(gates.batch, share, gates.length * w.size(), [&](Index begin, Index end) {
    for (Index t = gates.length - 1; t >= 0; --t) {
      const Input old = t ? carries.at(t - 1) : first_carry;
      for (Index i = begin; i < end; ++i) {
        step_back(n, gates.at(t).at(i), old.at(i), carries.at(t).at(i), d_carries.at(t).at(i),
                  d_first_carry.at(i), d_inputs.at(t).at(i));
      }
      packed.multiply(d_inputs.at(t).some_rows(begin, end - begin),
                      d_first_carry.block(begin, n, end - begin, n));
    }
  });
}

}  // namespace stackwise
