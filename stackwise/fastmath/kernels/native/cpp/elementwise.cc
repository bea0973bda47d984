#include "elementwise.h"

#include <cmath>
#include <numeric>

namespace stackwise {
namespace {

constexpr Index kNumbersPerTask = 1 << 14, kCostPerNumber = 32;

// Calls `body(start, count)` for each vector of an array.
template <class Body>
void for_all_vectors(const Threads& threads, Index size, const Body& body) {
  threads.run_ranges(size, kNumbersPerTask, kCostPerNumber, [&](Index begin, Index end) {
    for_vectors(end - begin,
                [begin, body](Index j, Index count) ALWAYS_INLINE { body(begin + j, count); });
  });
}

// The standard normal distribution at `x`.
struct Normal {
  Floats density, below;

  // Formula 26.2.17 of Abramowitz and Stegun gives the tail within 7.5e-8.
  ALWAYS_INLINE explicit Normal(Floats x) : density(0.39894228f * exp_of_negative(-0.5f * x * x)) {
    const Floats t = 1.0f / (1.0f + 0.2316419f * larger(x, -x));
    Floats series = t * 1.330274429f;
    for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
      series = (series + term) * t;
    }
    const Floats tail = density * series;
    below = x < 0 ? tail : 1.0f - tail;
  }
};

}  // namespace

void gelu(const Threads& threads, Index size, const float* x, float* y) {
  for_all_vectors(threads, size, [=](Index i, Index count) ALWAYS_INLINE {
    const Floats value = load(x + i, count);
    store(y + i, value * Normal(value).below, count);
  });
}

void gelu_gradient(const Threads& threads, Index size, const float* x, const float* dy, float* dx) {
  for_all_vectors(threads, size, [=](Index i, Index count) ALWAYS_INLINE {
    const Floats value = load(x + i, count);
    const Normal normal(value);
    store(dx + i, load(dy + i, count) * (normal.below + value * normal.density), count);
  });
}

void adam(const Threads& threads, Index size, const float* g, float* w, float* m, float* v, int t,
          AdamRates rates, bool scales_decay) {
  const float b1 = rates.b1, b2 = rates.b2, eps = rates.eps, exponent = t;
  const float step = rates.learning_rate / (1 - std::pow(b1, exponent));
  const float v_correction = 1 / (1 - std::pow(b2, exponent));
  const float decay = scales_decay ? rates.learning_rate * rates.decay : rates.decay;
  for_all_vectors(threads, size, [=](Index i, Index count) ALWAYS_INLINE {
    const Floats gradient = load(g + i, count), old = load(w + i, count);
    const Floats mean = b1 * load(m + i, count) + (1 - b1) * gradient;
    const Floats square = b2 * load(v + i, count) + (1 - b2) * (gradient * gradient);
    store(w + i, old - (decay * old + step * mean / (root(square * v_correction) + eps)), count);
    store(m + i, mean, count);
    store(v + i, square, count);
  });
}

float sum_of_squares(const Threads& threads, const std::vector<Input>& arrays) {
  std::vector<Input> parts;
  Index size = 0;
  for (const Input& array : arrays) {
    for (Index i = 0; i < array.columns; i += kNumbersPerTask) {
      parts.push_back(array.block(0, i, 1, kNumbersPerTask));
    }
    size += array.columns;
  }
  std::vector<double> sums(parts.size());
  threads.run(parts.size(), size * kCostPerNumber / 4, [&](Index task) {
    const float* const x = parts[task].data;
    Floats sum = {};
    for_vectors(parts[task].columns, [&](Index i, Index count) ALWAYS_INLINE {
      sum += load(x + i, count) * load(x + i, count);
    });
    sums[task] = sum_of_lanes(sum);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace stackwise
