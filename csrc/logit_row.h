// One row's logits, which may be known only by upper bounds until they are asked for.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/logits_api.h"
#include "processors.h"

namespace headlong {

// Tokens with their scores, best first and the lowest id among equals.
template <class Score>
using Ranking = std::vector<std::pair<int, Score>>;
using Top = Ranking<float>;

constexpr auto kRanksHigher = [](const auto& a, const auto& b) {
  return a.second != b.second ? a.second > b.second : a.first < b.first;
};

// The `count` highest values that are numbers.
Top top_of(const LogitKernels& kernels, const float* values, int size, int count);

// Computes the logits that a LogitRow has bounds for.
class ExactLogits {
 public:
  virtual std::vector<float> of(const Indices& tokens) = 0;
  virtual const float* all() = 0;

 protected:
  ~ExactLogits() = default;
};

// It borrows all that it is given.
class LogitRow {
 public:
  // Without `exact`, the bounds are the logits.
  LogitRow(const LogitKernels& kernels, const float* bounds, int size, ExactLogits* exact = nullptr)
      : kernels_(kernels), bounds_(bounds), size_(size), exact_(exact) {}
  LogitRow(const LogitRow&) = delete;
  LogitRow& operator=(const LogitRow&) = delete;

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const float* bounds() const { return bounds_; }
  // The first token from `from` on whose bound is above the threshold, or else `size()`.
  [[nodiscard]] int next_above(int from, float threshold) const {
    return kernels_.next_above(bounds_, from, size_, threshold);
  }

  // Once only. All later answers are about the edited logits.
  void edit(LogitEdits edits);
  const float* all();
  Top top(int count) { return top_below(size_, count); }

  // Adds to `best` those of `candidates` that belong among its first `count`. A candidate comes
  // with an upper bound on score(token, logit), and is computed only if that leaves it a chance.
  template <class Score, class Scorer>
  void challenge(Ranking<Score>& best, std::size_t count, Ranking<Score> candidates,
                 const Scorer& score) {
    std::ranges::sort(candidates, kRanksHigher);
    auto next = candidates.begin();
    // The first few often raise the bar above all the rest.
    for (std::size_t batch = count + 3;; batch *= 2) {
      Indices tokens;
      for (; next != candidates.end() && tokens.size() < batch; ++next) {
        if (best.size() == count && !kRanksHigher(*next, best.back())) break;
        tokens.push_back(next->first);
      }
      if (tokens.empty()) return;
      const std::vector<float> logits = logits_of(tokens);
      for (std::size_t at = 0; at < tokens.size(); ++at) {
        best.emplace_back(tokens[at], score(tokens[at], logits[at]));
      }
      std::ranges::sort(best, kRanksHigher);
      best.resize(std::min(best.size(), count));
    }
  }

 private:
  std::vector<float> logits_of(const Indices& tokens);
  Top top_below(int end, int count);
  void apply_edits();
  bool needs_timestamp();

  const LogitKernels& kernels_;
  const float* bounds_;
  int size_;
  ExactLogits* exact_;
  LogitEdits edits_;
  std::vector<float> edited_;
};

}  // namespace headlong
