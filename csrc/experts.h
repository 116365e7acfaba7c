// A mixture of experts: see Route and Routing in headlong.models.operations.
#pragma once

#include <vector>

#include "projection.h"

namespace headlong {

// Writes the numbers of the `active` best experts, and then their weights.
void route(const float* logits, int experts, int active, bool renormalise, const float* scales,
           float* routes);

class Experts {
 public:
  // The projection's outputs are those of `count` experts, one after the other.
  Experts(Projection projection, int count, int active, bool sums);

  [[nodiscard]] const Matrix& matrix() const { return projection_.matrix(); }
  [[nodiscard]] int active() const { return active_; }
  [[nodiscard]] std::int64_t input_width() const {
    return std::int64_t{matrix().inputs()} * (sums_ ? active_ : 1);
  }
  [[nodiscard]] std::int64_t output_width() const {
    return std::int64_t{outputs_} * (sums_ ? 1 : active_);
  }

  // Each expert's weights are read once, for all the rows that chose it.
  void apply(Engine& engine, Strided in, Strided routes, int rows, Strided out,
             bool accumulate) const;

 private:
  struct Assignment;

  [[nodiscard]] Assignment assign(Strided routes, int rows, int block_rows) const;
  // The panels in which an expert's outputs lie may hold some of its neighbours' too.
  [[nodiscard]] int first_panel(int expert) const { return expert * outputs_ / panel_width_; }
  [[nodiscard]] int end_panel(int expert) const {
    return divide_up((expert + 1) * outputs_, panel_width_);
  }
  void multiply(Engine& engine, const Assignment& assignment, Strided in, Strided results) const;

  Projection projection_;
  int count_;
  int active_;
  bool sums_;
  int outputs_;
  int panel_width_;
};

}  // namespace headlong
