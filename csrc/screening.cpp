#include "screening.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <utility>

namespace headlong {
namespace {

// Building a screen takes as long as reading this many bytes for each weight.
constexpr double kBuildingBytes = 40;
// So many rows take twice as long as one.
constexpr double kRowsPerRead = 10;
constexpr int kRestingPasses = 1024;

}  // namespace

Screening::Screening(const Matrix& head, std::optional<Norm> norm,
                     std::optional<std::vector<float>> bias)
    : head_(head), norm_(std::move(norm)), bias_(std::move(bias)), squares_(head.inputs()) {
  require(!head.gated() && (!norm_ || norm_->size() == head.inputs()) &&
              (!bias_ || size_of(*bias_) == head.outputs()),
          "the norm and the bias do not fit the head");
}

// Other blocks are hardly larger than a screen. And where they have minimums, a sum's terms can be
// far larger than its weights, which the bound on its rounding does not allow for.
bool Screening::serves(const Matrix& head) {
  const Storage storage = head.panels().storage;
  return !in_blocks(storage) || storage == Storage::kQ8_0 || storage == Storage::kQ6_K;
}

const Screen* Screening::choose(Engine& engine, Strided hidden, int rows, Strided normalised) {
  if (std::exchange(whole_needed_, false)) return nullptr;
  if (resting_ > 0) {
    --resting_;
    return nullptr;
  }
  const NormView norm = norm_ ? norm_->view() : NormView{};
  for (int row = 0; row < rows; ++row) {
    engine.kernels.normalise(hidden.data + row * hidden.stride, head_.inputs(), norm,
                             normalised.data + row * normalised.stride, false);
  }
  const double weights = static_cast<double>(head_.outputs()) * head_.inputs();
  const auto whole = static_cast<double>(head_.bytes());
  const double reads = std::max(1.0, 2 * rows / kRowsPerRead);
  if (!screen_) {
    observe(normalised, rows);
    regret_ += (whole - weights / 2) * reads;
    if (regret_ > kBuildingBytes * weights) build(engine, Precision::kInt4);
  } else if (regret_ <= kBuildingBytes * weights) {
    const double next = widest_ ? whole : weights;
    regret_ = std::max(0.0, regret_ - (next - static_cast<double>(screen_->bytes())) * reads);
  } else if (!widest_ && whole > 1.5 * weights) {
    widest_ = true;
    build(engine, Precision::kInt8);
  } else {
    regret_ = 0;
    resting_ = kRestingPasses;
  }
  return screen_ && resting_ == 0 ? &*screen_ : nullptr;
}

void Screening::observe(Strided normalised, int rows) {
  for (int row = 0; row < rows; ++row) {
    for (int at = 0; at < head_.inputs(); ++at) {
      const double value = normalised.data[row * normalised.stride + at];
      if (std::isfinite(value)) squares_[at] += value * value;
    }
  }
}

void Screening::build(Engine& engine, Precision precision) {
  regret_ = 0;
  try {
    screen_.emplace(engine, head_, bias_, squares_, precision);
  } catch (const std::bad_alloc&) {
    // The whole head gives the same tokens, and needs no more memory.
    widest_ = false;
    resting_ = kRestingPasses;
  }
}

}  // namespace headlong
