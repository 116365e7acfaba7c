// Summaries of blocks of keys, by which sparse attention chooses what to read.
//
// A word holds a channel's minimum and maximum in bfloat16: [line of blocks][channel][block].
#pragma once

#include "kernels/cache_rows.h"
#include "kernels/functions.h"

namespace headlong::HEADLONG_TARGET {

inline std::ptrdiff_t summary_at(std::ptrdiff_t block, int size) {
  return block / kLineFloats * size * kLineFloats + block % kLineFloats;
}

inline void summarise(const HeadRows& keys, const std::int32_t* slots, int block,
                      std::uint32_t* summaries) {
  Row rows[kSummaryKeys];
  for (int key = 0; key < kSummaryKeys; ++key) rows[key] = row_at(keys, slots[key]);
  std::uint32_t* to = summaries + summary_at(block, keys.size);
  with_reader(keys, [&](auto reader) {
    for (int at = 0; at < keys.size; at += kLanes) {
      Vec low = splat(kInfinity);
      Vec high = -low;
      for (const Row row : rows) {
        low = least(low, reader.floats(row, at));
        high = most(high, reader.floats(row, at));
      }
      const Bits words = bfloat16_pairs(low, high);
      for (std::ptrdiff_t lane = 0; lane < least(kLanes, keys.size - at); ++lane) {
        to[(at + lane) * kLineFloats] = words[lane];
      }
    }
  });
}

inline void score_blocks(const BlockScoring& scoring) {
  for (int block = 0; block < scoring.blocks; block += kLanes) {
    const std::uint32_t* words = scoring.summaries + summary_at(block, scoring.size);
    Vec first{};
    Vec second{};
    for (int channel = 0; channel < scoring.size; ++channel, words += kLineFloats) {
      prefetch(address_of(words) + 4096);
      const Vec low = low_of(load<Bits>(words)) * scoring.query[channel];
      const Vec high = high_of(load<Bits>(words)) * scoring.query[channel];
      first += scoring.upper_bound ? most(low, high) : low;
      second += high;
    }
    store(scoring.out + block, scoring.upper_bound ? first : most(first, second));
  }
}

}  // namespace headlong::HEADLONG_TARGET
