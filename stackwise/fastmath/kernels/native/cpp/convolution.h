// Convolutions of images, and their gradients.
//
// The windows of a few pixels at a time are copied to the rows of a matrix. A convolution is then
// its product with the filters, which are `[window height * window width * channels, filters]`.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace stackwise {

// How the windows move along one axis.
struct Slide {
  Index input_size, output_size, window, stride, padding_before;
};

// The input is `[batch, down.input_size, across.input_size, channels]`.
struct Windows {
  Index batch, channels;
  Slide down, across;
};

// `y` has a row for each pixel of each image.
void convolve(const Threads& threads, const Windows& windows, const float* x, Input w, Output y);

// Leaves out `dx` if it is null, and `dw` if it is empty.
void convolution_gradients(const Threads& threads, const Windows& windows, const float* x, Input w,
                           Input dy, float* dx, Output dw);

}  // namespace stackwise
