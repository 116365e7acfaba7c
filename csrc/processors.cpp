#include "processors.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <span>

namespace headlong {
namespace {

using Kind = LogitEdit::Kind;
using Edits = std::vector<LogitEdit>;

constexpr float kBanned = -std::numeric_limits<float>::infinity();

void ban(int token, Edits& edits) { edits.push_back({token, Kind::kSet, -HUGE_VAL}); }

// Each token is penalised once, however often it stands there.
void penalise_each(const Indices& tokens, double penalty, Edits& edits) {
  if (penalty == 1 || tokens.empty()) return;
  std::vector<bool> seen(within(*std::ranges::max_element(tokens), 0, kMaxSize, "a token id") + 1);
  for (const int token : tokens) {
    if (token < 0 || seen[token]) continue;
    seen[token] = true;
    edits.push_back({token, Kind::kPenalise, penalty});
  }
}

bool ends_with(const Indices& history, std::span<const int> run) {
  return run.size() <= history.size() && std::equal(run.rbegin(), run.rend(), history.rbegin());
}

// Bans the tokens that would complete an n-gram of `source`.
void ban_ngrams(const Indices& source, int size, const Indices& history, Edits& edits) {
  for (std::ptrdiff_t last = std::ptrdiff_t{size} - 1; size > 0 && last < std::ssize(source);
       ++last) {
    if (ends_with(history, std::span(source).subspan(last - size + 1, size - 1))) {
      ban(source[last], edits);
    }
  }
}

}  // namespace

// Each rounds as transformers' does.
float LogitEdit::apply(float logit) const {
  const auto narrow = static_cast<float>(amount);
  switch (kind) {
    case Kind::kAdd:
      return logit + narrow;
    case Kind::kPenalise:
      // A penalty too small or too large for a float must not make a NaN.
      if (logit == 0 || std::isinf(logit)) return logit;
      return logit < 0 ? logit * narrow : logit / narrow;
    case Kind::kSubtract:
      return static_cast<float>(logit - amount);
    case Kind::kSet:
      break;
  }
  return narrow;
}

float LogitEdits::apply(int token, float logit) const {
  if (bans_all) logit = kBanned;
  for (const LogitEdit& edit : list) {
    if (edit.token == token) logit = edit.apply(logit);
  }
  for (const auto& [first, end] : banned_ranges) {
    if (first <= token && token < end) return kBanned;
  }
  return logit;
}

void LogitEdits::apply(float* logits, int count) const {
  if (bans_all) std::fill_n(logits, count, kBanned);
  for (const LogitEdit& edit : list) {
    if (edit.token >= 0 && edit.token < count) logits[edit.token] = edit.apply(logits[edit.token]);
  }
  for (const auto& [first, end] : banned_ranges) {
    std::fill(logits + std::min(first, count), logits + std::min(end, count), kBanned);
  }
}

void LogitEdits::apply_with_timestamps(float* logits, int count) const {
  apply(logits, count);
  if (first_timestamp == 0 || first_timestamp >= count) return;
  const double weight = log_sum_exp({logits + first_timestamp, logits + count});
  // Most rows have a likelier token, which ends the search.
  const auto reaches = [weight](float logit) { return logit >= weight; };
  if (std::none_of(logits, logits + first_timestamp, reaches)) {
    std::fill_n(logits, first_timestamp, kBanned);
  }
}

void LogitEdits::apply_timestamps(float* logits, const Indices& tokens) const {
  if (first_timestamp == 0) return;
  const int count = size_of(tokens);
  for (const auto& [first, end] : banned_ranges) {
    for (int at = 0; at < count; ++at) {
      logits[at] = first <= tokens[at] && tokens[at] < end ? kBanned : logits[at];
    }
  }
  std::vector<float> timestamps;
  float best = kBanned;
  for (int at = 0; at < count; ++at) {
    if (tokens[at] >= first_timestamp) {
      timestamps.push_back(logits[at]);
    } else {
      best = std::max(best, logits[at]);
    }
  }
  if (log_sum_exp(timestamps) <= best) return;
  for (int at = 0; at < count; ++at) {
    if (tokens[at] < first_timestamp) logits[at] = kBanned;
  }
}

bool Processors::penalise() const {
  return !logit_bias.empty() || encoder_repetition_penalty != 1 || repetition_penalty != 1 ||
         presence_penalty != 0 || frequency_penalty != 0;
}

const Indices* Processors::forced(int length) const {
  if (length == max_new_tokens - 1 && !forced_eos_token_id.empty()) return &forced_eos_token_id;
  return length == 0 && !forced_bos_token_id.empty() ? &forced_bos_token_id : nullptr;
}

bool Processors::act(int length) const {
  if (length < min_new_tokens && !eos_token_id.empty()) return true;
  return length < max_new_tokens &&
         (penalise() || no_repeat_ngram_size > 0 || encoder_no_repeat_ngram_size > 0 ||
          !bad_words_ids.empty() || !suppress_tokens.empty() || forced(length) != nullptr ||
          timestamps || (length == 0 && !begin_suppress_tokens.empty()));
}

LogitEdits Processors::edits(const Indices& answer) const {
  const int length = size_of(answer);
  if (!act(length)) return {};
  LogitEdits edits;
  Edits& list = edits.list;
  if (const Indices* tokens = forced(length)) {
    edits.bans_all = true;
    for (const int token : *tokens) list.push_back({token, Kind::kSet, 0});
  } else {
    Indices history = prompt;
    history.insert(history.end(), answer.begin(), answer.end());
    for (const auto& [token, bias] : logit_bias) list.push_back({token, Kind::kAdd, bias});
    penalise_each(input, 1 / encoder_repetition_penalty, list);
    penalise_each(history, repetition_penalty, list);
    if (presence_penalty != 0 || frequency_penalty != 0) {
      std::map<int, int> counts;
      for (const int token : answer) ++counts[token];
      for (const auto& [token, count] : counts) {
        list.push_back({token, Kind::kSubtract, presence_penalty + frequency_penalty * count});
      }
    }
    ban_ngrams(history, no_repeat_ngram_size, history, list);
    ban_ngrams(input, encoder_no_repeat_ngram_size, history, list);
    for (const Indices& run : bad_words_ids) {
      if (!run.empty() && ends_with(history, std::span(run).first(run.size() - 1))) {
        ban(run.back(), list);
      }
    }
    if (length < min_new_tokens) {
      for (const int token : eos_token_id) ban(token, list);
    }
  }
  for (const int token : suppress_tokens) ban(token, list);
  if (length == 0) {
    for (const int token : begin_suppress_tokens) ban(token, list);
  }
  if (timestamps) {
    edits.banned_ranges = timestamps->banned_after(answer);
    edits.first_timestamp = timestamps->first;
  }
  return edits;
}

std::optional<Indices> Processors::only_bans(const Indices& answer) const {
  Indices banned;
  if (!act(size_of(answer))) return banned;
  if (penalise() || forced(size_of(answer)) != nullptr || timestamps) return std::nullopt;
  for (const LogitEdit& edit : edits(answer).list) banned.push_back(edit.token);
  std::ranges::sort(banned);
  banned.erase(std::unique(banned.begin(), banned.end()), banned.end());
  return banned;
}

}  // namespace headlong
