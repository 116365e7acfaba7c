// One step of a beam search.
#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "logit_row.h"

namespace headlong {

// A cost, the number of a beam, and the token that it goes on with.
using Continuation = std::tuple<double, int, int>;

// The `count` cheapest continuations, and any that tie with the last. Each beam has a cost, and
// the log-probabilities of its best tokens.
inline std::vector<Continuation> beam_step(const std::vector<double>& costs,
                                           const std::vector<Ranking<double>>& tops, int count) {
  require(costs.size() == tops.size() && count > 0, "every beam needs its best tokens");
  std::vector<Continuation> all;
  for (int beam = 0; beam < size_of(costs); ++beam) {
    for (const auto& [token, logprob] : tops[beam]) {
      if (const double cost = costs[beam] - logprob; !std::isnan(cost)) {
        all.emplace_back(cost, beam, token);
      }
    }
  }
  std::ranges::sort(all);
  if (size_of(all) > count) {
    const double most = std::get<0>(all[count - 1]);
    std::erase_if(all, [&](const Continuation& one) { return std::get<0>(one) > most; });
  }
  return all;
}

}  // namespace headlong
