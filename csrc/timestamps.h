// The rules for Whisper's timestamp tokens, as transformers has them.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "checks.h"

namespace headlong {

// A segment is a timestamp, some text and a later timestamp.
struct TimestampRules {
  // Text comes before this token, which ends an answer.
  int end_token;
  // The token for time zero, which all others follow. The one before it says "no timestamps".
  int first;
  // The answer starts with one of the first so many timestamps.
  int initial_count;

  // Each range is a first token and an end.
  [[nodiscard]] std::vector<std::pair<int, int>> banned_after(const Indices& answer) const {
    constexpr int kEnd = std::numeric_limits<int>::max();
    if (answer.empty()) return {{0, first}, {first + initial_count, kEnd}};
    const auto is_timestamp = [this](int token) { return token >= first; };
    const auto latest = std::find_if(answer.rbegin(), answer.rend(), is_timestamp);
    if (latest == answer.rend()) return {{first - 1, first}};
    // In the middle of a segment, which must have a length.
    if (latest != answer.rbegin()) return {{first - 1, std::min(*latest, kEnd - 1) + 1}};
    // After its start.
    if (answer.size() < 2 || is_timestamp(latest[1])) return {{first - 1, kEnd}};
    return {{0, end_token}, {first - 1, *latest}};
  }
};

// Every way to a row's token decides by this one function, so that all agree.
inline double log_sum_exp(std::span<const float> logits) {
  // A logit so far below the peak adds nothing to a sum in float32.
  constexpr double kNegligible = -24;
  double peak = -HUGE_VAL;
  for (const float logit : logits) peak = std::max<double>(peak, logit);
  if (std::isinf(peak)) return peak;
  double total = 0;
  for (const float logit : logits) {
    if (logit - peak > kNegligible) total += std::exp(logit - peak);
  }
  return peak + std::log(total);
}

}  // namespace headlong
