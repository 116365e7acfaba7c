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

class Attention : Softmax {
 public:
  static std::size_t scratch(int queries, int keys, int head_size) {
    const std::size_t padded = round_up(head_size, kLineFloats);
    return Softmax::scratch(queries, keys) + padded * (kPanelOutputs + 2 * queries);
  }

  explicit Attention(const AttentionTask& task)
      : Softmax(task),
        panel_(task.scratch + Softmax::scratch(queries_, task.key_count)),
        staged_(panel_ + padded_ * kPanelOutputs),
        mixed_(staged_ + padded_ * queries_) {}

  void run() {
    stage_queries();
    for (int key = oldest() / kPanelOutputs * kPanelOutputs; key < task_.key_count;
         key += kPanelOutputs) {
      score_panel(key);
    }
    for (int query = 0; query < queries_; ++query) soften(query);
    const Tiling tiling(queries_, kMixQueries);
    for (int tile = 0; tile < tiling.count(); ++tile) mix(tiling.first(tile), tiling.height(tile));
  }

 private:
  using Keys = Widened<Storage::kFloat32>;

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

  // Packs one vector of keys, and meanwhile asks for the keys a panel on.
  void pack_keys(int first_key, bool fetch_values, float* to) const {
    const float* keys[kLanes];
    const float* later[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      keys[lane] = key_at(first_key + lane);
      later[lane] = key_at(first_key + lane + kPanelOutputs);
    }
    for (std::ptrdiff_t at = 0; at < padded_; at += kLanes) {
      constexpr int kSquaresInLine = kLineFloats / kLanes;
      for (auto lane = at / kLanes % kSquaresInLine; lane < kLanes; lane += kSquaresInLine) {
        prefetch(address_of(later[lane] + at));
        if (fetch_values) prefetch(address_of(keys[lane] + task_.value_offset + at));
      }
      Vec square[kLanes];
      load_transposed(keys, at, square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane)
        store(to + (at + lane) * kPanelOutputs, square[lane]);
    }
  }

  // Packs a panel of keys as if they were weights, once for all the queries.
  void score_panel(int first_key) {
    // Values that lie together come in behind the arithmetic, as a layer's next weights do.
    const std::uintptr_t values = address_of(key_at(first_key) + task_.value_offset);
    const std::uintptr_t span =
        address_of(key_at(first_key + kPanelOutputs - 1)) - address_of(key_at(first_key));
    const bool together = span < 2 * padded_ * kPanelOutputs * sizeof(float);
    pack_keys(first_key, !together, panel_);
    // The scores of keys that do not exist are never read.
    if (first_key + kLanes < task_.key_count) {
      pack_keys(first_key + kLanes, !together, panel_ + kLanes);
    }
    const Tiling tiling(queries_, kTileRows);
    for (int tile = 0; tile < tiling.count(); ++tile) {
      const int first = tiling.first(tile);
      const Strided out{scores_ + first * stride_ + first_key, stride_};
      const int ahead_step = together && tile == 0 ? sizeof(Vec) : 0;
      multiply_rows<Keys, 1>({staged_ + first * padded_, key_panel(), values, ahead_step, out},
                             tiling.height(tile));
    }
  }

  // Continues the queries' sums over keys [from, to), whose table entries entry(key) gives.
  template <int Queries, int Vectors, class Entry>
  void mix_tile(int first, int offset, int from, int to, const Entry& entry) {
    Vec sums[Queries][Vectors];
    const std::ptrdiff_t padded = padded_;
    float* mixed = mixed_ + first * padded + offset;
    const float* weights = scores_ + first * stride_;
#pragma GCC unroll 32
    for (std::ptrdiff_t at = 0; at < std::ptrdiff_t{Queries} * Vectors; ++at) {
      sums[at / Vectors][at % Vectors] =
          load(mixed + at / Vectors * padded + at % Vectors * kLanes);
    }
    for (int key = from; key < to; ++key) {
      const float* value = task_.keys[entry(key)] + task_.value_offset + offset;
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
    for (std::ptrdiff_t at = 0; at < std::ptrdiff_t{Queries} * Vectors; ++at) {
      store(mixed + at / Vectors * padded + at % Vectors * kLanes,
            sums[at / Vectors][at % Vectors]);
    }
  }

  template <int Queries, class Entry>
  void mix_keys(int first, int height, int from, int to, const Entry& entry) {
    if constexpr (Queries > 1) {
      if (height < Queries) {
        mix_keys<Queries - 1>(first, height, from, to, entry);
        return;
      }
    }
    if (from >= to) return;
    int offset = 0;
    if constexpr (2 * Queries <= kMixQueries) {
      // Few queries leave registers for more chains, which hide the latency of the multiply-add.
      for (; offset + 2 * kMixVectors * kLanes <= padded_; offset += 2 * kMixVectors * kLanes) {
        mix_tile<Queries, 2 * kMixVectors>(first, offset, from, to, entry);
      }
    }
    for (; offset + kMixVectors * kLanes <= padded_; offset += kMixVectors * kLanes) {
      mix_tile<Queries, kMixVectors>(first, offset, from, to, entry);
    }
    for (; offset < padded_; offset += kLanes) mix_tile<Queries, 1>(first, offset, from, to, entry);
  }

  void mix_alone(int query, int from, int to) {
    const AttentionMask& seen = mask(query);
    mix_keys<1>(query, 1, from, to,
                [&](int key) { return key < seen.prefix ? key : seen.extras[key - seen.prefix]; });
  }

  // The queries share each load of the values they all see. Before and after, each goes alone.
  void mix(int first, int height) {
    int shared_end = mask(first).prefix;
    int shared_begin = 0;
    for (int query = first; query < first + height; ++query) {
      shared_begin = most(shared_begin, begin(mask(query)));
      shared_end = least(shared_end, mask(query).prefix);
    }
    shared_begin = least(shared_begin, shared_end);
    std::memset(mixed_ + first * padded_, 0, height * padded_ * sizeof(float));
    for (int query = first; query < first + height; ++query) {
      mix_alone(query, begin(mask(query)), shared_begin);
    }
    mix_keys<kMixQueries>(first, height, shared_begin, shared_end, [](int key) { return key; });
    for (int query = first; query < first + height; ++query) {
      mix_alone(query, most(shared_end, begin(mask(query))), end(mask(query)));
      float* out = head_of(task_.out, query);
      const float* mixed = mixed_ + query * padded_;
      const float scale = 1.0F / totals_[query];
      for (int at = 0; at < task_.head_size; ++at) out[at] = mixed[at] * scale;
    }
  }

  float* panel_;
  float* staged_;
  float* mixed_;
};

}  // namespace headlong::HEADLONG_TARGET
