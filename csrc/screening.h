// When an LM head is screened, and in how many bits. That decides only how long a token takes.
#pragma once

#include <optional>
#include <vector>

#include "screen.h"

namespace headlong {

// It counts costs in bytes of weights read, and builds a screen once doing without it has cost as
// much as building it. Four bits do for most greedy decoding, and sampling needs eight.
class Screening {
 public:
  Screening(const Matrix& head, std::optional<Norm> norm, std::optional<std::vector<float>> bias);

  static bool serves(const Matrix& head);

  // The screen for these hidden states, if they are to have one. They go to `normalised`.
  const Screen* choose(Engine& engine, Strided hidden, int rows, Strided normalised);
  // Somebody needed all logits of the last rows, and is likely to need those of the next.
  void note_whole_needed() { whole_needed_ = true; }
  // The screen left this many bytes of the head to be read.
  void note_read(double bytes) { regret_ += bytes; }

 private:
  void observe(Strided normalised, int rows);
  void build(Engine& engine, Precision precision);

  Matrix head_;
  std::optional<Norm> norm_;
  std::optional<std::vector<float>> bias_;
  std::optional<Screen> screen_;
  // Sums over the rows before the first screen.
  std::vector<double> squares_;
  // How much more the recent rows cost than they would have with the next choice.
  double regret_ = 0;
  // For so many more passes the head goes without a screen.
  int resting_ = 0;
  bool whole_needed_ = false;
  bool widest_ = false;
};

}  // namespace headlong
