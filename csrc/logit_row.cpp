#include "logit_row.h"

#include <cmath>

namespace headlong {

Top top_of(const LogitKernels& kernels, const float* values, int size, int count) {
  const std::size_t wanted = within(count, 0, kMaxSize, "the count");
  Top heap;  // The worst entry is at the front.
  for (int token = 0; wanted > 0 && token < size; ++token) {
    if (heap.size() == wanted) {
      token = kernels.next_above(values, token, size, heap.front().second);
      if (token == size) break;
      std::ranges::pop_heap(heap, kRanksHigher);
      heap.pop_back();
    }
    if (std::isnan(values[token])) continue;
    heap.emplace_back(token, values[token]);
    std::ranges::push_heap(heap, kRanksHigher);
  }
  std::ranges::sort_heap(heap, kRanksHigher);
  return heap;
}

void LogitRow::edit(LogitEdits edits) {
  edits_ = std::move(edits);
  if (edits_.bans_all) exact_ = nullptr;
  apply_edits();
  if (const int first = edits_.first_timestamp; first > 0 && first < size_ && needs_timestamp()) {
    edits_.banned_ranges.emplace_back(0, first);
    std::fill_n(edited_.begin(), first, -INFINITY);
  }
}

bool LogitRow::needs_timestamp() {
  // Covers the roundings, and the terms, by which a sum of upper bounds could fall short.
  constexpr double kSlack = 1e-3;
  const int first = edits_.first_timestamp;
  const double most = log_sum_exp({bounds_ + first, bounds_ + size_});
  if (most == -HUGE_VAL) return false;
  const Top text = top_below(first, 1);
  if (text.empty() || text[0].second == -INFINITY) return false;
  const float best = text[0].second;
  if (exact_ == nullptr) return most > best;
  if (most + kSlack < best) return false;
  Indices allowed;
  for (int token = first; token < size_; ++token) {
    if (bounds_[token] > -INFINITY) allowed.push_back(token);
  }
  return log_sum_exp(logits_of(allowed)) > best;
}

void LogitRow::apply_edits() {
  if (edits_.empty()) return;
  edited_.assign(bounds_, bounds_ + size_);
  edits_.apply(edited_.data(), size_);
  bounds_ = edited_.data();
}

const float* LogitRow::all() {
  if (exact_ != nullptr) {
    bounds_ = std::exchange(exact_, nullptr)->all();
    apply_edits();
  }
  return bounds_;
}

std::vector<float> LogitRow::logits_of(const Indices& tokens) {
  std::vector<float> logits =
      exact_ != nullptr ? exact_->of(tokens) : std::vector<float>(tokens.size());
  for (std::size_t at = 0; at < tokens.size(); ++at) {
    logits[at] = exact_ != nullptr ? edits_.apply(tokens[at], logits[at]) : bounds_[tokens[at]];
  }
  return logits;
}

Top LogitRow::top_below(int end, int count) {
  if (exact_ == nullptr || count == 0) return top_of(kernels_, bounds_, end, count);
  const auto logit_itself = [](int /*token*/, float logit) { return logit; };
  // The highest bounds set a bar, which leaves few others to look at.
  const Top highest = top_of(kernels_, bounds_, end, std::min(count, end) + 3);
  Top best;
  challenge(best, count, highest, logit_itself);
  if (size_of(highest) <= count || !kRanksHigher(highest.back(), best.back())) return best;
  const float bar = std::nextafter(best.back().second, -INFINITY);
  Top others;
  for (int token = next_above(0, bar); token < end; token = next_above(token + 1, bar)) {
    const std::pair other{token, bounds_[token]};
    if (kRanksHigher(highest.back(), other)) others.push_back(other);
  }
  challenge(best, count, std::move(others), logit_itself);
  return best;
}

}  // namespace headlong
