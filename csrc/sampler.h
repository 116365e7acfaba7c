// Seeded sampling that drafts cannot change.
//
// The token is the argmax of the logits plus Gumbel noise, and the noise is a function of the seed,
// the position in the answer and the token's id. No generator state is used up, so it does not
// matter how many rows were scored, or in which order.
#pragma once

#include <cstdint>

#include "logit_row.h"

namespace headlong {

// A temperature of 0 takes the best token.
struct Sampler {
  double temperature = 0;
  int top_k = 0;
  double top_p = 1;
  double min_p = 0;
  std::uint64_t seed = 0;

  [[nodiscard]] bool needs_all_logits() const { return temperature > 0 && top_k == 0 && top_p < 1; }
  // Returns -1 if every token is banned.
  [[nodiscard]] int sample(LogitRow& row, int position) const;
  // The tokens that pass the filters, with their log-probabilities up to a constant. They come
  // best first if there is a top_k or a top_p, and else in the order of their ids.
  [[nodiscard]] Ranking<double> candidates(LogitRow& row) const;

  // A draft model's guesses at what `sample` gives the target: `top` is its best tokens, as many as
  // `drafted_from(count)`. They get the target's own noise, on the scale of the logits.
  [[nodiscard]] Top with_noise(Top top, int position, int count) const;
  [[nodiscard]] int drafted_from(int count) const;

 private:
  [[nodiscard]] double scaled(float logit, float peak) const {
    return (double{logit} - peak) / temperature;
  }
  [[nodiscard]] Ranking<double> filtered(const Top& top) const;
  [[nodiscard]] Ranking<double> nucleus_of_all(LogitRow& row, float peak) const;
  void keep_nucleus(Ranking<double>& ranked, double total) const;
  void keep_min_p(Ranking<double>& tokens) const;
  [[nodiscard]] int sample_unranked(LogitRow& row, std::pair<int, float> best, int position) const;
};

}  // namespace headlong
