// The entry points that XLA calls. They turn its buffers into views, for kernels that know nothing
// of it. The Python side has checked all shapes, and passes an empty array for one that is absent.
#include "attention.h"
#include "convolution.h"
#include "elementwise.h"
#include "lstm.h"
#include "products.h"
#include "rows.h"
#include "xla/ffi/api/ffi.h"

namespace stackwise {
namespace {

namespace ffi = xla::ffi;
using Array = ffi::Buffer<ffi::F32>;
using Result = ffi::Result<Array>;
using Booleans = ffi::Buffer<ffi::PRED>;
using Integers = ffi::Buffer<ffi::S32>;
using Key = ffi::Buffer<ffi::U32>;

Threads threads_of(ffi::ThreadPool& pool) {
  return {pool.num_threads(),
          [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

float* data_or_null(const Array& array) {
  return array.element_count() ? array.typed_data() : nullptr;
}

// Treats all axes but the last as one.
Output matrix_of(const Array& array) {
  const Index size = array.element_count(), columns = array.dimensions().back();
  return size ? Output{array.typed_data(), size / columns, columns} : Output{};
}

// An array of three axes has one head.
template <class T = const float>
Heads<T> heads_of(const Array& array) {
  const auto shape = array.dimensions();
  return {array.typed_data(), shape[0], shape[1], shape.size() == 4 ? shape[2] : 1, shape.back()};
}

// Calls `body` with a matrix of the weights' own type.
template <class Body>
ffi::Error with_weights(const ffi::AnyBuffer& w, bool is_transposed, const Body& body) {
  const auto call = [&](auto zero) {
    using T = const decltype(zero);
    const Matrix<T> matrix{static_cast<T*>(w.untyped_data()), w.dimensions()[0], w.dimensions()[1]};
    body(is_transposed ? matrix.transposed() : matrix);
    return ffi::Error::Success();
  };
  if (w.element_type() == ffi::F32) return call(float{});
  if (w.element_type() == ffi::BF16) return call(BFloat16{});
  if (w.element_type() == ffi::S8) return call(std::int8_t{});
  return ffi::Error::InvalidArgument("Weights must be float32, bfloat16 or int8.");
}

ffi::Error handle_dense(ffi::ThreadPool pool, Array x, ffi::AnyBuffer w, Array bias, Result y,
                        bool is_transposed) {
  return with_weights(w, is_transposed, [&](auto weights) {
    dense(threads_of(pool), matrix_of(x), weights, data_or_null(bias), matrix_of(*y));
  });
}

ffi::Error handle_dense_gradients(ffi::ThreadPool pool, Array x, ffi::AnyBuffer w, Array dy,
                                  Result dx, Result dw, Result dbias, bool is_transposed) {
  return with_weights(w, is_transposed, [&](auto weights) {
    const Output for_w = is_transposed ? matrix_of(*dw).transposed() : matrix_of(*dw);
    dense_gradients(threads_of(pool), matrix_of(x), weights, matrix_of(dy), matrix_of(*dx), for_w,
                    data_or_null(*dbias));
  });
}

Attention attention_of(const Array& queries, const Array& keys, const Array& values,
                       const Booleans& allowed, const Integers& start, const Key& key,
                       double dropout) {
  Attention attention{
      heads_of(queries), heads_of(keys), heads_of(values), {}, false, 0, dropout, {}};
  if (allowed.element_count()) {
    attention.mask.data = allowed.typed_data();
    for (Index axis = 3, stride = 1; axis >= 0; stride *= allowed.dimensions()[axis--]) {
      attention.mask.strides[axis] = allowed.dimensions()[axis] > 1 ? stride : 0;
    }
  }
  attention.is_causal = start.element_count();
  if (attention.is_causal) attention.start = *start.typed_data();
  if (dropout) std::copy_n(key.typed_data(), 2, attention.dropout_key);
  return attention;
}

ffi::Error handle_attention(ffi::ThreadPool pool, Array queries, Array keys, Array values,
                            Booleans mask, Integers start, Key key, Result y, Result softmax,
                            double dropout) {
  attend(threads_of(pool), attention_of(queries, keys, values, mask, start, key, dropout),
         heads_of<float>(*y), softmax->typed_data());
  return ffi::Error::Success();
}

ffi::Error handle_attention_gradients(ffi::ThreadPool pool, Array queries, Array keys, Array values,
                                      Booleans mask, Integers start, Key key, Array y,
                                      Array softmax, Array dy, Result d_queries, Result d_keys,
                                      Result d_values, double dropout) {
  attention_gradients(
      threads_of(pool), attention_of(queries, keys, values, mask, start, key, dropout), heads_of(y),
      softmax.typed_data(), heads_of(dy),
      {heads_of<float>(*d_queries), heads_of<float>(*d_keys), heads_of<float>(*d_values)});
  return ffi::Error::Success();
}

ffi::Error handle_layer_norm(ffi::ThreadPool pool, Array x, Array scale, Array bias, Result y,
                             float epsilon) {
  const LayerNorm norm{scale.typed_data(), data_or_null(bias), epsilon};
  layer_norm(threads_of(pool), norm, matrix_of(x), matrix_of(*y));
  return ffi::Error::Success();
}

ffi::Error handle_layer_norm_gradients(ffi::ThreadPool pool, Array x, Array scale, Array bias,
                                       Array dy, Result dx, Result dscale, Result dbias,
                                       float epsilon) {
  const LayerNorm norm{scale.typed_data(), data_or_null(bias), epsilon};
  layer_norm_gradients(threads_of(pool), norm, matrix_of(x), matrix_of(dy), matrix_of(*dx),
                       dscale->typed_data(), dbias->typed_data());
  return ffi::Error::Success();
}

ffi::Error handle_cross_entropy(ffi::ThreadPool pool, Array logits, Integers labels, Result losses,
                                Result softmax, float smoothing) {
  const CrossEntropy loss{matrix_of(logits), labels.typed_data(), smoothing};
  cross_entropy(threads_of(pool), loss, losses->typed_data(), matrix_of(*softmax));
  return ffi::Error::Success();
}

ffi::Error handle_cross_entropy_gradient(ffi::ThreadPool pool, Array logits, Integers labels,
                                         Array softmax, Array dlosses, Result dlogits,
                                         float smoothing) {
  const CrossEntropy loss{matrix_of(logits), labels.typed_data(), smoothing};
  cross_entropy_gradient(threads_of(pool), loss, matrix_of(softmax), dlosses.typed_data(),
                         matrix_of(*dlogits));
  return ffi::Error::Success();
}

ffi::Error handle_gelu(ffi::ThreadPool pool, Array x, Result y) {
  gelu(threads_of(pool), x.element_count(), x.typed_data(), y->typed_data());
  return ffi::Error::Success();
}

ffi::Error handle_gelu_gradient(ffi::ThreadPool pool, Array x, Array dy, Result dx) {
  gelu_gradient(threads_of(pool), x.element_count(), x.typed_data(), dy.typed_data(),
                dx->typed_data());
  return ffi::Error::Success();
}

template <class T = const float>
Sequences<T> sequences_of(const Array& array) {
  const auto shape = array.dimensions();
  return {array.typed_data(), shape[0], shape[1], shape[2]};
}

ffi::Error handle_lstm(ffi::ThreadPool pool, Array inputs, Array carry, Array w, Result carries,
                       Result gates) {
  lstm(threads_of(pool), sequences_of(inputs), matrix_of(carry), matrix_of(w),
       sequences_of<float>(*carries), sequences_of<float>(*gates));
  return ffi::Error::Success();
}

ffi::Error handle_lstm_gradients(ffi::ThreadPool pool, Array carry, Array w, Array carries,
                                 Array gates, Array d_carries, Result d_inputs, Result d_carry) {
  lstm_gradients(threads_of(pool), matrix_of(carry), matrix_of(w), sequences_of(carries),
                 sequences_of(gates), sequences_of(d_carries), sequences_of<float>(*d_inputs),
                 matrix_of(*d_carry));
  return ffi::Error::Success();
}

// `geometry` has the two strides, and then the padding before each axis.
Windows windows_of(const Array& x, const Array& w, const Integers& geometry, const Array& y) {
  const auto along = [&](int axis) -> Slide {
    return {x.dimensions()[1 + axis], y.dimensions()[1 + axis], w.dimensions()[axis],
            geometry.typed_data()[axis], geometry.typed_data()[2 + axis]};
  };
  return {x.dimensions()[0], x.dimensions()[3], along(0), along(1)};
}

ffi::Error handle_convolve(ffi::ThreadPool pool, Array x, Array w, Integers geometry, Result y) {
  convolve(threads_of(pool), windows_of(x, w, geometry, *y), x.typed_data(), matrix_of(w),
           matrix_of(*y));
  return ffi::Error::Success();
}

ffi::Error handle_convolution_gradients(ffi::ThreadPool pool, Array x, Array w, Integers geometry,
                                        Array dy, Result dx, Result dw) {
  convolution_gradients(threads_of(pool), windows_of(x, w, geometry, dy), x.typed_data(),
                        matrix_of(w), matrix_of(dy), data_or_null(*dx), matrix_of(*dw));
  return ffi::Error::Success();
}

// The results are the inputs' own memory.
ffi::Error handle_adam(ffi::ThreadPool pool, Array g, Array, Array, Array, Integers t, Array rates,
                       Result w, Result m, Result v, bool scales_decay) {
  const float* const x = rates.typed_data();
  adam(threads_of(pool), g.element_count(), g.typed_data(), w->typed_data(), m->typed_data(),
       v->typed_data(), *t.typed_data(), {x[0], x[1], x[2], x[3], x[4]}, scales_decay);
  return ffi::Error::Success();
}

ffi::Error handle_sum_of_squares(ffi::ThreadPool pool, ffi::RemainingArgs inputs, Result sum) {
  std::vector<Input> arrays;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto array = inputs.get<Array>(i);
    if (array.has_error()) return array.error();
    arrays.push_back({array->typed_data(), 1, static_cast<Index>(array->element_count())});
  }
  *sum->typed_data() = sum_of_squares(threads_of(pool), arrays);
  return ffi::Error::Success();
}

// Tells XLA what each parameter of a handler is: an input, a result, or else its one option.
template <auto kHandler, class Binding>
auto bound(Binding&& binding) {
  return std::move(binding).To(kHandler);
}

template <auto kHandler, class Binding, class T, class... Rest>
auto bound(Binding&& binding, T*, Rest... rest) {
  if constexpr (std::is_arithmetic_v<T>) {
    return bound<kHandler>(std::move(binding).template Attr<T>("option"), rest...);
  } else if constexpr (std::is_same_v<T, ffi::RemainingArgs>) {
    return bound<kHandler>(std::move(binding).RemainingArgs(), rest...);
  } else if constexpr (std::is_same_v<T, Result>) {
    return bound<kHandler>(std::move(binding).template Ret<Array>(), rest...);
  } else {
    return bound<kHandler>(std::move(binding).template Arg<T>(), rest...);
  }
}

template <auto kHandler, class... Parameters>
XLA_FFI_Error* call(ffi::Error (*)(ffi::ThreadPool, Parameters...), XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      bound<kHandler>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(), static_cast<Parameters*>(nullptr)...)
          .release();
  return handler->Call(frame);
}

}  // namespace

#define FOR_EACH_HANDLER(DO) \
  DO(adam)                   \
  DO(attention)              \
  DO(attention_gradients)    \
  DO(convolution_gradients)  \
  DO(convolve)               \
  DO(cross_entropy)          \
  DO(cross_entropy_gradient) \
  DO(dense)                  \
  DO(dense_gradients)        \
  DO(gelu)                   \
  DO(gelu_gradient)          \
  DO(layer_norm)             \
  DO(layer_norm_gradients)   \
  DO(lstm)                   \
  DO(lstm_gradients)         \
  DO(sum_of_squares)
#define DEFINE(name)                                                     \
  extern "C" XLA_FFI_Error* stackwise_##name(XLA_FFI_CallFrame* frame) { \
    return call<handle_##name>(handle_##name, frame);                    \
  }
#define NAME(name) " stackwise_" #name

#pragma GCC visibility push(default)
FOR_EACH_HANDLER(DEFINE)
extern "C" const char* stackwise_handler_names() { return FOR_EACH_HANDLER(NAME); }
#pragma GCC visibility pop

}  // namespace stackwise
