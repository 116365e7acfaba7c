#include "experts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace headlong {
namespace {

// As in a dense product.
constexpr std::ptrdiff_t kChunkBytes = std::ptrdiff_t{64} * 1024;

// Some of the choices of one expert, which are neighbours once sorted.
struct ExpertBlock {
  int expert;
  int first;
  int rows;
};

}  // namespace

void route(const float* logits, int experts, int active, bool renormalise, const float* scales,
           float* routes) {
  // An insertion sort, which gives distinct experts even if some logits are not numbers.
  float* chosen = routes;
  float* weights = routes + active;
  for (int expert = 0; expert < experts; ++expert) {
    int place = std::min(expert, active);
    for (; place > 0 && logits[expert] > weights[place - 1]; --place) {
      if (place == active) continue;
      chosen[place] = chosen[place - 1];
      weights[place] = weights[place - 1];
    }
    if (place == active) continue;
    chosen[place] = static_cast<float>(expert);
    weights[place] = logits[expert];
  }
  const float peak = weights[0];
  const float* counted = renormalise ? weights : logits;
  float total = 0;
  for (int at = 0; at < (renormalise ? active : experts); ++at) {
    total += std::exp(counted[at] - peak);
  }
  // A damaged router must spoil the row, even through an expert that it did not choose.
  if (std::any_of(logits, logits + experts, [](float logit) { return std::isnan(logit); })) {
    total = std::numeric_limits<float>::quiet_NaN();
  }
  for (int at = 0; at < active; ++at) {
    const float scale = scales == nullptr ? 1.0F : scales[static_cast<int>(chosen[at])];
    weights[at] = std::exp(weights[at] - peak) / total * scale;
  }
}

// A choice is numbered row * active + rank.
struct Experts::Assignment {
  Indices experts;  // By choice.
  Indices places;   // By choice: where it stands once they are sorted by expert.
  Indices choices;  // By place.
  std::vector<ExpertBlock> blocks;
  int tallest = 0;
};

Experts::Experts(Projection projection, int count, int active, bool sums)
    : projection_(std::move(projection)),
      count_(within(count, 1, matrix().outputs(), "the count of experts")),
      active_(within(active, 1, count, "the count of active experts")),
      sums_(sums),
      outputs_(matrix().outputs() / count),
      panel_width_(matrix().panel_outputs() / (matrix().gated() ? 2 : 1)) {
  require(matrix().outputs() % count == 0, "the experts must divide the matrix");
  require(matrix().sections().empty(), "experts have a single format");
}

Experts::Assignment Experts::assign(Strided routes, int rows, int block_rows) const {
  const int choices = within(std::int64_t{rows} * active_, 0, kMaxSize, "the count of choices");
  Assignment made{Indices(choices), Indices(choices), Indices(choices), {}};
  Indices starts(count_ + 1);
  for (int choice = 0; choice < choices; ++choice) {
    const float expert = routes.data[choice / active_ * routes.stride + choice % active_];
    require(expert >= 0 && expert < static_cast<float>(count_), "a route names no expert");
    made.experts[choice] = static_cast<int>(expert);
    ++starts[made.experts[choice] + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int expert = 0; expert < count_; ++expert) {
    const int all = starts[expert + 1] - starts[expert];
    const int height = all == 0 ? 1 : divide_up(all, divide_up(all, block_rows));
    for (int done = 0; done < all; done += height) {
      made.blocks.push_back({expert, starts[expert] + done, std::min(height, all - done)});
    }
    made.tallest = std::max(made.tallest, height);
  }
  for (int choice = 0; choice < choices; ++choice) {
    made.places[choice] = starts[made.experts[choice]]++;
    made.choices[made.places[choice]] = choice;
  }
  return made;
}

void Experts::multiply(Engine& engine, const Assignment& assignment, Strided in,
                       Strided results) const {
  const Product whole = projection_.product(nullptr, 0, results, false);
  const std::ptrdiff_t panel_bytes = whole.weights.panel_bytes;
  const int inputs = matrix().inputs();
  const std::ptrdiff_t stride = padded_stride(inputs);
  for (Workspace& workspace : engine.workspaces) {
    workspace.floats.reserve(engine.kernels.staged_floats(whole.weights, assignment.tallest));
    workspace.gathered.reserve(assignment.tallest * stride);
  }
  // Few rows read panels in pairs.
  const int pairs = divide_up(end_panel(0), 2);
  const auto parts = static_cast<int>(
      std::clamp<std::ptrdiff_t>(end_panel(0) * panel_bytes / kChunkBytes, 1, pairs));
  const int chunks =
      within(std::int64_t{parts} * size_of(assignment.blocks), 0, 1 << 30, "the chunk count");
  engine.pool.run(chunks, [&, this, job = ++engine.jobs, parts](int chunk, int thread) {
    const int number = chunk / parts;
    const ExpertBlock& block = assignment.blocks[number];
    Workspace& workspace = engine.workspaces[thread];
    if (std::exchange(workspace.staged, {job, number}) != std::pair(job, number)) {
      float* gathered = workspace.gathered.data();
      for (int row = 0; row < block.rows; ++row) {
        const int choice = assignment.choices[block.first + row];
        const float* source = in.data + choice / active_ * in.stride;
        std::copy_n(source + (sums_ ? choice % active_ * inputs : 0), inputs,
                    gathered + row * stride);
      }
      engine.kernels.stage({gathered, stride}, block.rows, inputs, projection_.norm_view(),
                           whole.weights, workspace.floats.data());
    }
    const std::ptrdiff_t first = first_panel(block.expert);
    const int panels = end_panel(block.expert) - first_panel(block.expert);
    const auto cut = [&](std::int64_t part) {
      return std::min(panels, 2 * static_cast<int>(divide_up(panels, 2) * part / parts));
    };
    Product product = whole;
    product.weights.data += first * panel_bytes;
    if (product.bias != nullptr) product.bias += first * whole.weights.outputs;
    product.staged = workspace.floats.data();
    product.rows = block.rows;
    product.out.data += block.first * results.stride;
    if ((chunk + 1) % parts == 0 && chunk + 1 < chunks) {
      const int next = assignment.blocks[number + 1].expert;
      product.following = whole.weights.data + first_panel(next) * panel_bytes;
    }
    engine.kernels.multiply(product, cut(chunk % parts), cut(chunk % parts + 1));
  });
}

void Experts::apply(Engine& engine, Strided in, Strided routes, int rows, Strided out,
                    bool accumulate) const {
  const int block_rows = engine.kernels.blocking(matrix().panels()).block_rows;
  const Assignment assignment = assign(routes, rows, block_rows);
  const std::ptrdiff_t stride = padded_stride(outputs_ + 2 * panel_width_);
  const Strided results{engine.expert_results.reserve(assignment.choices.size() * stride), stride};
  multiply(engine, assignment, in, results);
  engine.pool.run(rows, [&, this](int row, int /*thread*/) {
    float* to = out.data + row * out.stride;
    if (!accumulate) std::fill_n(to, output_width(), 0.0F);
    for (int rank = 0; rank < active_; ++rank, to += sums_ ? 0 : outputs_) {
      const int choice = row * active_ + rank;
      const float* from = results.data + assignment.places[choice] * stride +
                          assignment.experts[choice] * outputs_ % panel_width_;
      const float weight = sums_ ? routes.data[row * routes.stride + active_ + rank] : 1.0F;
      engine.kernels.multiply_row(from, nullptr, outputs_, Activation::kNone, weight, to, true);
    }
  });
}

}  // namespace headlong
