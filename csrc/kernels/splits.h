// What every kind of attention shares: the keys that a query sees, and the merging of their splits.
//
// A row's keys are numbered as plain decoding would number them, and cut into splits of a fixed
// size. Each split has a softmax of its own, and the results are merged in rising order. So it does
// not matter which thread computes a split, nor what else the table holds.
#pragma once

#include "kernels/rowwise.h"
#include "kernels/runs.h"

namespace headlong::HEADLONG_TARGET {

// Of keys or of table entries, counted from the start of the current split.
struct KeyRange {
  int begin;
  int end;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] KeyRange within(KeyRange other) const {
    return {most(begin, other.begin), least(end, other.end)};
  }
  [[nodiscard]] KeyRange widened(int step) const {
    return empty() ? *this : KeyRange{begin / step * step, round_up(end, step)};
  }
};

class Splits {
 public:
  explicit Splits(const AttentionTask& task)
      : task_(task),
        queries_(task.rows * task.heads),
        size_(task.source.values.size),
        padded_(round_up(size_, kLineFloats)),
        width_(round_up(size_, kGroup)),
        stride_(score_stride(least(task.source.count, kSplitKeys + task.spread))),
        whole_{0, task.source.count, nullptr, 0},
        merged_(task.scratch),
        partials_(merged_ + queries_ * partial_floats()),
        scores_(partials_ + queries_ * partial_floats()) {}

  // The splits in which any row attends to a key.
  [[nodiscard]] KeyRange splits() const {
    KeyRange keys{task_.source.count, 0};
    for (int row = 0; row < task_.rows; ++row) {
      keys = {least(keys.begin, begin(row_mask(row))), most(keys.end, end(row_mask(row)))};
    }
    return {keys.begin / kSplitKeys, (keys.end + kSplitKeys - 1) / kSplitKeys};
  }

  // Of one split's partial results.
  [[nodiscard]] std::ptrdiff_t split_floats() const { return queries_ * partial_floats(); }

  // Makes it the current split. Its results go to `partials`, or else wait for `merge`.
  void open(int split, float* partials = nullptr) {
    base_ = split * kSplitKeys;
    entries_ = entries_of(0, queries_);
    if (partials != nullptr) partials_ = partials;
  }

  void clear() const {
    for (int query = 0; query < queries_; ++query)
      merged_[query * partial_floats() + width_ + 1] = 0;
  }

  void merge() const { merge(partials_); }

  void merge_all(const float* partials, int splits) const {
    clear();
    for (int split = 0; split < splits; ++split) merge(partials + split * split_floats());
    finish();
  }

  void finish() const {
    for (int query = 0; query < queries_; ++query) {
      const float* merged = merged_ + query * partial_floats();
      float peak = merged[width_];
      float total = merged[width_ + 1];
      float kept = 1;
      if (task_.sinks != nullptr) {
        const float sink = task_.sinks[query % task_.heads];
        const auto [own, added] = shares(peak, sink);
        kept = own, total = total * own + added, peak = most(peak, sink);
      }
      float* out = head_of(task_.out, query);
      for (int at = 0; at < size_; at += kLanes) {
        // A weight of zero can change the sign of a sum of zero. Adding zero clears it.
        store_up_to(out + at, size_ - at, load(merged + at) * (kept / total) + 0.0F);
      }
      if (task_.statistics == nullptr) continue;
      task_.statistics[std::ptrdiff_t{2} * query] = peak;
      task_.statistics[std::ptrdiff_t{2} * query + 1] = total;
    }
  }

  // For the current split, once it is scored.
  void add_split_weights(Strided out) const {
    for (int query = 0; query < queries_; ++query) {
      const AttentionMask& seen = mask(query);
      const KeyRange keys = order_scores(query);
      const float* statistics = task_.statistics + std::ptrdiff_t{2} * query;
      float* row = out.data + query / task_.heads * out.stride + base_;
      float* scores = scores_of(query);
      for (int at = keys.begin / kLanes * kLanes; at < keys.end; at += kLanes) {
        store(scores + at, exponential(load(scores + at) - statistics[0]) / statistics[1]);
      }
      for (int key = keys.begin; key < keys.end; ++key) row[entry_of(seen, key)] += scores[key];
    }
  }

 protected:
  // An odd number of lines, so that the rows of a tile fall in different cache sets.
  static constexpr int score_stride(int entries) {
    return round_up(entries, kPanelKeys) + kLineFloats;
  }

  // With room for the scores of `rows` queries. This leads the scratch memory.
  static std::size_t scratch(int queries, int rows, int entries, int head_size) {
    const std::size_t partial = round_up(head_size, kGroup) + kPartialExtra;
    return 2 * partial * queries + std::size_t{1} * rows * score_stride(entries);
  }

  [[nodiscard]] std::ptrdiff_t partial_floats() const { return width_ + kPartialExtra; }
  [[nodiscard]] float* partial_of(int query) const { return partials_ + query * partial_floats(); }
  [[nodiscard]] float* scores_of(int query) const { return scores_ + query * stride_; }
  [[nodiscard]] float& peak_of(int query) const { return partial_of(query)[width_]; }
  // Zero if the query attends to no key of the split.
  [[nodiscard]] float& total_of(int query) const { return partial_of(query)[width_ + 1]; }

  [[nodiscard]] const AttentionMask& mask(int query) const { return row_mask(query / task_.heads); }

  [[nodiscard]] KeyRange keys_of(const AttentionMask& seen) const {
    return KeyRange{begin(seen) - base_, end(seen) - base_}.within({0, kSplitKeys});
  }

  // Those of the keys whose entries in the table are listed.
  [[nodiscard]] KeyRange extras_of(const AttentionMask& seen, KeyRange keys) const {
    return {most(keys.begin, seen.prefix - base_), keys.end};
  }

  [[nodiscard]] int entry_of(const AttentionMask& seen, int key) const {
    const int extra = base_ + key - seen.prefix;
    return extra < 0 ? key : seen.extras[extra] - base_;
  }

  // From the first entry that any of these queries attends to, to the last.
  [[nodiscard]] KeyRange entries_of(int first, int last) const {
    KeyRange hull{task_.source.count, 0};
    for (int row = first / task_.heads; row * task_.heads < last; ++row) {
      const AttentionMask& seen = row_mask(row);
      if (const KeyRange keys = keys_of(seen); !keys.empty()) {
        hull = {least(hull.begin, entry_of(seen, keys.begin)),
                most(hull.end, entry_of(seen, keys.end - 1) + 1)};
      }
    }
    return hull;
  }

  // Past the table's end, its last row stands in.
  [[nodiscard]] Row row_of(const HeadRows& rows, int entry) const {
    return row_at(rows, task_.source.table[least(base_ + entry, task_.source.count - 1)]);
  }

  // Aims at the panel that is read after the keys, or the values, of entries up to `end`.
  void look_past(int end, bool values) {
    const KeySource& source = task_.source;
    if (end >= entries_.end) {
      end = values ? kSplitKeys : entries_.begin;
      values = !values;
    }
    const int first = least(base_ + end / kRunKeys * kRunKeys, source.count);
    if (first == source.count && task_.following != nullptr) {
      const KeySource& next = *task_.following;
      return lookahead_.aim(next.keys, next.table, least(kPanelKeys, next.count));
    }
    lookahead_.aim(values ? source.values : source.keys, source.table + first,
                   least(kPanelKeys, source.count - first));
  }

  // A vector of a query's channels, as the keys have them. Past the last they are zeros.
  [[nodiscard]] Vec query_part(const float* query, int at) const {
    const KeySource& source = task_.source;
    const int left = source.keys.size - at;
    if (source.channels == nullptr) return load_up_to(query + at, left) * task_.scale;
    Vec part{};
    for (int lane = 0; lane < least(left, kLanes); ++lane)
      part[lane] = query[source.channels[at + lane]];
    return part * task_.scale;
  }

  [[nodiscard]] float* head_of(Strided rows, int query) const {
    const std::ptrdiff_t head = query % task_.heads;
    return rows.data + query / task_.heads * rows.stride + head * size_;
  }

  void gather(const AttentionMask& seen, KeyRange keys, float* by_entry) const {
    for (int key = extras_of(seen, keys).begin; key < keys.end; ++key) {
      by_entry[key] = by_entry[entry_of(seen, key)];
    }
  }

  // Moves a query's scores side by side, so that each is in the lane that plain decoding gives it.
  // The other lanes of their vectors get minus infinity. Returns the keys.
  [[nodiscard]] KeyRange order_scores(int query) const {
    const AttentionMask& seen = mask(query);
    const KeyRange keys = keys_of(seen);
    if (keys.empty()) return {0, 0};
    float* scores = scores_of(query);
    gather(seen, keys, scores);
    if (task_.distance_bias != nullptr) add_distance_bias(query, scores, keys);
    const int first = keys.begin / kLanes * kLanes;
    for (int at = first; task_.softcap > 0 && at < keys.end; at += kLanes) {
      store(scores + at, hyperbolic_tangent(load(scores + at) / task_.softcap) * task_.softcap);
    }
    for (int key = first; key < keys.begin; ++key) scores[key] = -kInfinity;
    if (keys.end % kLanes != 0) store(scores + keys.end, splat(-kInfinity));
    return keys;
  }

  void find_peak(int query, KeyRange keys) const {
    const float* scores = scores_of(query);
    Vec peak = splat(-kInfinity);
#pragma GCC unroll 4
    for (std::ptrdiff_t at = std::ptrdiff_t{keys.begin / kLanes} * kLanes; at < keys.end;
         at += kLanes) {
      peak = most(peak, load(scores + at));
    }
    peak_of(query) = max_lanes(peak);
  }

  // Turns ordered scores into weights that are not yet divided by their total.
  void soften(int query, KeyRange keys) const {
    float* scores = scores_of(query);
    const float peak = peak_of(query);
    Vec total{};
    std::ptrdiff_t at = std::ptrdiff_t{keys.begin / kLanes} * kLanes;
    const auto take = [&]<int Count>() __attribute__((always_inline)) {
      while (at + std::ptrdiff_t{Count - 1} * kLanes < keys.end) {
        Vec weights[Count];
        each<Count>([&](std::ptrdiff_t i) { weights[i] = load(scores + at + i * kLanes) - peak; });
        exponentials(weights);
        each<Count>(
            [&](int i) { store(scores + at, weights[i]), total += weights[i], at += kLanes; });
      }
    };
    take.template operator()<4>();
    take.template operator()<1>();
    total_of(query) = sum_lanes(total);
  }

  const AttentionTask& task_;
  int queries_;
  int size_;
  std::ptrdiff_t padded_;
  std::ptrdiff_t width_;
  std::ptrdiff_t stride_;
  // The current split's first key, and the entries that any query attends to in it.
  int base_ = 0;
  KeyRange entries_{};
  Lookahead lookahead_;

 private:
  struct Shares {
    float own;
    float added;
  };

  // What the weights under two peaks are multiplied by, to be under the higher one.
  static Shares shares(float own, float added) {
    const float lower = exponential(splat(least(own - added, added - own)))[0];
    return added > own ? Shares{lower, 1.0F} : Shares{1.0F, lower};
  }

  void merge(const float* partials) const {
    float* merged = merged_;
    const std::ptrdiff_t padded = padded_;
    const std::ptrdiff_t width = width_;
    for (int query = 0; query < queries_; ++query) {
      const float peak = partials[width];
      const float total = partials[width + 1];
      if (total != 0 && merged[width + 1] == 0) {
        for (int at = 0; at < padded; at += kLanes) store(merged + at, load(partials + at));
        merged[width] = peak, merged[width + 1] = total;
      } else if (total != 0) {
        const auto [own, added] = shares(merged[width], peak);
        for (int at = 0; at < padded; at += kLanes) {
          store(merged + at,
                multiply_add(load(partials + at), splat(added), load(merged + at) * own));
        }
        merged[width] = most(merged[width], peak);
        merged[width + 1] = merged[width + 1] * own + total * added;
      }
      merged += partial_floats(), partials += partial_floats();
    }
  }

  [[nodiscard]] const AttentionMask& row_mask(int row) const {
    return task_.masks == nullptr ? whole_ : task_.masks[row];
  }

  // Of the keys that a row sees, in their logical order, it attends to those from begin to end.
  static int end(const AttentionMask& seen) { return seen.prefix + seen.extra_count; }
  [[nodiscard]] int begin(const AttentionMask& seen) const {
    const int window_end = task_.ahead > 0 ? seen.position + task_.ahead + 1 : end(seen);
    return most(task_.first_key, least(window_end - task_.window, end(seen) - 1));
  }

  // The keys that a row sees stand at positions 0, 1, 2, ...
  void add_distance_bias(int query, float* scores, KeyRange keys) const {
    const int reach = task_.bias_reach;
    const std::ptrdiff_t head = query % task_.heads;
    const float* bias = task_.distance_bias + head * (2 * reach + 1) + reach;
    const int position = mask(query).position - base_;
    int key = keys.begin;
    for (const int last = least(position - reach, keys.end); key < last; ++key) {
      scores[key] += bias[-reach];
    }
    for (const int last = least(position + reach, keys.end); key < last; ++key) {
      scores[key] += bias[key - position];
    }
    for (; key < keys.end; ++key) scores[key] += bias[reach];
  }

  AttentionMask whole_;
  float* merged_;
  float* partials_;
  float* scores_;
};

// A kind of attention adds two steps to Splits. `score` leaves the current split's scores by table
// entry, and `mix` turns them into each query's partial result.

template <class Kind>
void attend_whole(Kind& attention) {
  attention.clear();
  for (auto [split, last] = attention.splits(); split < last; ++split) {
    attention.open(split);
    attention.score();
    attention.mix();
    attention.merge();
  }
  attention.finish();
}

template <class Kind>
void attend_apart(Kind& attention, int first, int last, float* partials) {
  for (int split = first; split < last; ++split) {
    attention.open(split, partials + (split - first) * attention.split_floats());
    attention.score();
    attention.mix();
  }
}

template <class Kind>
void add_weights(Kind& attention, Strided out) {
  for (auto [split, last] = attention.splits(); split < last; ++split) {
    attention.open(split);
    attention.score();
    attention.add_split_weights(out);
  }
}

}  // namespace headlong::HEADLONG_TARGET
