// Attention whose result for a row depends only on the keys it sees and their order.
//
// A score is one chain of multiply-adds, so it does not matter which lane computes it. Each row
// then moves the scores it sees side by side, so that the softmax sums them in the same lanes
// whatever else the table holds, and mixes the values in one chain in the same order.
#pragma once

#include "kernels/softmax.h"
#include "kernels/tile.h"

namespace headlong::HEADLONG_TARGET {

// The value mixer keeps kMixQueries x kMixVectors accumulators in registers.
constexpr int kMixQueries = 6;
constexpr int kMixVectors = kRegisters / 8;
// So many keys' values stay in the first-level cache while all queries mix them.
constexpr int kMixKeys = 32;
// Keys are fetched this far ahead of their turn, and then the first values.
constexpr int kLeadKeys = 32;

class Attention : Softmax {
 public:
  static std::size_t scratch(int queries, int keys, int head_size) {
    const std::size_t padded = round_up(head_size, kLineFloats);
    return Softmax::scratch(queries, keys) + padded * (kPanelOutputs + 2 * queries) +
           std::size_t{2} * queries;
  }

  explicit Attention(const AttentionTask& task)
      : Softmax(task),
        panel_(task.scratch + Softmax::scratch(queries_, task.key_count)),
        staged_(panel_ + padded_ * kPanelOutputs),
        mixed_(staged_ + padded_ * queries_),
        shared_(mixed_ + padded_ * queries_),
        first_key_(oldest() / kPanelOutputs * kPanelOutputs) {}

  void run() {
    for (int key = first_key_; key < first_key_ + kLeadKeys; ++key) fetch(in_turn(key));
    stage_queries();
    for (int key = first_key_; key < task_.key_count; key += kPanelOutputs) score_panel(key);
    for (int query = 0; query < queries_; ++query) soften(query);
    mix();
  }

 private:
  using Keys = Widened<Storage::kFloat32>;

  struct KeyRange {
    int begin;
    int end;
  };

  [[nodiscard]] Panels key_panel() const {
    return {reinterpret_cast<std::byte*>(panel_),
            0,
            static_cast<int>(padded_),
            Storage::kFloat32,
            nullptr,
            kPanelOutputs};
  }

  void stage_queries() {
    const Tiling tiling(queries_, kTileRows);
    for (int tile = 0; tile < tiling.count(); ++tile) {
      const int first = tiling.first(tile);
      const int height = tiling.height(tile);
      for (int row = 0; row < height; ++row) {
        const float* query = head_of(task_.queries, first + row);
        Keys::stage_row(staged_ + first * padded_, row, height, key_panel(), [&](int at) {
          return load_up_to(query + at, task_.head_size - at) * task_.scale;
        });
      }
    }
  }

  // What is read in this turn: a key or, past the last of those, a value.
  [[nodiscard]] const float* in_turn(int turn) const {
    if (turn < task_.key_count) return task_.keys[turn];
    return key_at(turn - task_.key_count + first_key_) + task_.value_offset;
  }

  void fetch(const float* head) const {
    for (int at = 0; at < padded_; at += kLineFloats) prefetch(address_of(head + at));
  }

  void pack_keys(int first_key, float* to) const {
    const float* keys[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) keys[lane] = key_at(first_key + lane);
    for (std::ptrdiff_t at = 0; at < padded_; at += kLanes) {
      Vec square[kLanes];
      load_transposed(keys, at, square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane)
        store(to + (at + lane) * kPanelOutputs, square[lane]);
    }
  }

  // Packs a panel of keys as if they were weights, once for all the queries.
  void score_panel(int first_key) {
    // Later keys that lie together come in behind the arithmetic, as a layer's next weights do.
    const int later = first_key + kLeadKeys;
    const float* ahead = in_turn(later);
    const bool together =
        in_turn(later + kPanelOutputs - 1) == ahead + (kPanelOutputs - 1) * padded_;
    for (int half = 0; half < kPanelOutputs; half += kLanes) {
      for (int key = 0; !together && key < kLanes; ++key) fetch(in_turn(later + half + key));
      // The scores of keys that do not exist are never read.
      if (first_key + half < task_.key_count) pack_keys(first_key + half, panel_ + half);
    }
    const Tiling tiling(queries_, kTileRows);
    const int step = together ? (int{sizeof(Vec)} + tiling.count() - 1) / tiling.count() : 0;
    for (int tile = 0; tile < tiling.count(); ++tile) {
      const int first = tiling.first(tile);
      const Strided out{scores_ + first * stride_ + first_key, stride_};
      multiply_rows<Keys, 1>({staged_ + first * padded_, key_panel(),
                              address_of(ahead) + 2 * padded_ * step * tile, step, out},
                             tiling.height(tile));
    }
  }

  // Continues the queries' sums over keys [from, to), whose table entries entry(key) gives.
  template <int Queries, int Vectors, bool Fetches, class Entry>
  void mix_tile(int first, int offset, int from, int to, const Entry& entry) {
    constexpr int kSums = Queries * Vectors;
    Vec sums[Queries][Vectors];
    const std::ptrdiff_t padded = padded_;
    float* mixed = mixed_ + first * padded + offset;
    const float* weights = scores_ + first * stride_;
#pragma GCC unroll 32
    for (std::ptrdiff_t at = 0; at < kSums; ++at) {
      sums[at / Vectors][at % Vectors] =
          load(mixed + at / Vectors * padded + at % Vectors * kLanes);
    }
    for (int key = from; key < to; ++key) {
      const float* value = task_.keys[entry(key)] + task_.value_offset + offset;
      if constexpr (Fetches) {
        const float* later = key_at(key + kMixKeys) + task_.value_offset + offset;
        for (int at = 0; at < Vectors * kLanes; at += kLineFloats) prefetch(address_of(later + at));
      }
#pragma GCC unroll 8
      for (int query = 0; query < Queries; ++query) {
        const Vec weight = splat(weights[query * stride_ + key]);
#pragma GCC unroll 8
        for (std::ptrdiff_t part = 0; part < Vectors; ++part) {
          sums[query][part] = multiply_add(weight, load(value + part * kLanes), sums[query][part]);
        }
      }
    }
#pragma GCC unroll 32
    for (std::ptrdiff_t at = 0; at < kSums; ++at) {
      store(mixed + at / Vectors * padded + at % Vectors * kLanes,
            sums[at / Vectors][at % Vectors]);
    }
  }

  template <int Queries, bool Fetches = false, class Entry>
  void mix_keys(int first, int height, int from, int to, const Entry& entry) {
    if constexpr (Queries > 1) {
      if (height < Queries) {
        mix_keys<Queries - 1, Fetches>(first, height, from, to, entry);
        return;
      }
    }
    if (from >= to) return;
    int offset = 0;
    if constexpr (2 * Queries <= kMixQueries) {
      // Few queries leave registers for more chains, which hide the latency of the multiply-add.
      for (; offset + 2 * kMixVectors * kLanes <= padded_; offset += 2 * kMixVectors * kLanes) {
        mix_tile<Queries, 2 * kMixVectors, Fetches>(first, offset, from, to, entry);
      }
    }
    for (; offset + kMixVectors * kLanes <= padded_; offset += kMixVectors * kLanes) {
      mix_tile<Queries, kMixVectors, Fetches>(first, offset, from, to, entry);
    }
    for (; offset < padded_; offset += kLanes)
      mix_tile<Queries, 1, Fetches>(first, offset, from, to, entry);
  }

  void mix_alone(int query, int from, int to) {
    const AttentionMask& seen = mask(query);
    mix_keys<1>(query, 1, from, to,
                [&](int key) { return key < seen.prefix ? key : seen.extras[key - seen.prefix]; });
  }

  // A tile's queries share each load of the values they all see. Before and after, each goes alone.
  void mix() {
    std::memset(mixed_, 0, queries_ * padded_ * sizeof(float));
    const Tiling tiling(queries_, kMixQueries);
    const auto shared_by = [&](std::ptrdiff_t tile) { return load<KeyRange>(shared_ + 2 * tile); };
    for (int tile = 0; tile < tiling.count(); ++tile) {
      const int last = tiling.first(tile + 1);
      KeyRange shared{0, task_.key_count};
      for (int query = tiling.first(tile); query < last; ++query) {
        shared = {most(shared.begin, begin(mask(query))), least(shared.end, mask(query).prefix)};
      }
      shared.begin = least(shared.begin, shared.end);
      store(shared_ + std::ptrdiff_t{2} * tile, shared);
      for (int query = tiling.first(tile); query < last; ++query) {
        mix_alone(query, begin(mask(query)), shared.begin);
      }
    }
    const auto itself = [](int key) { return key; };
    for (int key = first_key_; key < task_.key_count; key += kMixKeys) {
      for (int tile = 0; tile < tiling.count(); ++tile) {
        const int from = most(key, shared_by(tile).begin);
        const int to = least(key + kMixKeys, shared_by(tile).end);
        if (tile == 0) {
          mix_keys<kMixQueries, true>(tiling.first(tile), tiling.height(tile), from, to, itself);
        } else {
          mix_keys<kMixQueries>(tiling.first(tile), tiling.height(tile), from, to, itself);
        }
      }
    }
    for (int tile = 0; tile < tiling.count(); ++tile) {
      for (int query = tiling.first(tile); query < tiling.first(tile + 1); ++query) {
        mix_alone(query, most(shared_by(tile).end, begin(mask(query))), end(mask(query)));
        float* out = head_of(task_.out, query);
        const float* mixed = mixed_ + query * padded_;
        const float scale = 1.0F / totals_[query];
        for (int at = 0; at < task_.head_size; ++at) out[at] = mixed[at] * scale;
      }
    }
  }

  float* panel_;
  float* staged_;
  float* mixed_;
  float* shared_;  // A KeyRange for each tile of the mixer.
  int first_key_;
};

}  // namespace headlong::HEADLONG_TARGET
