// An LM head in few bits, with a strict bound on how far each logit may be from the real one.
//
// With x the normalised hidden state, w a token's weights, m the mean of those and s a factor for
// each input, the screen holds q, which is (w - m) s rounded. By the Cauchy-Schwarz inequality,
//
//     x . w  <=  x . m  +  (x / s) . q  +  |x / s| |(w - m) s - q|
//
// and the last norm is stored. A second such term covers what both products lose by rounding their
// activations and their sums.
#pragma once

#include <optional>
#include <vector>

#include "projection.h"

namespace headlong {

class Screen {
 public:
  // How to get one row's upper bounds from its estimates.
  struct Margin {
    float shift;
    float constant;
    float per_error;
    float per_norm;
  };

  // `squares` has the typical square of each normalised input. It affects only the bounds' width.
  Screen(Engine& engine, const Matrix& head, const std::optional<std::vector<float>>& bias,
         const std::vector<double>& squares, Precision precision);

  [[nodiscard]] std::size_t bytes() const { return projection_.matrix().bytes(); }

  // Of a normalised row. There is none if one of its logits might not be finite.
  [[nodiscard]] std::optional<Margin> margin(const float* row) const;
  // The logits of normalised rows, roughly, and less each row's shift.
  void estimate(Engine& engine, Strided rows, int count, Strided out) const {
    projection_.apply(engine, rows, count, out, false);
  }
  void upper_bounds(const Engine& engine, const float* estimates, Margin margin, float* out) const;

 private:
  struct Transform {
    std::vector<float> centre;
    std::vector<float> factors;
  };

  static Transform fit(const Matrix& head, const std::vector<double>& squares);
  // The norm of what `weights` loses of the row by rounding it, with each input over its factor.
  [[nodiscard]] double rounding_of(const float* row, const Matrix& weights) const;

  Matrix head_;
  Transform transform_;
  Projection projection_;
  // For each token: the norm of its rounding error, and the larger of those of w s and of q.
  std::vector<float> errors_;
  std::vector<float> norms_;
  double largest_norm_ = 0;
  double largest_bias_ = 0;
};

}  // namespace headlong
