// Attention on AMX: queries, keys, weights and values are rounded to bfloat16, and summed in
// float32.
//
// A score depends on its query and its key alone. Values are mixed in steps of 32 of the keys that
// a row sees, counted from its first. Where those are the table's own steps, the tiles mix them for
// many rows at once, with weights of zero for the keys that a row does not attend to. The steps
// that hold a row's extras go to a vector kernel with the same arithmetic. So does a row whose sums
// are not finite, since zero times a value that it does not see may be the cause.
#pragma once

#include "kernels/amx.h"
#include "kernels/softmax.h"

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_TILES

class AmxAttention : Softmax {
 public:
  static std::size_t scratch(int queries, int keys, int head_size) {
    const std::size_t width = round_up(head_size, kGroup);
    const std::size_t length = round_up(keys, kGroup);
    const int rows = round_up(queries, kAmxRows);
    const std::size_t halves = (rows + kPanelOutputs + length) * width + kRoundQueries * length;
    return Softmax::scratch(rows, keys) + kRoundQueries * width + halves / 2;
  }

  explicit AmxAttention(const AttentionTask& task)
      : Softmax(task),
        head_steps_(round_up(task.head_size, kGroup) / kGroup),
        key_steps_(round_up(task.key_count, kGroup) / kGroup),
        mixed_(task.scratch + Softmax::scratch(round_up(queries_, kAmxRows), task.key_count)),
        staged_(mixed_ + kRoundQueries * head_steps_ * kGroup),
        keys_(staged_ + amx_tiles(queries_) * head_steps_ * kAmxWords),
        values_(keys_ + head_steps_ * kStepWords),
        weights_(values_ + head_steps_ * key_steps_ * kStepWords) {}

  void run() {
    Amx amx;
    stage_queries();
    const int first_step = oldest() / kGroup;
    for (int step = first_step; step < key_steps_; ++step) score(amx, step * kGroup);
    int shared = 0;
    for (int row = 0; row < task_.rows; ++row) shared = most(shared, shared_end(task_.masks[row]));
    for (int key = first_step * kGroup; key < shared; key += kGroup) pack_values(key);
    for (int first = 0; first < queries_; first += kRoundQueries) {
      mix(amx, first, least(first + kRoundQueries, queries_));
    }
  }

 private:
  static constexpr int kRoundQueries = 2 * kAmxRows;
  static constexpr std::ptrdiff_t kStepWords = 2 * kAmxWords;

  // The tiles mix a row's keys up to here.
  static int shared_end(const AttentionMask& seen) {
    return seen.extra_count == 0 ? seen.prefix : seen.prefix / kGroup * kGroup;
  }

  // The cache pads a head to whole vectors, and a step takes two.
  [[nodiscard]] Vec part_of(const float* head, std::ptrdiff_t at) const {
    return at < padded_ ? load(head + at) : Vec{};
  }

  [[nodiscard]] Bits step_of(const float* head, std::ptrdiff_t step) const {
    return bfloat16_pairs(load(head + step * kGroup), part_of(head, step * kGroup + kLanes));
  }

  void stage_queries() {
    for (int query = 0; query < queries_; ++query) {
      const float* head = head_of(task_.queries, query);
      const auto part = [&](int at) {
        return load_up_to(head + at, task_.head_size - at) * task_.scale;
      };
      for (int step = 0; step < head_steps_; ++step) {
        store(staged_ + amx_row_at(query, head_steps_) + step * kAmxWords,
              bfloat16_pairs(part(step * kGroup), part(step * kGroup + kLanes)));
      }
    }
  }

  // Packs one vector of keys, and meanwhile asks for their values and for the keys a panel on.
  void pack_keys(int first_key, float* to) const {
    for (std::ptrdiff_t step = 0; step < head_steps_; ++step) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* key = key_at(first_key + lane);
        const float* later = key_at(first_key + lane + kPanelOutputs);
        for (std::ptrdiff_t at = step * kGroup; at < (step + 1) * kGroup; at += kLineFloats) {
          prefetch(address_of(later + at));
          prefetch(address_of(key + task_.value_offset + at));
        }
        square[lane] = bit_cast<Vec>(step_of(key, step));
      }
      transpose(square);
#pragma GCC unroll 16
      for (std::ptrdiff_t word = 0; word < kLanes; ++word) {
        store(to + step * kStepWords + word * kPanelOutputs, square[word]);
      }
    }
  }

  void score(Amx& amx, int first_key) {
    pack_keys(first_key, keys_);
    // The scores of keys that do not exist are never read.
    if (first_key + kLanes < task_.key_count) pack_keys(first_key + kLanes, keys_ + kLanes);
    for (int first = 0; first < queries_; first += kRoundQueries) {
      with_amx_sums(amx, queries_ - first, [&](auto sums) {
        const float* rows = staged_ + amx_row_at(first, head_steps_);
        for (std::ptrdiff_t step = 0; step < head_steps_; ++step) {
          sums.add(rows + step * kAmxWords, head_steps_ * kAmxWords, keys_ + step * kStepWords,
                   [] {});
        }
        sums.store({scores_ + first * stride_ + first_key, stride_});
      });
    }
  }

  // The values are panels whose inputs are the keys: [32 of a head's elements][step].
  void pack_values(int first_key) {
    for (int word = 0; word < kLanes; ++word) {
      const float* low = key_at(first_key + word) + task_.value_offset;
      const float* high = key_at(first_key + word + kLanes) + task_.value_offset;
      float* to = values_ + first_key / kGroup * kStepWords + std::ptrdiff_t{word} * kPanelOutputs;
      for (std::ptrdiff_t at = 0; at < padded_; at += kGroup, to += key_steps_ * kStepWords) {
        store(to, bfloat16_pairs(load(low + at), load(high + at)));
        store(to + kLanes, bfloat16_pairs(part_of(low, at + kLanes), part_of(high, at + kLanes)));
      }
    }
  }

  // A step of a query's weights for keys [from, to). `soften` leaves zeros in the rest of a vector.
  [[nodiscard]] Bits weight_pairs(int query, int first_key, int from, int to) const {
    const auto part = [&](int key) {
      return key + kLanes > from && key < to ? load(scores_ + query * stride_ + key) : Vec{};
    };
    return bfloat16_pairs(part(first_key), part(first_key + kLanes));
  }

  // Continues a query's sums from key `from` on, with the bits that the tiles would give.
  void mix_alone(int query, int from, float* mixed) const {
    const AttentionMask& seen = mask(query);
    for (int first = from / kGroup * kGroup; first < end(seen) && from < end(seen);
         first += kGroup) {
      const Bits pairs = weight_pairs(query, first, from, end(seen));
      alignas(kLineBytes) float weights[kGroup];
      store(weights, low_of(pairs));
      store(weights + kLanes, high_of(pairs));
      for (std::ptrdiff_t step = 0; step < head_steps_; ++step) {
        Vec chains[2][2] = {};
#pragma GCC unroll 2
        for (int chain = 0; chain < 2; ++chain) {
          const int last = least(first + (chain + 1) * kLanes, end(seen));
          for (int key = most(first + chain * kLanes, from); key < last; ++key) {
            const int entry = key < seen.prefix ? key : seen.extras[key - seen.prefix];
            const Bits value = step_of(task_.keys[entry] + task_.value_offset, step);
            const Vec weight = splat(weights[key - first]);
            chains[chain][0] = multiply_add(weight, low_of(value), chains[chain][0]);
            chains[chain][1] = multiply_add(weight, high_of(value), chains[chain][1]);
          }
        }
        float* sums = mixed + step * kGroup;
        store(sums, load(sums) + (chains[0][0] + chains[1][0]));
        store(sums + kLanes, load(sums + kLanes) + (chains[0][1] + chains[1][1]));
      }
    }
  }

  void mix(Amx& amx, int first, int last) {
    int first_step = static_cast<int>(key_steps_);
    int last_step = 0;
    for (int query = first; query < last; ++query) {
      first_step = least(first_step, begin(mask(query)) / kGroup);
      last_step = most(last_step, round_up(shared_end(mask(query)), kGroup) / kGroup);
    }
    for (int query = first; query < last; ++query) {
      soften(query);
      const int from = begin(mask(query));
      const int to = shared_end(mask(query));
      float* row = weights_ + amx_row_at(query - first, key_steps_);
      for (int step = first_step; step < last_step; ++step) {
        store(row + step * kAmxWords, weight_pairs(query, step * kGroup, from, to));
      }
    }
    const std::ptrdiff_t width = head_steps_ * kGroup;
    for (std::ptrdiff_t panel = 0; panel < head_steps_; ++panel) {
      with_amx_sums(amx, last - first, [&](auto sums) {
        for (std::ptrdiff_t step = first_step; step < last_step; ++step) {
          sums.add(weights_ + step * kAmxWords, key_steps_ * kAmxWords,
                   values_ + (panel * key_steps_ + step) * kStepWords, [] {});
        }
        sums.store({mixed_ + panel * kPanelOutputs, width});
      });
    }
    for (int query = first; query < last; ++query) finish(query, mixed_ + (query - first) * width);
  }

  void finish(int query, float* mixed) const {
    Vec poison{};  // Zero times anything but an infinity or a NaN is zero.
    for (int at = 0; at < padded_; at += kLanes)
      poison = multiply_add(load(mixed + at), Vec{}, poison);
    int from = begin(mask(query));
    if (sum_lanes(poison) == 0.0F) {
      from = most(from, shared_end(mask(query)));
    } else {
      std::memset(mixed, 0, padded_ * sizeof(float));
    }
    mix_alone(query, from, mixed);
    float* out = head_of(task_.out, query);
    const float scale = 1.0F / totals_[query];
    for (int at = 0; at < task_.head_size; at += kLanes) {
      // A weight of zero can change the sign of a sum of zero. Adding zero clears it.
      store_up_to(out + at, task_.head_size - at, load(mixed + at) * scale + 0.0F);
    }
  }

  std::ptrdiff_t head_steps_;
  std::ptrdiff_t key_steps_;
  float* mixed_;
  // These hold pairs of bfloat16s.
  float* staged_;
  float* keys_;
  float* values_;
  float* weights_;
};

#endif

}  // namespace headlong::HEADLONG_TARGET
