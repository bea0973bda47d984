#include "rows.h"

#include <cmath>

namespace stackwise {
namespace {

constexpr Index kCostPerNumber = 32, kNumbersPerTask = 1 << 14;

template <class Body>
void for_rows(const Threads& threads, Input x, const Body& body) {
  threads.run_ranges(x.rows, divide_up(kNumbersPerTask, x.columns), kCostPerNumber * x.columns,
                     [&](Index begin, Index end) {
                       for (Index row = begin; row < end; ++row) body(row);
                     });
}

struct Moments {
  float mean, inverse_std;
};

Moments moments_of(const float* x, Index size, const LayerNorm& norm) {
  Floats sum = {}, squares = {};
  if (norm.bias) {
    for_vectors(size, [&](Index j, Index count) ALWAYS_INLINE { sum += load(x + j, count); });
  }
  const float mean = sum_of_lanes(sum) / size;
  for_vectors(size, [&](Index j, Index count) ALWAYS_INLINE {
    const Floats deviation = load(x + j, count, mean) - mean;
    squares += deviation * deviation;
  });
  return {mean, 1 / std::sqrt(sum_of_lanes(squares) / size + norm.epsilon)};
}

// Writes one row of `dx`, and adds that row's share to `dscale` and `dbias`.
//
// With z the normalised row and dz = dy * scale: dx = (dz - mean(dz) - z * mean(z * dz)) / std.
void differentiate_norm(const LayerNorm& norm, Index size, const float* x, const float* dy,
                        float* dx, float* dscale, float* dbias) {
  const Moments moments = moments_of(x, size, norm);
  const float* const scale = norm.scale;
  const auto normalized = [=](Index j, Index count) ALWAYS_INLINE {
    return (load(x + j, count, moments.mean) - moments.mean) * moments.inverse_std;
  };
  Floats sum = {}, weighted_sum = {};
  for_vectors(size, [&](Index j, Index count) ALWAYS_INLINE {
    const Floats z = normalized(j, count), d = load(dy + j, count), dz = d * load(scale + j, count);
    store(dscale + j, load(dscale + j, count) + d * z, count);
    store(dbias + j, load(dbias + j, count) + d, count);
    sum += dz;
    weighted_sum += z * dz;
  });
  const float mean = norm.bias ? sum_of_lanes(sum) / size : 0;
  const float weighted_mean = sum_of_lanes(weighted_sum) / size;
  for_vectors(size, [&](Index j, Index count) ALWAYS_INLINE {
    const Floats dz = load(dy + j, count) * load(scale + j, count);
    store(dx + j, (dz - mean - normalized(j, count) * weighted_mean) * moments.inverse_std, count);
  });
}

}  // namespace

void layer_norm(const Threads& threads, const LayerNorm& norm, Input x, Output y) {
  for_rows(threads, x, [&](Index row) {
    const float *const from = x.at(row), *const scale = norm.scale, *const bias = norm.bias;
    float* const to = y.at(row);
    const Moments moments = moments_of(from, x.columns, norm);
    for_vectors(x.columns, [&](Index j, Index count) ALWAYS_INLINE {
      const Floats z = (load(from + j, count) - moments.mean) * moments.inverse_std;
      store(to + j, z * load(scale + j, count) + (bias ? load(bias + j, count) : Floats{}), count);
    });
  });
}

void layer_norm_gradients(const Threads& threads, const LayerNorm& norm, Input x, Input dy,
                          Output dx, float* dscale, float* dbias) {
  constexpr Index kMaxParts = 64;
  const Index size = x.columns;
  const Index step = std::max(divide_up(kNumbersPerTask, size), divide_up(x.rows, kMaxParts));
  const Index n_parts = divide_up(x.rows, step), part_size = round_up(2 * size, 16);
  float* const parts = scratch(n_parts * part_size);  // Each has sums for the scale and the bias.
  threads.run_ranges(x.rows, step, 2 * kCostPerNumber * size, [&](Index begin, Index end) {
    float* const part = parts + begin / step * part_size;
    std::fill_n(part, part_size, 0.0f);
    for (Index row = begin; row < end; ++row) {
      differentiate_norm(norm, size, x.at(row), dy.at(row), dx.at(row), part, part + size);
    }
  });
  for (Index part = 1; part < n_parts; ++part) {
    for (Index j = 0; j < 2 * size; ++j) parts[j] += parts[part * part_size + j];
  }
  std::copy_n(parts, size, dscale);
  if (norm.bias) std::copy_n(parts + size, size, dbias);
}

void cross_entropy(const Threads& threads, const CrossEntropy& loss, float* losses,
                   Output softmax) {
  const Index size = loss.logits.columns;
  for_rows(threads, loss.logits, [&](Index row) {
    const float* const x = loss.logits.at(row);
    Floats top = splat(-kInfinity), totals = {}, sums = {};
    for_vectors(size, [&](Index j, Index count)
                          ALWAYS_INLINE { top = larger(top, load(x + j, count, -kInfinity)); });
    const float largest = largest_lane(top);
    for_vectors(size, [&](Index j, Index count) ALWAYS_INLINE {
      totals += exp_of_negative(load(x + j, count, -kInfinity) - largest);
      sums += load(x + j, count, largest) - largest;
    });
    const float total = sum_of_lanes(totals), log_total = std::log(total);
    const Index label = loss.labels[row];
    float value = 0 <= label && label < size ? log_total - (x[label] - largest) : 0;
    if (loss.smoothing) {
      const float mean = log_total - sum_of_lanes(sums) / size;
      value = (1 - loss.smoothing) * value + loss.smoothing * mean;
    }
    losses[row] = value;
    *softmax.at(row, 0) = largest;
    *softmax.at(row, 1) = 1 / total;
  });
}

void cross_entropy_gradient(const Threads& threads, const CrossEntropy& loss, Input softmax,
                            const float* dlosses, Output dlogits) {
  const Index size = loss.logits.columns;
  for_rows(threads, loss.logits, [&](Index row) {
    // The gradient is `sum(q) * softmax(x) - q`, where `q` lacks its peak if the label is no
    // category.
    const float* const x = loss.logits.at(row);
    float* const dx = dlogits.at(row);
    const Index label = loss.labels[row];
    const bool is_category = 0 <= label && label < size;
    const float largest = *softmax.at(row, 0), d = dlosses[row];
    const float factor = d * (is_category ? 1 : loss.smoothing) * *softmax.at(row, 1);
    const float floor = d * loss.smoothing / size;
    for_vectors(size, [&](Index j, Index count) ALWAYS_INLINE {
      store(dx + j, exp_of_negative(load(x + j, count, largest) - largest) * factor - floor, count);
    });
    if (is_category) dx[label] -= d * (1 - loss.smoothing);
  });
}

}  // namespace stackwise
