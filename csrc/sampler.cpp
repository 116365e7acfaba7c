#include "sampler.h"

#include <bit>
#include <cmath>

namespace headlong {
namespace {

// A sampled draft token comes from this many top tokens. The rest seldom hold 5% of the mass.
constexpr int kDraftedFrom = 48;

class GumbelNoise {
 public:
  // No noise is above this.
  static constexpr double kHighest = 37;

  GumbelNoise(std::uint64_t seed, int position)
      : key_(scramble(scramble(seed + kGolden) + (position + std::uint64_t{1}) * kGolden)) {}

  double operator()(int token) const {
    return -std::log(-std::log((static_cast<double>(word(token) >> 12) + 0.5) * 0x1p-52));
  }

  // Takes no logarithm: the noise of u is below -log(1 - u).
  [[nodiscard]] double ceiling(int token) const { return (std::countl_one(word(token)) + 1) * 0.7; }

 private:
  static constexpr std::uint64_t kGolden = 0x9E3779B97F4A7C15;

  // SplitMix64's output function.
  static std::uint64_t scramble(std::uint64_t word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
    word = (word ^ word >> 27) * 0x94D049BB133111EB;
    return word ^ word >> 31;
  }

  [[nodiscard]] std::uint64_t word(int token) const {
    return scramble(key_ + (token + std::uint64_t{1}) * kGolden);
  }

  std::uint64_t key_;
};

}  // namespace

int Sampler::sample(LogitRow& row, int position) const {
  const Top best = row.top(1);
  if (best.empty() || best[0].second == -INFINITY) return -1;
  if (temperature == 0 || best[0].second == INFINITY) return best[0].first;
  if (top_k == 0 && top_p >= 1) return sample_unranked(row, best[0], position);
  const GumbelNoise noise(seed, position);
  Ranking<double> tokens = candidates(row);
  for (auto& [token, score] : tokens) score += noise(token);
  return tokens.empty() ? best[0].first : std::ranges::min_element(tokens, kRanksHigher)->first;
}

// Only the tokens whose noise could carry them past the best one are looked at.
int Sampler::sample_unranked(LogitRow& row, std::pair<int, float> best, int position) const {
  const GumbelNoise noise(seed, position);
  const double lowest = std::log(min_p);
  const auto score = [&](int token, float logit) {
    const double logprob = scaled(logit, best.second);
    return logprob >= lowest ? logprob + noise(token) : -HUGE_VAL;
  };
  Ranking<double> winner{{best.first, noise(best.first)}};
  const double bar = winner[0].second;
  const double reach = std::max(lowest, bar - GumbelNoise::kHighest) * temperature;
  const float floor = std::nextafter(static_cast<float>(best.second + reach * 1.001), -INFINITY);
  const double reciprocal = 1 / temperature;
  Ranking<double> rivals;
  for (int token = 0; token < row.size(); ++token) {
    if (!(row.bounds()[token] > floor)) token = row.next_above(token, floor);
    if (token == row.size()) break;
    const float bound = row.bounds()[token];
    if ((double{bound} - best.second) * reciprocal + noise.ceiling(token) < bar) continue;
    if (const double most = score(token, bound); most >= bar && token != best.first) {
      rivals.emplace_back(token, most);
    }
  }
  row.challenge(winner, 1, std::move(rivals), score);
  return winner[0].first;
}

Ranking<double> Sampler::candidates(LogitRow& row) const {
  if (top_k > 0) return filtered(row.top(top_k));
  const float* logits = row.all();
  const Top best = row.top(1);
  if (best.empty()) return {};
  Ranking<double> tokens;
  if (top_p < 1) {
    tokens = nucleus_of_all(row, best[0].second);
  } else {
    tokens.reserve(row.size());
    for (int token = 0; token < row.size(); ++token) {
      tokens.emplace_back(token, scaled(logits[token], best[0].second));
    }
  }
  keep_min_p(tokens);
  return tokens;
}

Ranking<double> Sampler::nucleus_of_all(LogitRow& row, float peak) const {
  const float* logits = row.all();
  double total = 0;
  for (int token = 0; token < row.size(); ++token) total += std::exp(scaled(logits[token], peak));
  // All the tokens below this together weigh less than the nucleus leaves out.
  const double lowest = std::log((1 - top_p) * total / row.size() / 2);
  Ranking<double> ranked;
  for (int token = 0; token < row.size(); ++token) {
    if (const double logprob = scaled(logits[token], peak); logprob >= lowest) {
      ranked.emplace_back(token, logprob);
    }
  }
  std::ranges::sort(ranked, kRanksHigher);
  keep_nucleus(ranked, total);
  return ranked;
}

Ranking<double> Sampler::filtered(const Top& top) const {
  Ranking<double> ranked;
  double total = 0;
  for (const auto& [token, logit] : top) {
    if (size_of(ranked) == top_k && top_k > 0) break;
    total += std::exp(ranked.emplace_back(token, scaled(logit, top[0].second)).second);
  }
  if (top_p < 1) keep_nucleus(ranked, total);
  keep_min_p(ranked);
  return ranked;
}

void Sampler::keep_nucleus(Ranking<double>& ranked, double total) const {
  double mass = 0;
  for (std::size_t kept = 0; kept < ranked.size(); ++kept) {
    mass += std::exp(ranked[kept].second);
    if (mass >= top_p * total) ranked.resize(kept + 1);
  }
}

void Sampler::keep_min_p(Ranking<double>& tokens) const {
  if (min_p == 0) return;
  const double lowest = std::log(min_p);
  std::erase_if(tokens, [&](const auto& token) { return !(token.second >= lowest); });
}

int Sampler::drafted_from(int count) const {
  return temperature == 0 ? count : std::max(count, kDraftedFrom);
}

Top Sampler::with_noise(Top top, int position, int count) const {
  std::erase_if(top, [](const auto& token) { return !std::isfinite(token.second); });
  if (temperature > 0) {
    const GumbelNoise noise(seed, position);
    Ranking<double> tokens = filtered(top);
    for (auto& [token, score] : tokens) score += noise(token);
    std::erase_if(tokens, [](const auto& token) { return std::isnan(token.second); });
    std::ranges::sort(tokens, kRanksHigher);
    top.clear();
    for (const auto& [token, score] : tokens) top.emplace_back(token, score * temperature);
  }
  top.resize(std::clamp(count, 0, size_of(top)));
  return top;
}

}  // namespace headlong
