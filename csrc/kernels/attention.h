// Attention on vector units, in float32 or in 16-bit integers.
//
// A panel of keys or values is read once, and packed for all queries of the task. A score is one
// chain of multiply-adds, so it does not matter which lane computes it. The values are mixed in one
// chain too, in the table's order, with a weight of zero for those that a query does not see.
#pragma once

#include "kernels/splits.h"

namespace headlong::HEADLONG_TARGET {

#ifdef HEADLONG_TILES
constexpr RowFormat kRoundedRows = RowFormat::kBFloat16;
#elif defined(HEADLONG_NEON)
constexpr RowFormat kRoundedRows = RowFormat::kFloat32;
#else
constexpr RowFormat kRoundedRows = RowFormat::kInt16;
#endif

struct FloatOperands {
  using Sum = Vec;
  static constexpr int kPerWord = 1;
  static Vec spread(const float* word) { return splat(*word); }
  static Vec add(Vec sum, Vec packed, Vec word) { return multiply_add(word, packed, sum); }
};

#ifndef HEADLONG_NEON
// Each key, value and query has a scale, and so have a query's weights in a split. The sums are
// exact, and take half the instructions.
struct IntegerOperands {
  using Sum = Ints;
  static constexpr int kPerWord = 2;
  static Ints spread(const float* word) { return splat_word(word); }
  static Ints add(Ints sum, Ints packed, Ints word) { return dot_pairs(sum, packed, word); }
};
#endif

template <class Operands>
class Attention : public Splits {
 public:
  static std::size_t scratch(int queries, int entries, int head_size) {
    const std::size_t width = round_up(head_size, kGroup);
    return Splits::scratch(queries, queries + 2, entries, head_size) +
           width * (kPanelKeys + kRunKeys + 2 + queries) + std::size_t{4} * queries;
  }

  explicit Attention(const AttentionTask& task)
      : Splits(task),
        columns_(kIntegers ? width_ : padded_),
        tiling_(queries_, kTileQueries),
        value_scales_(scores_of(queries_)),
        panel_(scores_of(queries_ + 2)),
        spare_(panel_ + width_ * kPanelKeys),
        staged_(spare_ + width_ * (kRunKeys + 2)),
        query_scales_(staged_ + width_ * queries_),
        weight_scales_(query_scales_ + queries_),
        hulls_(weight_scales_ + queries_) {
    // While a panel is packed and multiplied, the next comes in at an even pace.
    const int all = Lookahead::kWhole;
    const int packing = all / (kPackingQueries + queries_) * kPackingQueries;
    const int vectors = kPanelKeys * static_cast<int>(columns_) / kLanes / kPerWord;
    packing_credit_ = packing / vectors + 1;
    product_credit_ = (all - packing) / vectors / tiling_.count() + 1;
    for (int query = 0; query < queries_; ++query) stage(query);
  }

  void score() {
    // Nothing has asked for the first panel, and a short sequence has no other.
    if (!started_ && !entries_.empty()) {
      started_ = true;
      look_past(entries_.begin, false);
      if (entries_.end <= kPanelKeys) packing_credit_ = Lookahead::kWhole / kPanelKeys;
    }
    for (int tile = 0; tile < tiling_.count(); ++tile) {
      const KeyRange hull = entries_of(tiling_.first(tile), tiling_.first(tile + 1));
      store(hulls_ + std::ptrdiff_t{2} * tile, hull.widened(kKeyStep));
    }
    const int size = task_.source.keys.size;
    const int words = (size + kPerWord - 1) / kPerWord;
    for_each_panel(
        false, [&](auto reader, KeyRange panel) { pack_keys(reader, panel); },
        [&](int first, int height, KeyRange keys) {
          const int column = keys.begin % kPanelKeys;
          multiply<true>(height, round_up(keys.end - keys.begin, kLanes),
                         {.left = {staged_ + first * width_, width_},
                          .right = {panel_ + column, kPanelKeys},
                          .steps = words,
                          .out = {scores_of(first) + keys.begin, stride_},
                          .left_scales = query_scales_ + first,
                          .right_scales = key_scales_ + column});
        });
  }

  void mix() {
    for (int tile = 0; tile < tiling_.count(); ++tile) weigh(tile);
    for_each_panel(
        true, [&](auto reader, KeyRange panel) { pack_values(reader, panel); },
        [&](int first, int height, KeyRange keys) {
          multiply<false>(
              height, static_cast<int>(columns_),
              {.left = {scores_of(first) + keys.begin / kPerWord, stride_},
               .right = {panel_ + keys.begin % kPanelKeys / kPerWord * columns_, columns_},
               .steps = (keys.end - keys.begin) / kPerWord,
               .out = {partial_of(first), partial_floats()}});
        });
    if constexpr (kIntegers) {
      for (int query = 0; query < queries_; ++query) rescale(query);
    } else if (any_not_finite()) {
      mix_seen_alone();
    }
  }

 private:
  using Sum = typename Operands::Sum;
  static constexpr int kPerWord = Operands::kPerWord;
  static constexpr bool kIntegers = kPerWord == 2;
  static constexpr int kTileQueries = 6;
  // Keys are taken so many words at a time.
  static constexpr int kSteps = 4;
  static constexpr int kKeyStep = kSteps * kPerWord;
  // Packing a panel, which waits for memory, takes as long as multiplying it with so many queries.
  static constexpr int kPackingQueries = 8;
  static constexpr float kShortTop = 32767;

  struct Factors {
    Strided left;
    Strided right;
    int steps;
    Strided out;
    const float* left_scales = nullptr;
    const float* right_scales = nullptr;
  };

  [[nodiscard]] KeyRange hull_of(std::ptrdiff_t tile) const {
    return load<KeyRange>(hulls_ + 2 * tile);
  }

  void stage(int query) {
    const float* head = head_of(task_.queries, query);
    float* staged = staged_ + query * width_;
    for (int at = 0; at < width_; at += kLanes) store(staged + at, query_part(head, at));
    if constexpr (kIntegers) {
      Vec total{};
      Vec largest = splat(kMinMagnitude);
      for (int at = 0; at < width_; at += kLanes) {
        total += magnitude(load(staged + at));
        largest = most(largest, magnitude(load(staged + at)));
      }
      // No sum of products with a key may overflow, even if every channel is rounded up.
      const float room = 0x1p31F / kRowTop - static_cast<float>(width_);
      const float scale = most(sum_lanes(total) / room, max_lanes(largest) / kShortTop);
      query_scales_[query] = scale;
      const float reciprocal = 1.0F / scale;
      for (std::ptrdiff_t at = 0; at < width_; at += kLanes) {
        store(staged + at / 2,
              narrowed<std::uint16_t>(nearest_integer(load(staged + at) * reciprocal)));
      }
    }
  }

  template <class Pack, class Multiply>
  void for_each_panel(bool values, const Pack& pack, const Multiply& multiply_tile) {
    if (entries_.empty()) return;
    const KeyRange entries{entries_.widened(kRunKeys).begin, round_up(entries_.end, kKeyStep)};
    for (int key = entries.begin / kPanelKeys * kPanelKeys; key < entries.end; key += kPanelKeys) {
      const KeyRange panel = entries.within({key, key + kPanelKeys});
      look_past(panel.end, values);
      with_reader(values ? task_.source.values : task_.source.keys, [&](auto reader) {
        if constexpr (!kIntegers || decltype(reader)::kHasPairs) pack(reader, panel);
      });
      for (int tile = 0; tile < tiling_.count(); ++tile) {
        KeyRange keys = hull_of(tile).within(panel);
        if (!values) keys = keys.widened(kLanes);
        if (!keys.empty()) multiply_tile(tiling_.first(tile), tiling_.height(tile), keys);
      }
    }
  }

  [[nodiscard]] Row run_of(const HeadRows& rows, int entry) const {
    const KeySource& source = task_.source;
    return run_at(rows, source.table + base_ + entry, source.count - base_ - entry, spare_);
  }

  // [word of a head][key]
  template <class Reader>
  [[gnu::noinline]] void pack_keys(Reader reader, KeyRange panel) {
    const HeadRows& keys = task_.source.keys;
    const std::ptrdiff_t bytes = keys.row_bytes;
    const int size = keys.size;
    for (int first = panel.begin; first < panel.end; first += kRunKeys) {
      const Row run = run_of(keys, first);
      if constexpr (kIntegers) {
        std::memcpy(key_scales_ + first % kPanelKeys, run.scale_at, kRunKeys * sizeof(float));
        gather_value_scales(first);
      }
      for (int part = 0; part < least(kRunKeys, panel.end - first); part += kLanes) {
        const Row row = run.after(part, bytes);
        float* to = panel_ + (first + part) % kPanelKeys;
        for (std::ptrdiff_t at = 0; at < size; at += std::ptrdiff_t{kPerWord} * kLanes) {
          lookahead_.advance(packing_credit_ * kLanes);
          Vec square[kLanes];
          if constexpr (Reader::kFormat == RowFormat::kFloat32) {
            const float* floats[kLanes];
#pragma GCC unroll 16
            for (int lane = 0; lane < kLanes; ++lane)
              floats[lane] = reinterpret_cast<float*>(row.after(lane, bytes).data);
            load_transposed(floats, at, square);
          } else {
#pragma GCC unroll 16
            for (int lane = 0; lane < kLanes; ++lane) {
              const Row key = row.after(lane, bytes);
              square[lane] =
                  kIntegers ? bit_cast<Vec>(reader.pairs(key, at)) : reader.floats(key, at);
            }
            transpose(square);
          }
#pragma GCC unroll 16
          for (int word = 0; word < kLanes; ++word, to += kPanelKeys) store(to, square[word]);
        }
      }
    }
  }

  void gather_value_scales(int first) {
    const KeySource& source = task_.source;
    if (source.count - base_ - first >= kRunKeys &&
        lie_together(source.values, source.table + base_ + first)) {
      std::memcpy(value_scales_ + first, row_of(source.values, first).scale_at,
                  kRunKeys * sizeof(float));
    } else {
      for (int key = first; key < least(first + kRunKeys, entries_.end); ++key)
        value_scales_[key] = row_of(source.values, key).scale();
    }
  }

  // [word of keys][channel]
  template <class Reader>
  [[gnu::noinline]] void pack_values(Reader reader, KeyRange panel) {
    const HeadRows& values = task_.source.values;
    const std::ptrdiff_t bytes = values.row_bytes;
    const std::ptrdiff_t columns = columns_;
    const int credit = packing_credit_ * static_cast<int>(columns / kLanes);
    float* to = panel_ + panel.begin % kPanelKeys / kPerWord * columns;
    for (int first = panel.begin; first < panel.end; first += kRunKeys) {
      const Row run = run_of(values, first);
      for (int key = 0; key < least(kRunKeys, panel.end - first); key += kPerWord, to += columns) {
        if (key % kKeyStep == 0) lookahead_.advance(credit * kSteps);
        const Row row = run.after(key, bytes);
#pragma GCC unroll 2
        for (std::ptrdiff_t at = 0; at < columns; at += std::ptrdiff_t{kPerWord} * kLanes) {
          if constexpr (kIntegers) {
            const Bits low = reader.pairs(row, at);
            const Bits high = reader.pairs(row.after(1, bytes), at);
            store(to + at, low_halves(low, high));
            store(to + at + kLanes, low >> 16 | (high & 0xffff0000U));
          } else {
            store(to + at, reader.floats(row, at));
          }
        }
      }
    }
  }

  // Scores start from zero. Mixed values go on from the sums of earlier panels.
  template <bool Scores, int Rows, int Vectors>
  [[gnu::noinline]] void multiply_tile(const Factors& factors, std::ptrdiff_t column) {
    Sum sums[Rows][Vectors];
    float* out = factors.out.data + column;
    const std::ptrdiff_t out_stride = factors.out.stride;
    const auto for_each_sum = [&](const auto& use) __attribute__((always_inline)) {
#pragma GCC unroll 32
      for (std::ptrdiff_t at = 0; at < std::ptrdiff_t{Rows} * Vectors; ++at) {
        const std::ptrdiff_t row = at / Vectors;
        const std::ptrdiff_t part = at % Vectors;
        use(sums[row][part], out + row * out_stride + part * kLanes, row, part);
      }
    };
    for_each_sum([](Sum& sum, const float* at, auto...) { sum = Scores ? Sum{} : load<Sum>(at); });
    const float* left = factors.left.data;
    const float* right = factors.right.data + column;
    const std::ptrdiff_t left_stride = factors.left.stride;
    const std::ptrdiff_t right_stride = Scores ? kPanelKeys : factors.right.stride;
    const float* end = left + factors.steps;
    if (left >= end) __builtin_unreachable();
#pragma GCC unroll 1
    for (; left < end; ++left, right += right_stride) {
      Sum packed[Vectors];
#pragma GCC unroll 8
      for (std::ptrdiff_t part = 0; part < Vectors; ++part)
        packed[part] = load<Sum>(right + part * kLanes);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        const Sum word = Operands::spread(left + row * left_stride);
#pragma GCC unroll 8
        for (int part = 0; part < Vectors; ++part) {
          sums[row][part] = Operands::add(sums[row][part], packed[part], word);
        }
      }
    }
    const float* left_scales = factors.left_scales;
    const float* right_scales = factors.right_scales;
    for_each_sum([&](Sum sum, float* at, std::ptrdiff_t row, std::ptrdiff_t part) {
      if constexpr (Scores && kIntegers) {
        const Vec scales = load(right_scales + column + part * kLanes) * left_scales[row];
        store(at, __builtin_convertvector(sum, Vec) * scales);
      } else {
        store(at, sum);
      }
    });
  }

  template <bool Scores, int Rows, int Vectors>
  void multiply_columns(const Factors& factors, int column, int columns) {
    for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
      lookahead_.advance(product_credit_ * factors.steps * Vectors);
      multiply_tile<Scores, Rows, Vectors>(factors, column);
    }
    if constexpr (Vectors > 1)
      multiply_columns<Scores, Rows, Vectors / 2>(factors, column, columns);
  }

  template <bool Scores, int Rows = kTileQueries>
  void multiply(int rows, int columns, const Factors& factors) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return multiply<Scores, Rows - 1>(rows, columns, factors);
    }
    // Few queries leave registers for more chains, which hide the latency of the multiply-add.
    constexpr int kVectors = (Rows <= 2 ? 2 : 1) * (kRegisters / 8);
    multiply_columns<Scores, Rows, least(kVectors, kPanelKeys / kLanes)>(factors, 0, columns);
  }

  // Each step takes all queries of the tile, so that their long chains overlap.
  void weigh(int tile) {
    const int first = tiling_.first(tile);
    const int height = tiling_.height(tile);
    KeyRange keys[kTileQueries];
    for (int at = 0; at < height; ++at) keys[at] = order_scores(first + at);
    for (int at = 0; at < height; ++at) find_peak(first + at, keys[at]);
    for (int at = 0; at < height; ++at) {
      kIntegers ? soften_scaled(first + at, keys[at]) : soften(first + at, keys[at]);
    }
    for (int at = 0; at < height; ++at)
      scatter(first + at, keys[at], hull_of(tile).widened(kLanes));
  }

  // The weights take in the values' scales, and their sum sets their own.
  void soften_scaled(int query, KeyRange keys) {
    const AttentionMask& seen = mask(query);
    const float* scales = value_scales_;
    if (!extras_of(seen, keys).empty()) {
      float* ordered = scores_of(queries_ + 1);
      std::memcpy(ordered, scales, entries_.end * sizeof(float));
      gather(seen, keys, ordered);
      scales = ordered;
    }
    float* scores = scores_of(query);
    const float peak = peak_of(query);
    Vec total{};
    Vec scaled_total{};
    std::ptrdiff_t at = std::ptrdiff_t{keys.begin / kLanes} * kLanes;
    const auto take = [&]<int Count>() __attribute__((always_inline)) {
      for (; at + std::ptrdiff_t{Count - 1} * kLanes < keys.end;) {
        Vec weights[Count];
#pragma GCC unroll 4
        for (std::ptrdiff_t part = 0; part < Count; ++part)
          weights[part] = load(scores + at + part * kLanes) - peak;
        rough_exponentials(weights);
#pragma GCC unroll 4
        for (const Vec weight : weights) {
          // The scale of a value that the query does not see may be anything.
          const auto scaled = bit_cast<Vec>(bit_cast<Ints>(weight * load(scales + at)) &
                                            (bit_cast<Ints>(weight) != 0));
          store(scores + at, scaled);
          total += weight;
          scaled_total += scaled;
          at += kLanes;
        }
      }
    };
    take.template operator()<kRegisters / 8>();
    take.template operator()<1>();
    total_of(query) = sum_lanes(total);
    weight_scales_[query] = most(sum_lanes(scaled_total), kMinMagnitude) / kShortTop;
  }

  // Puts a query's weights back by table entry, with zeros in the rest of its tile's entries.
  void scatter(int query, KeyRange keys, KeyRange hull) {
    const AttentionMask& seen = mask(query);
    float* weights = scores_of(query);
    const KeyRange written = keys.widened(kLanes);
    for (int at = hull.begin; at < least(written.begin, hull.end); at += kLanes)
      store(weights + at, Vec{});
    for (int at = most(written.end, hull.begin); at < hull.end; at += kLanes)
      store(weights + at, Vec{});
    for (int key = keys.end - 1; key >= extras_of(seen, keys).begin; --key) {
      const float weight = weights[key];
      weights[key] = 0;
      weights[entry_of(seen, key)] = weight;
    }
    if constexpr (kIntegers) {
      const Vec reciprocal = splat(1.0F / weight_scales_[query]);
#pragma GCC unroll 4
      for (std::size_t at = hull.begin; at < static_cast<std::size_t>(hull.end); at += kLanes) {
        const Vec codes = multiply_add(load(weights + at), reciprocal, splat(kWholeRounder));
        store(weights + at / 2, narrowed<std::uint16_t>(bit_cast<Bits>(codes)));
      }
    }
    float* mixed = partial_of(query);
    for (std::ptrdiff_t at = 0; at < columns_; at += kLanes) store(mixed + at, Vec{});
  }

  // The even channels' sums and the odd ones' take turns by vectors.
  void rescale(int query) {
    float* mixed = partial_of(query);
    for (std::ptrdiff_t at = 0; at < width_; at += std::ptrdiff_t{2} * kLanes) {
      Vec even = __builtin_convertvector(load<Ints>(mixed + at), Vec) * weight_scales_[query];
      Vec odd =
          __builtin_convertvector(load<Ints>(mixed + at + kLanes), Vec) * weight_scales_[query];
      zip(even, odd);
      store(mixed + at, even);
      store(mixed + at + kLanes, odd);
    }
  }

  [[nodiscard]] bool any_not_finite() const {
    Vec poison{};  // Zero times anything but an infinity or a NaN is zero.
    for (int query = 0; query < queries_; ++query) {
      for (int at = 0; at < padded_; at += kLanes) poison += load(partial_of(query) + at) * 0.0F;
    }
    return sum_lanes(poison) != 0;
  }

  // Zero times a value that is not finite has spoiled sums. Leaving those out changes no other bit.
  [[gnu::noinline]] void mix_seen_alone() {
    with_reader(task_.source.values, [&](auto reader) {
      for (int query = 0; query < queries_; ++query) {
        const KeyRange entries = entries_of(query, query + 1);
        for (int at = 0; at < padded_; at += kLanes) {
          Vec sum{};
          for (int entry = entries.begin; entry < entries.end; ++entry) {
            if (const float weight = scores_of(query)[entry]; weight != 0) {
              sum = multiply_add(splat(weight),
                                 reader.floats(row_of(task_.source.values, entry), at), sum);
            }
          }
          store(partial_of(query) + at, sum);
        }
      }
    });
  }

  std::ptrdiff_t columns_;  // Of a panel of values.
  Tiling tiling_;
  bool started_ = false;
  int packing_credit_;
  int product_credit_;
  alignas(kLineBytes) float key_scales_[kPanelKeys];
  float* value_scales_;  // By entry. The next row is for a copy in a query's own order.
  float* panel_;
  float* spare_;
  float* staged_;
  float* query_scales_;
  float* weight_scales_;
  float* hulls_;  // A KeyRange for each tile.
};

}  // namespace headlong::HEADLONG_TARGET
