// What every kind of attention shares: the keys that a query sees, and the softmax of its scores.
#pragma once

#include "kernels/rowwise.h"

namespace headlong::HEADLONG_TARGET {

// An odd number of lines, so that the rows of a tile fall in different cache sets.
constexpr int score_stride(int keys) { return round_up(keys, 2 * kLineFloats) + kLineFloats; }

class Softmax {
 public:
  explicit Softmax(const AttentionTask& task)
      : task_(task),
        queries_(task.rows * task.heads),
        padded_(round_up(task.head_size, kLineFloats)),
        stride_(score_stride(task.key_count)),
        totals_(task.scratch),
        scores_(totals_ + round_up(queries_, kLineFloats)) {}

  // Reads what `attend` left in the scratch memory.
  void add_weights(Strided out) const {
    for (int query = 0; query < queries_; ++query) {
      const AttentionMask& seen = mask(query);
      float* row = out.data + query / task_.heads * out.stride;
      for (int key = begin(seen); key < end(seen); ++key) {
        const int entry = key < seen.prefix ? key : seen.extras[key - seen.prefix];
        row[entry] += scores_[query * stride_ + key] / totals_[query];
      }
    }
  }

 protected:
  // The totals and the scores lead the scratch memory.
  static std::size_t scratch(int queries, int keys) {
    return round_up(queries, kLineFloats) + std::size_t{1} * queries * score_stride(keys);
  }

  [[nodiscard]] const AttentionMask& mask(int query) const {
    return task_.masks[query / task_.heads];
  }

  // Of the keys that a row sees, in their logical order, it attends to those from begin to end.
  static int end(const AttentionMask& seen) { return seen.prefix + seen.extra_count; }
  [[nodiscard]] int begin(const AttentionMask& seen) const {
    const int window_end = task_.ahead > 0 ? seen.position + task_.ahead + 1 : end(seen);
    return most(0, least(window_end - task_.window, end(seen) - 1));
  }

  [[nodiscard]] float* head_of(Strided rows, int query) const {
    const std::ptrdiff_t head = query % task_.heads;
    return rows.data + query / task_.heads * rows.stride + head * task_.head_size;
  }

  // No row attends to an earlier key.
  [[nodiscard]] int oldest() const {
    int key = task_.key_count;
    for (int row = 0; row < task_.rows; ++row) key = least(key, begin(task_.masks[row]));
    return key;
  }

  [[nodiscard]] const float* key_at(int key) const {
    return task_.keys[least(key, task_.key_count - 1)];
  }

  // The keys that a row sees stand at positions 0, 1, 2, ...
  void add_distance_bias(int query, float* scores, int count) const {
    const int reach = task_.bias_reach;
    const std::ptrdiff_t head = query % task_.heads;
    const float* bias = task_.distance_bias + head * (2 * reach + 1) + reach;
    const int position = mask(query).position;
    int key = 0;
    for (const int last = least(position - reach, count); key < last; ++key) {
      scores[key] += bias[-reach];
    }
    for (const int last = least(position + reach, count); key < last; ++key) {
      scores[key] += bias[key - position];
    }
    for (; key < count; ++key) scores[key] += bias[reach];
  }

  // Turns a query's scores into weights that are not yet divided by their total.
  void soften(int query) {
    const AttentionMask& seen = mask(query);
    float* scores = scores_ + query * stride_;
    const int count = end(seen);
    for (int extra = 0; extra < seen.extra_count; ++extra) {
      scores[seen.prefix + extra] = scores[seen.extras[extra]];
    }
    if (task_.distance_bias != nullptr) add_distance_bias(query, scores, count);
    // Vectors are counted from position 0, also where a window starts inside one.
    const int first = begin(seen) - begin(seen) % kLanes;
    for (int at = first; task_.softcap > 0 && at < count; at += kLanes) {
      store(scores + at, hyperbolic_tangent(load(scores + at) / task_.softcap) * task_.softcap);
    }
    for (int key = first; key < begin(seen); ++key) scores[key] = -kInfinity;
    store(scores + count, splat(-kInfinity));
    const int padded_count = round_up(count, kLanes);
    const float sink = task_.sinks == nullptr ? -kInfinity : task_.sinks[query % task_.heads];
    const float peak = most(maximum(scores + first, padded_count - first), sink);
    Vec total{};
    for (int at = first; at < padded_count; at += kLanes) {
      const Vec weight = exponential(load(scores + at) - peak);
      store(scores + at, weight);
      total += weight;
    }
    totals_[query] = sum_lanes(total);
    if (task_.sinks != nullptr) totals_[query] += exponential(splat(sink - peak))[0];
  }

  AttentionTask task_;
  int queries_;
  std::ptrdiff_t padded_;
  std::ptrdiff_t stride_;
  float* totals_;
  float* scores_;
};

}  // namespace headlong::HEADLONG_TARGET
