// A linear layer, and how its work is cut into chunks for the threads.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"

namespace headlong {

// Root-mean-square normalisation; with a bias, layer normalisation.
class Norm {
 public:
  Norm(std::vector<float> weight, std::vector<float> bias, float epsilon);

  [[nodiscard]] int size() const { return size_of(weight_); }
  [[nodiscard]] NormView view() const {
    return {weight_.data(), bias_.empty() ? nullptr : bias_.data(), epsilon_};
  }

 private:
  std::vector<float> weight_;
  std::vector<float> bias_;
  float epsilon_;
};

class Projection {
 public:
  Projection(const Matrix& matrix, std::optional<Norm> norm,
             const std::optional<std::vector<float>>& bias, Activation activation, float scale = 1);

  [[nodiscard]] const Matrix& matrix() const { return matrix_; }

  // Whether many of its outputs are zeros.
  [[nodiscard]] bool rectifies() const { return activation_ == Activation::kRelu; }
  // Whether a larger sum never gives a smaller output, but for the error of tanh.
  [[nodiscard]] bool keeps_order() const {
    return (activation_ == Activation::kNone || activation_ == Activation::kTanh) && scale_ > 0 &&
           !matrix_.gated();
  }
  // Lets it skip the inputs that are zero. That changes no result.
  void expect_sparse_inputs(Engine& engine);

  // Rows of `out` must have room for whole panels: see padded_stride. Each thread ends by
  // fetching the start of its share of the `following` matrix.
  void apply(Engine& engine, Strided in, int rows, Strided out, bool accumulate,
             const Matrix* following = nullptr) const;

  // Of one row's outputs, writes only the panels that hold these.
  void apply_to_panels_of(Engine& engine, float* in, const std::vector<int>& outputs,
                          float* out) const;

  // The output for a sum that includes its bias.
  [[nodiscard]] float output_of(const Engine& engine, float sum) const;
  // If it keeps order: turns a row of upper bounds on such sums into bounds on the outputs.
  void bound_outputs(const Engine& engine, float* row) const;

  [[nodiscard]] NormView norm_view() const { return norm_ ? norm_->view() : NormView{}; }
  [[nodiscard]] Product product(const float* staged, int rows, Strided out, bool accumulate) const;

 private:
  void apply_sections(Engine& engine, Strided in, int rows, Strided out, bool accumulate,
                      const Matrix* following) const;

  Matrix matrix_;
  Panels weights_;
  std::optional<Norm> norm_;
  std::vector<float> bias_;
  // Of the matrix's sections, with only the norm.
  std::vector<Projection> sections_;
  Activation activation_;
  float scale_;
};

// Room for the widest panel, and an odd number of lines so that rows spread over the cache's sets.
constexpr std::ptrdiff_t padded_stride(int width) {
  return pad_to(width, 2 * kLineFloats) + kLineFloats;
}

}  // namespace headlong
