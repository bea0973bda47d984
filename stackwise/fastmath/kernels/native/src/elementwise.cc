#include "elementwise.h"

namespace stackwise {
namespace {

// Calls `body(start, count)` for each vector of an array.
template <class Body>
void for_all_vectors(const Threads& threads, Index size, const Body& body) {
  constexpr Index kNumbersPerTask = 1 << 14, kCostPerNumber = 32;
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

}  // namespace stackwise
