#include "products.h"

#include "thin_products.h"
#include "tile.h"

namespace stackwise {
namespace {

// The sum runs over slices of this depth. It is fixed, since it decides the rounding.
constexpr Index kDepth = 256;
// A block's packed factors stay in the second-level cache.
constexpr Index kMaxBlockRows = 384, kMaxBlockColumns = 256;

// Copies `a`, whose columns are contiguous, so that each tile finds its rows together.
void pack_for_tiles(Input a, float* room) {
  constexpr Index kAtOnce = 16;  // So many columns are read side by side.
  for (Index first = 0; first < a.columns; first += kAtOnce) {
    const Index last = std::min(a.columns, first + kAtOnce);
    for (Index i = 0; i < a.rows; i += kTileRows) {
      float* const tile = room + i * a.columns;
      if (i + kTileRows <= a.rows) {
        for (Index k = first; k < last; ++k) {
          std::memcpy(tile + k * kTileRows, a.at(i, k), kTileRows * sizeof(float));
        }
      } else {
        for (Index k = first; k < last; ++k) {
          std::copy_n(a.at(i, k), a.rows - i, tile + k * kTileRows);
        }
      }
    }
  }
}

// Copies `b` into panels as wide as a tile. Contiguous rows are read a few at a time across all the
// panels, since going down one panel would touch a new page for every row.
template <class T>
void pack_panels(Matrix<const T> b, float* room, Input* panels) {
  const Index band = b.column_stride == 1 ? 4 : b.rows;
  for (Index k = 0; k < b.rows; k += band) {
    for (Index j = 0; j < b.columns; j += kTileColumns) {
      const Index width = std::min(kTileColumns, b.columns - j), stride = round_up(width, kLanes);
      pack(b.block(k, j, band, width), room + j * b.rows + k * stride);
      panels[j / kTileColumns] = {room + j * b.rows, b.rows, width, stride};
    }
  }
}

void add_column_sums(Input packed, float* sums) {
  for_vectors(packed.columns, [&](Index j, Index count) ALWAYS_INLINE {
    Floats sum = {};
    for (Index k = 0; k < packed.rows; ++k) sum += load(packed.at(k, j));
    store(sums + j, load(sums + j, count) + sum, count);
  });
}

// `result = a @ b + bias`, divided into blocks of the result, each of which is a task.
template <class T>
class Product {
 public:
  // `column_sums`, unless null, gets `sum(b, 0)`, which costs little while `b` is packed.
  Product(Input a, Matrix<const T> b, const float* bias, Output result, float* column_sums,
          Index min_blocks)
      : a_(a), b_(b), bias_(bias), result_(result), column_sums_(column_sums) {
    if (result.size() == 0) return;
    Index n_down = divide_up(result.rows, kMaxBlockRows);
    Index n_across = divide_up(result.columns, kMaxBlockColumns);
    while (n_down * n_across < std::min(min_blocks, cost() / Threads::kCostPerThread)) {
      (result.rows / n_down >= result.columns / n_across ? n_down : n_across) *= 2;
    }
    block_rows_ = round_up(divide_up(result.rows, n_down), kTileRows);
    block_columns_ = round_up(divide_up(result.columns, n_across), kTileColumns);
  }

  Index cost() const { return result_.size() * a_.columns; }
  Index n_blocks() const { return n_across() * divide_up(result_.rows, block_rows_); }

  void compute_block(Index number) const {
    const Index row = number / n_across() * block_rows_,
                column = number % n_across() * block_columns_;
    const Output block = result_.block(row, column, block_rows_, block_columns_);
    float* const sums = column_sums_ && row == 0 ? column_sums_ + column : nullptr;
    if (sums) std::fill_n(sums, block.columns, 0.0f);
    const Input bias = bias_ ? Input{bias_ + column, block.rows, block.columns, 0} : Input{};
    for (Index k = 0; k < a_.columns; k += kDepth) {
      multiply_slice(a_.block(row, k, block.rows, kDepth),
                     b_.block(k, column, kDepth, block.columns), block, k ? Input(block) : bias,
                     sums);
    }
  }

 private:
  Index n_across() const { return divide_up(result_.columns, block_columns_); }

  static void multiply_slice(Input a, Matrix<const T> b, Output block, Input addend, float* sums) {
    float* const room_for_b = scratch(kDepth * (kMaxBlockColumns + kMaxBlockRows));
    float* const room_for_a = room_for_b + kDepth * kMaxBlockColumns;
    Input panels[kMaxBlockColumns / kTileColumns];
    pack_panels(b, room_for_b, panels);
    for (Index j = 0; sums && j < b.columns; j += kTileColumns) {
      add_column_sums(panels[j / kTileColumns], sums + j);
    }
    const bool packs_a = a.column_stride != 1;
    if (packs_a) pack_for_tiles(a, room_for_a);

    for (Index i = 0; i < a.rows; i += kTileRows) {
      Input rows = a.some_rows(i, kTileRows);
      if (packs_a) rows = {room_for_a + i * a.columns, rows.rows, a.columns, 1, kTileRows};
      for (Index j = 0; j < b.columns; j += kTileColumns) {
        multiply_tiles(rows, panels[j / kTileColumns], block.block(i, j, kTileRows, kTileColumns),
                       addend.data ? addend.block(i, j, kTileRows, kTileColumns) : addend);
      }
    }
  }

  Input a_;
  Matrix<const T> b_;
  const float* bias_;
  Output result_;
  float* column_sums_;
  Index block_rows_ = 1, block_columns_ = 1;
};

}  // namespace

template <class T>
void dense(const Threads& threads, Input x, Matrix<const T> w, const float* bias, Output y) {
  if (x.rows <= kMaxThinRows) return thin_product(threads, x, w, bias, y);
  const Product<T> product(x, w, bias, y, nullptr, threads.count);
  threads.run(product.n_blocks(), product.cost(), [&](Index i) { product.compute_block(i); });
}

template <class T>
void dense_gradients(const Threads& threads, Input x, Matrix<const T> w, Input dy, Output dx,
                     Output dw, float* dbias) {
  // Few blocks mean little packing, so each product is divided only among half of the threads.
  const Index n_blocks = dx.size() && dw.size() ? divide_up(threads.count, 2) : threads.count;
  const Product<float> for_w =
      dw.column_stride == 1
          ? Product<float>(x.transposed(), dy, nullptr, dw, dbias, n_blocks)
          : Product<float>(dy.transposed(), x, nullptr, dw.transposed(), nullptr, n_blocks);
  const Product<T> for_x(dy, w.transposed(), nullptr, dx, nullptr, n_blocks);
  // The larger blocks go first, and the smaller ones fill the gaps.
  const Index n_for_w = for_w.n_blocks(), n_tasks = n_for_w + for_x.n_blocks();
  const Index shift = 2 * n_for_w > n_tasks ? n_for_w : 0;
  threads.run(n_tasks, for_w.cost() + for_x.cost(), [&](Index task) {
    const Index i = (task + shift) % n_tasks;
    i < n_for_w ? for_w.compute_block(i) : for_x.compute_block(i - n_for_w);
  });
}

#define INSTANTIATE(T)                                                                         \
  template void dense(const Threads&, Input, Matrix<const T>, const float*, Output);           \
  template void dense_gradients(const Threads&, Input, Matrix<const T>, Input, Output, Output, \
                                float*);
INSTANTIATE(float)
INSTANTIATE(BFloat16)
INSTANTIATE(std::int8_t)

}  // namespace stackwise
