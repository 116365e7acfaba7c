#include "screen.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace headlong {
namespace {

constexpr int kSampledTokens = 512;
// No input counts as smaller than this share of the mean square, which bounds the factors.
constexpr double kFloor = 0.01;
// Sums that stay below this cannot overflow on the way.
constexpr double kHuge = 1e30;
// Covers squares and products that are flushed to zero.
constexpr double kTiny = 1e-15;

// Twice the relative error of a float sum of so many products, with a few roundings around it.
double summing_error(int inputs) { return (inputs + 16) * 0x1p-23; }

// Keeps a NaN, as std::max would not.
double larger(double largest, double value) {
  return value > largest || std::isnan(value) ? value : largest;
}

std::vector<double> relative(std::vector<double> squares) {
  const double mean = std::reduce(squares.begin(), squares.end()) / size_of(squares);
  for (double& square : squares) square = std::isnormal(mean) ? std::max(square / mean, kFloor) : 1;
  return squares;
}

Matrix quantized(Engine& engine, const Matrix& head, Precision precision,
                 const std::vector<float>& centre, std::vector<float> factors) {
  factors.resize(head.inputs());
  // In the model's arena, its memory would stay in use after a finer screen had replaced it.
  Arena arena;
  return {engine, arena, head, {precision, std::move(factors)}, centre.data()};
}

}  // namespace

// The product of the two norms is least where inputs and weights are spread alike.
Screen::Transform Screen::fit(const Matrix& head, const std::vector<double>& squares) {
  const std::size_t inputs = head.inputs();
  std::vector<int> tokens;
  const int step = divide_up(head.outputs(), kSampledTokens);
  for (int token = 0; token < head.outputs(); token += step) tokens.push_back(token);
  const std::vector<float> weights = head.read(tokens);
  std::vector<double> means(inputs);
  std::vector<double> spreads(inputs);
  for (std::size_t first = 0; first < weights.size(); first += inputs) {
    for (std::size_t at = 0; at < inputs; ++at) means[at] += weights[first + at];
  }
  for (double& mean : means) mean /= size_of(tokens);
  for (std::size_t first = 0; first < weights.size(); first += inputs) {
    for (std::size_t at = 0; at < inputs; ++at) {
      spreads[at] += (weights[first + at] - means[at]) * (weights[first + at] - means[at]);
    }
  }
  spreads = relative(spreads);
  const std::vector<double> sizes = relative(squares);
  const std::size_t padded = pad_to(head.inputs(), kGroup);
  Transform transform{std::vector<float>(padded), std::vector<float>(padded, 1.0F)};
  for (std::size_t at = 0; at < inputs; ++at) {
    transform.centre[at] = static_cast<float>(means[at]);
    transform.factors[at] = static_cast<float>(std::pow(sizes[at] / spreads[at], 0.25));
  }
  return transform;
}

Screen::Screen(Engine& engine, const Matrix& head, const std::optional<std::vector<float>>& bias,
               const std::vector<double>& squares, Precision precision)
    : head_(head),
      transform_(fit(head, squares)),
      projection_(quantized(engine, head, precision, transform_.centre, transform_.factors),
                  std::nullopt, bias, Activation::kNone),
      errors_(padded_stride(head.outputs())),
      norms_(errors_.size()) {
  engine.pool.run(head.panel_count(), [&](int panel, int /*thread*/) {
    engine.kernels.logits.measure_panel(head.panels(), projection_.matrix().panels(), panel,
                                        transform_.centre.data(), transform_.factors.data(),
                                        errors_.data(), norms_.data());
  });
  const double raised = 1 + summing_error(head.inputs());
  for (int token = 0; token < head.outputs(); ++token) {
    errors_[token] = static_cast<float>(std::sqrt(errors_[token]) * raised + kTiny);
    norms_[token] = static_cast<float>(std::sqrt(norms_[token]) * raised + kTiny);
    largest_norm_ = larger(largest_norm_, errors_[token] + norms_[token]);
    if (bias) largest_bias_ = larger(largest_bias_, std::abs((*bias)[token]));
  }
}

double Screen::rounding_of(const float* row, const Matrix& weights) const {
  const Panels& panels = weights.panels();
  if (panels.storage <= Storage::kFloat16) return 0;
  const bool narrow = panels.storage == Storage::kInt4 || panels.byte_inputs;
  const bool integers = panels.storage != Storage::kBFloat16Pairs;
  double squares = 0;
  for (int first = 0; first < head_.inputs(); first += kGroup) {
    const int end = std::min(first + kGroup, head_.inputs());
    float peak = kMinMagnitude;
    for (int at = first; integers && at < end; ++at) {
      peak = std::max(peak, std::abs(row[at] * panels.input_scales[at]));
    }
    const float step = peak / (narrow ? kInt4InputTop : kInt8InputTop);
    const float reciprocal = 1 / step;
    for (int at = first; at < end; ++at) {
      float lost = std::abs(row[at]) * 0x1p-8F;  // To bfloat16.
      if (integers) {
        // The kernel's own quotient may differ from this one by a few units in the last place.
        const float steps = row[at] * panels.input_scales[at] * reciprocal;
        const float off = std::abs(steps - (steps + 0x1.8p23F - 0x1.8p23F));
        lost = (off + std::abs(steps) * 0x1p-20F) * step / panels.input_scales[at];
      }
      lost /= transform_.factors[at];
      squares += double{lost} * lost;
    }
  }
  return std::sqrt(squares);
}

std::optional<Screen::Margin> Screen::margin(const float* row) const {
  double shift = 0;
  double squares = 0;
  for (int at = 0; at < head_.inputs(); ++at) {
    shift += double{row[at]} * transform_.centre[at];
    const double input = row[at] / transform_.factors[at];
    squares += input * input;
  }
  const double length = std::sqrt(squares) + kTiny;
  if (!(length < kHuge && length * largest_norm_ + largest_bias_ < kHuge)) return std::nullopt;
  const double rounding = rounding_of(row, head_) + rounding_of(row, projection_.matrix());
  // Once for the head's sums and once for the screen's. Its spare half covers all other roundings.
  const double summing = 2 * summing_error(head_.inputs());
  return Margin{static_cast<float>(shift),
                static_cast<float>(summing * (largest_bias_ + std::abs(shift)) + kTiny),
                static_cast<float>(length * (1 + summing)),
                static_cast<float>(rounding * (1 + summing) + length * summing + kTiny)};
}

void Screen::upper_bounds(const Engine& engine, const float* estimates, Margin margin,
                          float* out) const {
  engine.kernels.logits.add_margins(estimates, head_.outputs(), margin.shift + margin.constant,
                                    errors_.data(), margin.per_error, norms_.data(),
                                    margin.per_norm, out);
}

}  // namespace headlong
