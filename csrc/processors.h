// Logits processors: penalties and bans that depend only on the tokens before a row. They keep no
// state, so a rejected draft token cannot leave a trace in them.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "timestamps.h"

namespace headlong {

// One change to one token's logit. None reverses the order of two logits, so the same change to
// an upper bound gives an upper bound.
struct LogitEdit {
  enum class Kind : std::uint8_t { kAdd, kPenalise, kSubtract, kSet };

  int token;
  Kind kind;
  double amount;

  [[nodiscard]] float apply(float logit) const;
};

// What the processors do to one row. Tokens that the row lacks are passed over.
struct LogitEdits {
  // Whether every logit first becomes minus infinity.
  bool bans_all = false;
  std::vector<LogitEdit> list;
  // Then the tokens from each first id up to its second are banned.
  std::vector<std::pair<int, int>> banned_ranges;
  // Last, if the tokens from this one on together outweigh the likeliest other, all others are
  // banned. Only `apply_with_timestamps` does that, since it needs a row's exact logits.
  int first_timestamp = 0;

  [[nodiscard]] bool empty() const { return !bans_all && list.empty() && banned_ranges.empty(); }
  [[nodiscard]] float apply(int token, float logit) const;
  void apply(float* logits, int count) const;
  void apply_with_timestamps(float* logits, int count) const;
  // For a row that has only these tokens, and to which `list` has been applied.
  void apply_timestamps(float* logits, const Indices& tokens) const;
};

// The fields are the options of the same names.
struct Processors {
  Indices prompt;
  Indices input;
  std::vector<std::pair<int, double>> logit_bias;
  double encoder_repetition_penalty = 1;
  double repetition_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  int no_repeat_ngram_size = 0;
  int encoder_no_repeat_ngram_size = 0;
  std::vector<Indices> bad_words_ids;
  Indices eos_token_id;
  int min_new_tokens = 0;
  int max_new_tokens = 0;
  Indices forced_bos_token_id;
  Indices forced_eos_token_id;
  Indices suppress_tokens;
  Indices begin_suppress_tokens;
  std::optional<TimestampRules> timestamps;

  // Whether any may act on the row after so many tokens of the answer.
  [[nodiscard]] bool act(int length) const;
  // In transformers' order.
  [[nodiscard]] LogitEdits edits(const Indices& answer) const;
  // The banned tokens, if nothing else happens to the row.
  [[nodiscard]] std::optional<Indices> only_bans(const Indices& answer) const;

 private:
  [[nodiscard]] bool penalise() const;
  [[nodiscard]] const Indices* forced(int length) const;
};

}  // namespace headlong
