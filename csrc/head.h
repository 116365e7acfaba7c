// Turns hidden states into logits, and answers questions about the latest ones.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "projection.h"

namespace headlong {

class LMHeadKernel {
 public:
  LMHeadKernel(std::shared_ptr<Engine> engine, Projection projection);

  [[nodiscard]] Engine& engine() const { return *engine_; }

  // Returns each row's best token: the lowest id among equals, or -1 if a logit is not finite.
  std::vector<int> project(const float* hidden, int rows, int width);

  [[nodiscard]] std::vector<float> logits(int row) const;
  // The `count` best tokens with their logits, best first and the lowest id among equals.
  [[nodiscard]] std::vector<std::pair<int, float>> top(int row, int count) const;
  [[nodiscard]] float log_sum_exp(int row) const;
  // A few tokens' logits for one hidden state. The latest projection stays as it is.
  std::vector<float> logits_of(const float* hidden, int width, const std::vector<int>& tokens);

 private:
  [[nodiscard]] int vocabulary() const { return projection_.matrix().outputs(); }
  [[nodiscard]] const float* row_of(int row) const;

  std::shared_ptr<Engine> engine_;
  Projection projection_;
  Scratch logits_;
  Scratch sparse_logits_;
  int rows_ = 0;
};

}  // namespace headlong
