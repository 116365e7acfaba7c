// The order in which recurrent layers step through a pass: see headlong.backends.executor.Walks.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "checks.h"

namespace headlong {

constexpr int kNone = -1;
constexpr int kZeros = -2;
constexpr int kFork = -3;

struct WalkStep {
  std::int32_t row;
  std::int32_t record;
  std::int32_t load;
  std::int32_t save;
};

struct Walks {
  std::vector<WalkStep> steps;
  Indices starts;
  int forks = 0;

  [[nodiscard]] int count() const { return std::max(size_of(starts) - 1, 0); }

  // Throws unless each of so many rows has one step, and each fork is saved before it is loaded.
  void check(int rows) const {
    // A walk takes its largest branch last, so each further fork needs twice the rows.
    within(forks, 0, 32, "the count of forks");
    require(!starts.empty() && starts.front() == 0 && starts.back() == size_of(steps) &&
                std::ranges::is_sorted(starts),
            "the walks must divide their steps");
    std::vector<int> visits(rows);
    for (int walk = 0; walk < count(); ++walk) {
      std::vector<bool> saved(forks);
      for (int at = starts[walk]; at < starts[walk + 1]; ++at) {
        const auto [row, record, load, save] = steps[at];
        if (within(row, kNone, rows - 1, "a step's row") != kNone) ++visits[row];
        within(record, row == kNone ? 0 : kNone, kMaxSize, "a step's record");
        within(load, kFork - forks + 1, kMaxSize, "the state that a step loads");
        within(save, kFork - forks + 1, kMaxSize, "the state that a step saves");
        require(save != kZeros && (load != kNone || at > starts[walk]) &&
                    (load > kFork || saved[kFork - load]),
                "a step has no state to go on from");
        if (save <= kFork) saved[kFork - save] = true;
      }
    }
    require(std::ranges::all_of(visits, [](int times) { return times == 1; }),
            "each row needs exactly one step");
  }
};

}  // namespace headlong
