#include "attention.h"

#include <cmath>
#include <utility>

#include "dropout.h"
#include "thin_products.h"
#include "tile.h"

namespace stackwise {
namespace {

// Scores are `[keys, queries]`, so that each lane holds a query and its softmax needs no other.
constexpr Index kQueriesPerBlock = std::max<Index>(kTileColumns, 32), kKeysPerBlock = 66;
// Stands for the largest score before there is any. With -inf, `-inf - largest` would be NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Hands out parts of a thread's scratch memory, each large enough for any matrix of one block.
class Rooms {
 public:
  Rooms(const Attention& attention, Index count) {
    const Index depth = std::max({attention.keys.depth, attention.values.depth, kQueriesPerBlock});
    size_ = kKeysPerBlock * round_up(depth, kLanes);
    next_ = scratch(count * size_);
  }

  float* take() { return std::exchange(next_, next_ + size_); }

 private:
  Index size_;
  float* next_;
};

// Returns a matrix in `room` whose rows are whole vectors.
Output padded(float* room, Index rows, Index columns) {
  return {room, rows, round_up(columns, kLanes)};
}

// Some consecutive queries of one head, and which keys they see.
class QueryBlock {
 public:
  QueryBlock(const Attention& attention, Index example, Index head, Index first, Index max_size)
      : attention_(attention),
        example_(example),
        head_(head),
        first_(first),
        size_(std::min(max_size, attention.queries.length - first)),
        shared_head_(head / (attention.queries.heads / attention.keys.heads)) {}

  Index size() const { return size_; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(attention_.keys.depth)); }

  // Returns these queries' rows of an array that is shaped like the queries or the result.
  template <class T>
  Matrix<T> rows_of(Heads<T> array) const {
    return array.of(example_, head_).some_rows(first_, size_);
  }

  // Returns the rows of keys or values up to the last that one of these queries may see.
  template <class T>
  Matrix<T> seen_of(Heads<T> array) const {
    const Index end = attention_.is_causal ? attention_.start + first_ + size_ : array.length;
    return array.of(example_, shared_head_).some_rows(0, std::max<Index>(end, 0));
  }

  // Returns these queries' two rows of `softmax`.
  template <class T>
  Matrix<T> statistics_in(T* softmax) const {
    const Index length = attention_.queries.length;
    return {softmax + 2 * row_of_head() + first_, 2, size_, length};
  }

  // Returns the flat indices in `[batch, heads, queries, keys]` of key 0 for a vector of queries.
  Bits dropout_indices(Index query) const {
    const Bits rows = reinterpret_cast<Bits>(lane_numbers()) +
                      static_cast<std::uint32_t>(row_of_head() + first_ + query);
    return rows * static_cast<std::uint32_t>(attention_.keys.length);
  }

  // Tells whether the mask, leaving causality aside, lets a query see a key.
  bool mask_allows(Index query, Index key) const {
    const Mask& mask = attention_.mask;
    return !mask.data || mask.at(example_, head_, first_ + query)[key * mask.strides[3]];
  }

  // Tells whether a query sees any key.
  bool sees_a_key(Index query) const {
    Index end = attention_.keys.length;
    if (attention_.is_causal) end = std::min(end, attention_.start + first_ + query + 1);
    for (Index key = 0; key < end; ++key) {
      if (mask_allows(query, key)) return true;
    }
    return false;
  }

  // Sets to `value` the entries of `[keys, queries]` where the query does not see the key.
  void hide(Output scores, Index first_key, float value) const {
    const bool varies_by_query = attention_.mask.strides[2] != 0;
    for (Index j = 0; j < scores.rows; ++j) {
      const Index key = first_key + j;
      float* const row = scores.at(j);
      Index n_hidden = attention_.is_causal ? key - attention_.start - first_ : 0;
      if (varies_by_query) {
        for (Index i = 0; i < size_; ++i) row[i] = mask_allows(i, key) ? row[i] : value;
      } else if (!mask_allows(0, key)) {
        n_hidden = size_;
      }
      for (Index i = 0; i < std::min(n_hidden, size_); i += kLanes) {
        const Ints is_hidden = lane_numbers() < static_cast<int>(n_hidden - i);
        store(row + i, is_hidden ? splat(value) : load(row + i));
      }
    }
  }

 private:
  Index row_of_head() const {
    return (example_ * attention_.queries.heads + head_) * attention_.queries.length;
  }

  const Attention& attention_;
  Index example_, head_, first_, size_, shared_head_;
};

// Multiplies a matrix whose rows are whole vectors.
Output scaled(Output matrix, float factor) {
  for (Index i = 0; i < matrix.rows * matrix.row_stride; i += kLanes) {
    store(matrix.data + i, load(matrix.data + i) * factor);
  }
  return matrix;
}

// Returns the inverse of a softmax's denominator, or 0 for a query that sees no key.
float inverse_total(const QueryBlock& block, Index query, float total) {
  return total == 0 && !block.sees_a_key(query) ? 0 : 1 / total;
}

// Takes the keys block by block, and rescales the sums so far whenever a larger score turns up.
void attend_block(const Attention& attention, const QueryBlock& block, Output y,
                  Output statistics) {
  Rooms rooms(attention, 4);
  const Input keys = block.seen_of(attention.keys), values = block.seen_of(attention.values);
  const Input queries =
      scaled(pack(block.rows_of(attention.queries).transposed(), rooms.take()), block.scale());
  const Output sums = padded(rooms.take(), values.columns, block.size());
  float *const room_for_scores = rooms.take(), *const room_for_values = rooms.take();
  const Dropout dropout(attention.dropout, attention.dropout_key);
  float largest[kQueriesPerBlock], totals[kQueriesPerBlock] = {};
  std::fill_n(largest, kQueriesPerBlock, kLowest);
  fill(sums, 0);

  for (Index first = 0; first < keys.rows; first += kKeysPerBlock) {
    const Input some_keys = keys.some_rows(first, kKeysPerBlock);
    const Output scores = padded(room_for_scores, some_keys.rows, block.size());
    multiply_tiles(some_keys, queries, scores);
    block.hide(scores, first, -kInfinity);
    for (Index i = 0; i < block.size(); i += kLanes) {
      Floats top = load(largest + i), total = {};
      for (Index j = 0; j < scores.rows; ++j) top = larger(top, load(scores.at(j, i)));
      const Bits indices = block.dropout_indices(i) + static_cast<std::uint32_t>(first);
      for (Index j = 0; j < scores.rows; ++j) {
        Floats weight = exp_of_negative(load(scores.at(j, i)) - top);
        total += weight;
        if (attention.dropout) {
          weight = dropout.apply(weight, dropout.keeps(indices + static_cast<std::uint32_t>(j)));
        }
        store(scores.at(j, i), weight);
      }
      const Floats shrink = exp_of_negative(load(largest + i) - top);
      for (Index d = 0; d < sums.rows; ++d) store(sums.at(d, i), load(sums.at(d, i)) * shrink);
      store(totals + i, load(totals + i) * shrink + total);
      store(largest + i, top);
    }
    const Input some_values = pack(values.some_rows(first, kKeysPerBlock), room_for_values);
    multiply_tiles(some_values.transposed(), scores, sums, sums);
  }

  for (Index i = 0; i < block.size(); ++i) {
    *statistics.at(0, i) = largest[i];
    *statistics.at(1, i) = totals[i] = inverse_total(block, i, totals[i]);
  }
  for (Index d = 0; d < sums.rows; ++d) {
    for (Index i = 0; i < block.size(); i += kLanes) {
      store(sums.at(d, i), load(sums.at(d, i)) * load(totals + i));
    }
  }
  copy_transposing(sums.transposed().some_rows(0, block.size()), y);
}

// The same for a block of one query, without dropout. Here the lanes hold keys or features.
void attend_one(const Attention& attention, const QueryBlock& block, Output y, Output statistics) {
  const Input keys = block.seen_of(attention.keys);
  float* const weights = scratch(keys.rows);
  const Output row{weights, 1, keys.rows};
  fill(row, 0);
  add_thin_product(block.rows_of(attention.queries), keys.transposed(), row);
  float largest = kLowest;
  for (Index j = 0; j < keys.rows; ++j) {
    weights[j] = block.mask_allows(0, j) ? weights[j] * block.scale() : -kInfinity;
    largest = std::max(largest, weights[j]);
  }
  Floats total = {};
  for_vectors(keys.rows, [&](Index j, Index count) ALWAYS_INLINE {
    const Floats weight = exp_of_negative(load(weights + j, count, -kInfinity) - largest);
    total += weight;
    store(weights + j, weight, count);
  });
  const float inverse = inverse_total(block, 0, sum_of_lanes(total));
  fill(y, 0);
  add_thin_product(row, block.seen_of(attention.values), y);
  for (Index d = 0; d < y.columns; ++d) y.data[d] *= inverse;
  *statistics.at(0) = largest;
  *statistics.at(1) = inverse;
}

// Writes the gradients of a block's queries, and adds to those of the keys and values.
//
// With weights p, the gradient of a score is `p * (dp - sum(p * dp))`, and that sum is `y . dy`.
void differentiate_block(const Attention& attention, const QueryBlock& block, Input y,
                         Input statistics, Input dy, const AttentionGradients& gradients) {
  Rooms rooms(attention, 9);
  const Input keys = block.seen_of(attention.keys), values = block.seen_of(attention.values);
  const Output d_keys = block.seen_of(gradients.keys), d_values = block.seen_of(gradients.values);
  const Input own_queries = block.rows_of(attention.queries);
  const Input queries = scaled(pack(own_queries, rooms.take()), block.scale());
  const Input queries_by_column = pack(queries.transposed(), rooms.take());
  const Input dy_by_row = pack(dy, rooms.take());
  const Input dy_by_column = pack(dy_by_row.transposed(), rooms.take());
  const Output d_queries = padded(rooms.take(), keys.columns, block.size());
  float *const room_for_weights = rooms.take(), *const room_for_d_scores = rooms.take();
  float *const room_for_keys = rooms.take(), *const room_for_values = rooms.take();
  const Dropout dropout(attention.dropout, attention.dropout_key);
  float y_dot_dy[kQueriesPerBlock] = {};
  for (Index i = 0; i < block.size(); ++i) {
    add_dot_products<1>(y.at(i), dy.some_rows(i, 1), y_dot_dy + i);
  }
  fill(d_queries, 0);

  for (Index first = 0; first < keys.rows; first += kKeysPerBlock) {
    const Input some_keys = pack(keys.some_rows(first, kKeysPerBlock), room_for_keys);
    const Input some_values = pack(values.some_rows(first, kKeysPerBlock), room_for_values);
    const Index n_keys = some_keys.rows;
    const Output weights = padded(room_for_weights, n_keys, block.size());
    const Output d_scores = padded(room_for_d_scores, n_keys, block.size());
    multiply_tiles(some_keys, queries_by_column, weights);
    multiply_tiles(some_values, dy_by_column, d_scores);
    block.hide(weights, first, -kInfinity);
    for (Index i = 0; i < block.size(); i += kLanes) {
      const Floats largest = load(statistics.at(0, i), block.size() - i);
      const Floats inverse = load(statistics.at(1, i), block.size() - i);
      const Floats mean = load(y_dot_dy + i);
      const Bits indices = block.dropout_indices(i) + static_cast<std::uint32_t>(first);
      for (Index j = 0; j < n_keys; ++j) {
        const Floats p = exp_of_negative(load(weights.at(j, i)) - largest) * inverse;
        Floats weight = p, dp = load(d_scores.at(j, i));
        if (attention.dropout) {
          const Ints is_kept = dropout.keeps(indices + static_cast<std::uint32_t>(j));
          weight = dropout.apply(p, is_kept);
          dp = dropout.apply(dp, is_kept);
        }
        store(weights.at(j, i), weight);
        store(d_scores.at(j, i), p * (dp - mean));
      }
    }
    const Output some_d_keys = d_keys.some_rows(first, n_keys);
    const Output some_d_values = d_values.some_rows(first, n_keys);
    multiply_tiles(weights.block(0, 0, n_keys, block.size()), dy_by_row, some_d_values,
                   some_d_values);
    multiply_tiles(d_scores.block(0, 0, n_keys, block.size()), queries, some_d_keys, some_d_keys);
    multiply_tiles(some_keys.transposed(), d_scores, d_queries, d_queries);
  }
  copy_transposing(scaled(d_queries, block.scale()).transposed().some_rows(0, block.size()),
                   block.rows_of(gradients.queries));
}

Index cost_of(const Attention& attention) {
  const Heads<const float>& queries = attention.queries;
  Index n_keys = attention.keys.length;
  if (attention.is_causal) n_keys = std::min(n_keys, attention.start + queries.length);
  const Index n_scores = queries.batch * queries.heads * round_up(queries.length, kLanes) * n_keys;
  return n_scores * (attention.keys.depth + attention.values.depth);
}

}  // namespace

void attend(const Threads& threads, const Attention& attention, Heads<float> y, float* softmax) {
  const bool has_few = y.length <= kMaxThinRows && !attention.dropout;
  const Index size = has_few ? 1 : kQueriesPerBlock, n_blocks = divide_up(y.length, size);
  threads.run(y.batch * y.heads * n_blocks, cost_of(attention), [&](Index task) {
    // Later queries see more keys, so they go first, and the short tasks fill the gaps.
    const Index head = task / n_blocks, first = (n_blocks - 1 - task % n_blocks) * size;
    const QueryBlock block(attention, head / y.heads, head % y.heads, first, size);
    (has_few ? attend_one : attend_block)(attention, block, block.rows_of(y),
                                          block.statistics_in(softmax));
  });
}

void attention_gradients(const Threads& threads, const Attention& attention, Heads<const float> y,
                         const float* softmax, Heads<const float> dy,
                         AttentionGradients gradients) {
  // A task has one head of keys and values, so that it alone adds to their gradients.
  const Index n_shared = attention.keys.heads, n_sharing = y.heads / n_shared;
  threads.run(y.batch * n_shared, 3 * cost_of(attention), [&](Index task) {
    const Index example = task / n_shared, shared = task % n_shared;
    fill(gradients.keys.of(example, shared), 0);
    fill(gradients.values.of(example, shared), 0);
    for (Index head = shared * n_sharing; head < (shared + 1) * n_sharing; ++head) {
      for (Index first = 0; first < y.length; first += kQueriesPerBlock) {
        const QueryBlock block(attention, example, head, first, kQueriesPerBlock);
        differentiate_block(attention, block, block.rows_of(y), block.statistics_in(softmax),
                            block.rows_of(dy), gradients);
      }
    }
  });
}

}  // namespace stackwise
