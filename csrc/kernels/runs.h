// Attention reads the cache in runs of neighbouring rows, and asks for them ahead of their turn.
#pragma once

#include "kernels/cache_rows.h"

namespace headlong::HEADLONG_TARGET {

// So many keys or values are packed at a time, and stay in the first-level cache for all queries.
constexpr int kPanelKeys = 64;
// A sequence takes its slots in runs of this many.
constexpr int kRunKeys = 16;

// Whether a whole run of these slots lies together in memory, as nearly all of a prompt's do.
inline bool lie_together(const HeadRows& rows, const std::int32_t* slots) {
  const auto rises = [](const std::int32_t* numbers) {
    constexpr std::int32_t kSteps[kRunKeys] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
    std::int32_t differences = 0;
#pragma GCC unroll 1
    for (int at = 0; at < kRunKeys; ++at) differences |= numbers[at] - kSteps[at] - numbers[0];
    return differences == 0;
  };
  if (!rises(slots)) return false;
  const std::int32_t* first = rows.places == nullptr ? slots : rows.places + slots[0];
  return (rows.places == nullptr || rises(first)) && *first % kBlockSlots <= kBlockSlots - kRunKeys;
}

// The first row of a run that has those of these slots. If they lie apart, or fewer are `left`,
// that is a copy in `spare`, which needs room for a run and its scales.
inline Row run_at(const HeadRows& rows, const std::int32_t* slots, int left, float* spare) {
  if (left >= kRunKeys && lie_together(rows, slots)) return row_at(rows, slots[0]);
  const Row copy{reinterpret_cast<std::byte*>(spare + kRunKeys),
                 reinterpret_cast<std::byte*>(spare)};
  const std::ptrdiff_t bytes = rows.row_bytes;
  // Values are mixed up to 8 at a time. The scores of keys that do not exist are never read.
  for (std::ptrdiff_t key = 0; key < least(kRunKeys, round_up(left, 8)); ++key) {
    const Row row = row_at(rows, slots[least<std::ptrdiff_t>(key, left - 1)]);
    // Whole vectors may go beyond a row. A block has room for that.
    for (std::ptrdiff_t at = 0; at < bytes; at += sizeof(Vec))
      store(copy.data + key * bytes + at, load(row.data + at));
    if (rows.scales >= 0) spare[key] = row.scale();
  }
  return copy;
}

// Asks for the next panel's rows a few lines at a time, behind the arithmetic. A burst would fill
// the queue of misses, and stall that.
class Lookahead {
 public:
  // The credit that asks for a whole panel.
  static constexpr int kWhole = 1 << 24;

  // Asks for what is left of the last panel first.
  void aim(const HeadRows& rows, const std::int32_t* slots, int count) {
    if (run_ < runs_) advance(kWhole);
    runs_ = run_ = 0;
    for (int first = 0; first < count; first += kRunKeys) {
      const bool together = count - first >= kRunKeys && lie_together(rows, slots + first);
      for (int key = first; key < least(count, first + (together ? 1 : kRunKeys)); ++key) {
        const Row row = row_at(rows, slots[key]);
        // The values' scales follow those of the keys, and are needed with them.
        for (int part = 0; rows.scales >= 0 && part < 2; ++part) {
          prefetch<1>(address_of(row.after(std::ptrdiff_t{part} * kBlockSlots, 0).scale_at));
        }
        if (together) starts_[runs_++] = address_of(row.data);
        for (int at = 0; !together && at < rows.row_bytes; at += kLineBytes)
          prefetch(address_of(row.data) + at);
      }
    }
    run_bytes_ = static_cast<int>(rows.row_bytes) * kRunKeys;
    price_ = kWhole / most(1, run_bytes_ * (kPanelKeys / kRunKeys) / kStepBytes);
    credit_ = at_ = 0;
  }

  [[gnu::always_inline]] void advance(int credit) {
    for (credit_ += credit; credit_ > 0 && run_ < runs_; credit_ -= price_) {
#pragma GCC unroll 4
      for (int line = 0; line < kStepBytes; line += kLineBytes)
        prefetch(starts_[run_] + at_ + line);
      at_ += kStepBytes;
      if (at_ >= run_bytes_) at_ = 0, ++run_;
    }
  }

 private:
  static constexpr int kStepBytes = 4 * kLineBytes;

  std::uintptr_t starts_[kPanelKeys / kRunKeys] = {};
  int runs_ = 0;
  int run_ = 0;
  int at_ = 0;
  int run_bytes_ = 0;
  int price_ = 0;
  std::int64_t credit_ = 0;
};

}  // namespace headlong::HEADLONG_TARGET
