#include "convolution.h"

#include <optional>

#include "packed.h"

namespace stackwise {
namespace {

constexpr Index kPixelsAtOnce = 96;
constexpr Index kMaxParts = 8;  // Of the sum over images, in the gradient of the filters.

Index n_pixels(const Windows& windows) {
  return windows.down.output_size * windows.across.output_size;
}

Index image_size(const Windows& windows) {
  return windows.down.input_size * windows.across.input_size * windows.channels;
}

// Calls `body(patch, offset, size)` for each stretch that `patches` and an image have in common:
// `size` numbers from `patch` on stand for those from `offset` on. The rest of them is padding.
template <class Body>
void for_stretches(const Windows& windows, Index first_pixel, Output patches, const Body& body) {
  const Slide down = windows.down, across = windows.across;
  const Index channels = windows.channels;
  Index row = first_pixel / across.output_size, column = first_pixel % across.output_size;
  for (Index i = 0; i < patches.rows; ++i) {
    const Index top = row * down.stride - down.padding_before;
    const Index left = column * across.stride - across.padding_before;
    const Index begin = std::max<Index>(left, 0);
    const Index end = std::min(left + across.window, across.input_size);
    const Index bottom = begin < end ? std::min(top + down.window, down.input_size) : 0;
    for (Index y = std::max<Index>(top, 0); y < bottom; ++y) {
      body(patches.at(i, ((y - top) * across.window + begin - left) * channels),
           (y * across.input_size + begin) * channels, (end - begin) * channels);
    }
    if (++column == across.output_size) column = 0, ++row;
  }
}

// Copies the windows of some pixels of an image to the rows of `patches`.
void gather(const Windows& windows, const float* image, Index first_pixel, Output patches) {
  std::fill_n(patches.data, patches.size(), 0.0f);
  for_stretches(windows, first_pixel, patches, [=](float* patch, Index offset, Index size) {
    const float* from = image + offset;
    for (; size >= kLanes; size -= kLanes, from += kLanes, patch += kLanes)
      store(patch, load(from));
    // Images have few channels, and for so few numbers this is faster than a loop.
#pragma GCC unroll 4
    for (Index part = kLanes / 2; part > 0; part /= 2) {
      if (size & part) std::memcpy(patch, from, part * sizeof(float)), from += part, patch += part;
    }
  });
}

// The transpose of `gather`: adds each patch to its window.
void scatter(const Windows& windows, Output patches, Index first_pixel, float* image) {
  for_stretches(windows, first_pixel, patches, [=](const float* patch, Index offset, Index size) {
    float* const to = image + offset;
    Index j = 0;
    for (; j + kLanes <= size; j += kLanes) store(to + j, load(to + j) + load(patch + j));
    for (; j < size; ++j) to[j] += patch[j];
  });
}

}  // namespace

void convolve(const Threads& threads, const Windows& windows, const float* x, Input w, Output y) {
  const Packed filters(w);
  const Index pixels = n_pixels(windows), n_chunks = divide_up(pixels, kPixelsAtOnce);
  threads.run(windows.batch * n_chunks, y.rows * w.size(), [&](Index task) {
    const Index image = task / n_chunks, first = task % n_chunks * kPixelsAtOnce;
    const Output result = y.some_rows(image * pixels, pixels).some_rows(first, kPixelsAtOnce);
    const Output patches{scratch(result.rows * w.rows), result.rows, w.rows};
    gather(windows, x + image * image_size(windows), first, patches);
    filters.multiply(patches, result);
  });
}

void convolution_gradients(const Threads& threads, const Windows& windows, const float* x, Input w,
                           Input dy, float* dx, Output dw) {
  std::optional<Packed> transposed;
  if (dx) transposed.emplace(w.transposed());
  const Index pixels = n_pixels(windows), size = image_size(windows);
  const Index step = dw.size() ? divide_up(windows.batch, kMaxParts) : 1;
  std::vector<float> parts(divide_up(windows.batch, step) * dw.size());
  threads.run_ranges(windows.batch, step, 2 * pixels * w.size(), [&](Index begin, Index end) {
    const Output part{parts.data() + begin / step * dw.size(), dw.rows, dw.columns};
    float* const room_for_dy = scratch(kPixelsAtOnce * (round_up(w.columns, kLanes) + w.rows));
    float* const room_for_patches = room_for_dy + kPixelsAtOnce * round_up(w.columns, kLanes);
    for (Index image = begin; image < end; ++image) {
      if (dx) std::fill_n(dx + image * size, size, 0.0f);
      for (Index first = 0; first < pixels; first += kPixelsAtOnce) {
        const Input some_dy = dy.some_rows(image * pixels, pixels).some_rows(first, kPixelsAtOnce);
        const Output patches{room_for_patches, some_dy.rows, w.rows};
        if (dw.size()) {
          gather(windows, x + image * size, first, patches);
          multiply_tiles(patches.transposed(), pack(some_dy, room_for_dy), part, part);
        }
        if (dx) {
          transposed->multiply(some_dy, patches);
          scatter(windows, patches, first, dx + image * size);
        }
      }
    }
  });
  fill(dw, 0);
  for (std::size_t start = 0; start < parts.size(); start += dw.size()) {
    for (Index i = 0; i < dw.size(); ++i) dw.data[i] += parts[start + i];
  }
}

}  // namespace stackwise
