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
#include "kernels/splits.h"

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_TILES

class AmxAttention : public Splits {
 public:
  static std::size_t scratch(int queries, int entries, int head_size) {
    const std::size_t width = round_up(head_size, kGroup);
    const int rows = round_up(queries, kAmxRows);
    const std::size_t halves =
        (rows + kPanelOutputs + kSplitKeys) * width + std::size_t{kRoundQueries} * kSplitKeys;
    return Splits::scratch(queries, rows, entries, head_size) + kRoundQueries * width + halves / 2;
  }

  explicit AmxAttention(const AttentionTask& task)
      : Splits(task),
        head_steps_(round_up(size_, kGroup) / kGroup),
        mixed_(scores_of(round_up(queries_, kAmxRows))),
        staged_(mixed_ + kRoundQueries * head_steps_ * kGroup),
        keys_(staged_ + amx_tiles(queries_) * head_steps_ * kAmxWords),
        values_(keys_ + head_steps_ * kStepWords),
        weights_(values_ + head_steps_ * kKeySteps * kStepWords) {
    for (int query = 0; query < queries_; ++query) {
      const float* head = head_of(task_.queries, query);
      for (int step = 0; step < head_steps_; ++step) {
        store(staged_ + amx_row_at(query, head_steps_) + step * kAmxWords,
              bfloat16_pairs(query_part(head, step * kGroup),
                             query_part(head, step * kGroup + kLanes)));
      }
    }
  }

  void score() {
    Amx amx;
    for (int key = entries_.widened(kGroup).begin; key < entries_.end; key += kGroup)
      score(amx, key);
  }

  void mix() {
    Amx amx;
    const KeyRange shared = shared_by(0, queries_);
    with_reader(task_.source.values, [&](auto reader) {
      for (int key = shared.begin; key < shared.end; key += kGroup) pack_values(reader, key);
    });
    for (int first = 0; first < queries_; first += kRoundQueries) {
      mix(amx, first, least(first + kRoundQueries, queries_));
    }
  }

 private:
  static constexpr int kRoundQueries = 2 * kAmxRows;
  static constexpr std::ptrdiff_t kStepWords = 2 * kAmxWords;
  static constexpr std::ptrdiff_t kKeySteps = kSplitKeys / kGroup;

  // The keys of a row that the tiles mix.
  [[nodiscard]] KeyRange shared_of(const AttentionMask& seen) const {
    const int end = seen.extra_count == 0 ? seen.prefix : seen.prefix / kGroup * kGroup;
    return keys_of(seen).within({0, end - base_});
  }

  // The whole steps that hold those of any of these queries.
  [[nodiscard]] KeyRange shared_by(int first, int last) const {
    KeyRange hull{kSplitKeys, 0};
    for (int query = first; query < last; ++query) {
      if (const KeyRange keys = shared_of(mask(query)); !keys.empty()) {
        hull = {least(hull.begin, keys.begin), most(hull.end, keys.end)};
      }
    }
    return hull.widened(kGroup);
  }

  // The cache pads a head to whole vectors, and a step takes two.
  template <class Reader>
  [[nodiscard]] Vec part_of(Reader reader, Row row, std::ptrdiff_t at) const {
    return at < padded_ ? reader.floats(row, at) : Vec{};
  }

  template <class Reader>
  [[nodiscard]] Bits step_of(Reader reader, Row row, std::ptrdiff_t step) const {
    return bfloat16_pairs(reader.floats(row, step * kGroup),
                          part_of(reader, row, step * kGroup + kLanes));
  }

  void fetch(const HeadRows& rows, int entry) const {
    const std::uintptr_t row = address_of(row_of(rows, entry).data);
    for (int at = 0; at < rows.row_bytes; at += kLineBytes) prefetch(row + at);
  }

  // Packs one vector of keys, and meanwhile asks for their values and for the keys a panel on.
  template <class Reader>
  void pack_keys(Reader reader, int first_key, float* to) const {
    Row rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      rows[lane] = row_of(task_.source.keys, first_key + lane);
      fetch(task_.source.keys, first_key + lane + kPanelOutputs);
      fetch(task_.source.values, first_key + lane);
    }
    for (std::ptrdiff_t step = 0; step < head_steps_; ++step) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane)
        square[lane] = bit_cast<Vec>(step_of(reader, rows[lane], step));
      transpose(square);
#pragma GCC unroll 16
      for (std::ptrdiff_t word = 0; word < kLanes; ++word) {
        store(to + step * kStepWords + word * kPanelOutputs, square[word]);
      }
    }
  }

  void score(Amx& amx, int first_key) {
    with_reader(task_.source.keys, [&](auto reader) {
      // The scores of keys that no row sees are never read.
      for (int half = 0; half < kGroup && first_key + half < entries_.end; half += kLanes) {
        pack_keys(reader, first_key + half, keys_ + half);
      }
    });
    for (int first = 0; first < queries_; first += kRoundQueries) {
      with_amx_sums(amx, queries_ - first, [&](auto sums) {
        const float* rows = staged_ + amx_row_at(first, head_steps_);
        for (std::ptrdiff_t step = 0; step < head_steps_; ++step) {
          sums.add(rows + step * kAmxWords, head_steps_ * kAmxWords, keys_ + step * kStepWords,
                   [] {});
        }
        sums.store({scores_of(first) + first_key, stride_});
      });
    }
  }

  // The values are panels whose inputs are the keys: [32 of a head's elements][step].
  template <class Reader>
  void pack_values(Reader reader, int first_key) {
    for (int word = 0; word < kLanes; ++word) {
      const Row low = row_of(task_.source.values, first_key + word);
      const Row high = row_of(task_.source.values, first_key + word + kLanes);
      float* to = values_ + first_key / kGroup * kStepWords + std::ptrdiff_t{word} * kPanelOutputs;
      for (std::ptrdiff_t at = 0; at < padded_; at += kGroup, to += kKeySteps * kStepWords) {
        store(to, bfloat16_pairs(reader.floats(low, at), reader.floats(high, at)));
        store(to + kLanes, bfloat16_pairs(part_of(reader, low, at + kLanes),
                                          part_of(reader, high, at + kLanes)));
      }
    }
  }

  // A step of a query's weights for these keys. `soften` leaves zeros in the rest of a vector.
  [[nodiscard]] Bits weight_pairs(int query, int first_key, KeyRange keys) const {
    const auto part = [&](int key) {
      return keys.within({key, key + kLanes}).empty() ? Vec{} : load(scores_of(query) + key);
    };
    return bfloat16_pairs(part(first_key), part(first_key + kLanes));
  }

  // Continues a query's sums over these keys, with the bits that the tiles would give.
  template <class Reader>
  void mix_alone(Reader reader, int query, KeyRange keys, float* mixed) const {
    const AttentionMask& seen = mask(query);
    for (int first = keys.widened(kGroup).begin; first < keys.end; first += kGroup) {
      const Bits pairs = weight_pairs(query, first, keys);
      alignas(kLineBytes) float weights[kGroup];
      store(weights, low_of(pairs));
      store(weights + kLanes, high_of(pairs));
      for (std::ptrdiff_t step = 0; step < head_steps_; ++step) {
        Vec chains[2][2] = {};
#pragma GCC unroll 2
        for (int chain = 0; chain < 2; ++chain) {
          const KeyRange own = keys.within({first + chain * kLanes, first + (chain + 1) * kLanes});
          for (int key = own.begin; key < own.end; ++key) {
            const Bits value =
                step_of(reader, row_of(task_.source.values, entry_of(seen, key)), step);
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
    const KeyRange shared = shared_by(first, last);
    for (int query = first; query < last; ++query) {
      const KeyRange keys = order_scores(query);
      find_peak(query, keys);
      soften(query, keys);
      const KeyRange own = shared_of(mask(query));
      float* row = weights_ + amx_row_at(query - first, kKeySteps);
      for (int key = shared.begin; key < shared.end; key += kGroup) {
        store(row + key / kGroup * kAmxWords, weight_pairs(query, key, own));
      }
    }
    const std::ptrdiff_t width = head_steps_ * kGroup;
    for (std::ptrdiff_t panel = 0; panel < head_steps_; ++panel) {
      with_amx_sums(amx, last - first, [&](auto sums) {
        for (std::ptrdiff_t step = shared.begin / kGroup; step < shared.end / kGroup; ++step) {
          sums.add(weights_ + step * kAmxWords, kKeySteps * kAmxWords,
                   values_ + (panel * kKeySteps + step) * kStepWords, [] {});
        }
        sums.store({mixed_ + panel * kPanelOutputs, width});
      });
    }
    for (int query = first; query < last; ++query)
      complete(query, mixed_ + (query - first) * width);
  }

  void complete(int query, float* mixed) const {
    Vec poison{};  // Zero times anything but an infinity or a NaN is zero.
    for (int at = 0; at < padded_; at += kLanes)
      poison = multiply_add(load(mixed + at), Vec{}, poison);
    KeyRange left = keys_of(mask(query));
    if (sum_lanes(poison) == 0.0F) {
      left.begin = most(left.begin, shared_of(mask(query)).end);
    } else {
      std::memset(mixed, 0, padded_ * sizeof(float));
    }
    with_reader(task_.source.values, [&](auto reader) { mix_alone(reader, query, left, mixed); });
    for (int at = 0; at < padded_; at += kLanes) store(partial_of(query) + at, load(mixed + at));
  }

  std::ptrdiff_t head_steps_;
  float* mixed_;
  // These hold pairs of bfloat16s.
  float* staged_;
  float* keys_;
  float* values_;
  float* weights_;
};

#endif

}  // namespace headlong::HEADLONG_TARGET
