// Runs every kernel on seeded odd shapes, without XLA, so that it can run under a sanitizer or an
// emulator. It fails if the number of threads changes a bit, and writes all results to stdout.
#include <cstdio>
#include <deque>
#include <memory>
#include <random>
#include <thread>
#include <utility>

#include "attention.h"
#include "convolution.h"
#include "elementwise.h"
#include "lstm.h"
#include "products.h"
#include "rows.h"

using namespace stackwise;

namespace {

// Every array is a heap block of its exact size, so that a sanitizer sees any access beyond it.
class Check {
 public:
  explicit Check(Index n_threads)
      : threads_{n_threads, [this](std::function<void()> work) { started_.emplace_back(work); }} {}

  std::vector<float> results() {
    for (int round = 0; round < 12; ++round) {
      const Index limit = round < 8 ? 40 : 300;
      products<float>(limit), products<BFloat16>(limit), products<std::int8_t>(limit);
      attention(limit / 2), rows(limit), elementwise(limit), recurrence(), convolution();
      for (std::thread& thread : started_) thread.join();
      started_.clear();
    }
    std::vector<float> all;
    for (const auto& output : outputs_) all.insert(all.end(), output.begin(), output.end());
    return all;
  }

 private:
  Index up_to(Index limit) { return 1 + random_() % limit; }

  float* in(Index size) {
    auto& array = inputs_.emplace_back(size);
    for (float& x : array) x = up_to(2001) / 1000.0f - 1;
    return array.data();
  }

  float* out(Index size) { return outputs_.emplace_back(size, 7.0f).data(); }
  Output in(Index rows, Index columns) { return {in(rows * columns), rows, columns}; }
  Output out(Index rows, Index columns) { return {out(rows * columns), rows, columns}; }

  template <class T>
  void products(Index limit) {
    for (const Index m : {up_to(4), 4 + up_to(2 * limit)}) {
      const Index k = up_to(2 * limit), n = up_to(limit);
      std::vector<T> w(k * n);
      for (T& x : w) x = static_cast<T>(sizeof(T) == 2 ? 0x3E00 + up_to(256) : up_to(9) - 5);
      const Input x = in(m, k), dy = in(m, n);
      const Matrix<const T> plain{w.data(), k, n}, stored{w.data(), n, k};
      dense(threads_, x, plain, in(n), out(m, n));
      dense(threads_, x, stored.transposed(), nullptr, out(m, n));
      const Output dx = out(m, k), dw = out(k, n), other_dx = out(m, k), other_dw = out(n, k);
      dense_gradients(threads_, x, plain, dy, dx, dw, out(n));
      dense_gradients(threads_, x, stored.transposed(), dy, other_dx, other_dw.transposed(),
                      nullptr);
    }
  }

  void attention(Index limit) {
    for (const Index length : {up_to(4), up_to(limit)}) {
      const Index n_keys = up_to(limit), depth = up_to(70), value_depth = up_to(70);
      const auto given = [&](Index n, Index heads, Index d) {
        return Heads<const float>{in(2 * n * heads * d), 2, n, heads, d};
      };
      const auto made = [&](Heads<const float> x) {
        return Heads<float>{out(2 * x.length * x.heads * x.depth), 2, x.length, x.heads, x.depth};
      };
      const auto mask = std::make_unique<bool[]>(length * n_keys);
      for (Index i = 0; i < length * n_keys; ++i) mask[i] = up_to(3) > 1;
      const Attention problem{
          given(length, 4, depth),
          given(n_keys, 2, depth),
          given(n_keys, 2, value_depth),
          {up_to(3) > 1 ? mask.get() : nullptr, {0, 0, n_keys * (up_to(2) - 1), 1}},
          up_to(2) > 1,
          up_to(9) - 3,
          up_to(2) > 1 ? 0.25 : 0,
          {3, 11}};
      const auto dy = given(length, 4, value_depth);
      const auto y = made(dy);
      float* const softmax = in(2 * 4 * 2 * length);
      attend(threads_, problem, y, softmax);
      attention_gradients(threads_, problem, {y.data, 2, length, 4, value_depth}, softmax, dy,
                          {made(problem.queries), made(problem.keys), made(problem.values)});
    }
  }

  void rows(Index limit) {
    const Index m = up_to(limit), n = 2 + up_to(limit);
    const Input x = in(m, n), dy = in(m, n);
    const LayerNorm norm{in(n), up_to(2) > 1 ? in(n) : nullptr, 1e-3f};
    layer_norm(threads_, norm, x, out(m, n));
    const Output dx = out(m, n);
    float *const dscale = out(n), *const dbias = out(n);
    layer_norm_gradients(threads_, norm, x, dy, dx, dscale, dbias);

    std::vector<std::int32_t> labels(m);
    for (std::int32_t& label : labels) label = up_to(n + 2) - 2;
    const CrossEntropy loss{x, labels.data(), 0.1f};
    const Output softmax = out(m, 2);
    cross_entropy(threads_, loss, out(m), softmax);
    cross_entropy_gradient(threads_, loss, softmax, in(m), out(m, n));
  }

  void elementwise(Index limit) {
    const Index size = up_to(limit * limit);
    const float *const x = in(size), *const dy = in(size);
    gelu(threads_, size, x, out(size));
    gelu_gradient(threads_, size, x, dy, out(size));
    float *const w = out(size), *const m = out(size), *const v = out(size);
    adam(threads_, size, x, w, m, v, 3, {0.1f, 0.9f, 0.99f, 1e-3f, 0.05f}, size % 2);
    *out(1) = sum_of_squares(threads_, {{x, 1, size}, {dy, 1, size}});
  }

  void recurrence() {
    const Index batch = up_to(15), length = up_to(9), n = up_to(70);
    const auto like = [&](auto* data, Index depth) {
      return Sequences<std::remove_pointer_t<decltype(data)>>{data, batch, length, depth};
    };
    const Index size = batch * length * n;
    const Input carry = in(batch, 2 * n), w = in(n, 4 * n);
    const float *const inputs = in(4 * size), *const d_carries = in(2 * size);
    float *const carries = out(2 * size), *const gates = out(4 * size), *const dx = out(4 * size);
    lstm(threads_, like(inputs, 4 * n), carry, w, like(carries, 2 * n), like(gates, 4 * n));
    lstm_gradients(threads_, carry, w, like(&std::as_const(*carries), 2 * n),
                   like(&std::as_const(*gates), 4 * n), like(d_carries, 2 * n), like(dx, 4 * n),
                   out(batch, 2 * n));
  }

  void convolution() {
    const auto slide = [&] {
      return Slide{up_to(20), up_to(20), up_to(4), up_to(2), up_to(5) - 2};
    };
    const Windows windows{up_to(11), up_to(20), slide(), slide()};
    const auto [batch, channels, down, across] = windows;
    const Index size = batch * down.input_size * across.input_size * channels;
    const Input w = in(down.window * across.window * channels, up_to(70));
    const Input dy = in(batch * down.output_size * across.output_size, w.columns);
    const float* const x = in(size);
    convolve(threads_, windows, x, w, out(dy.rows, dy.columns));
    float* const dx = out(size);
    convolution_gradients(threads_, windows, x, w, dy, dx, out(w.rows, w.columns));
  }

  std::mt19937 random_{0};
  std::deque<std::vector<float>> inputs_, outputs_;
  std::vector<std::thread> started_;
  Threads threads_;
};

}  // namespace

int main() {
  const std::vector<float> alone = Check(1).results();
  for (const Index n_threads : {2, 7}) {
    if (std::memcmp(Check(n_threads).results().data(), alone.data(), 4 * alone.size())) {
      std::fprintf(stderr, "%d threads give other bits than one.\n", static_cast<int>(n_threads));
      return 1;
    }
  }
  std::fwrite(alone.data(), 4, alone.size(), stdout);
}
