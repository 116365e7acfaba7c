#include "projection.h"

#include <algorithm>
#include <utility>

namespace headlong {
namespace {

// A few microseconds of streaming: claiming a chunk is negligible, and the last one ends soon.
constexpr std::ptrdiff_t kChunkBytes = std::ptrdiff_t{64} * 1024;

}  // namespace

Norm::Norm(std::vector<float> weight, std::vector<float> bias, float epsilon)
    : weight_(std::move(weight)), bias_(std::move(bias)), epsilon_(epsilon) {
  require(size() > 0 && (bias_.empty() || size_of(bias_) == size()),
          "a norm needs weights, and as many biases or none");
}

Projection::Projection(const Matrix& matrix, std::optional<Norm> norm,
                       const std::optional<std::vector<float>>& bias, Activation activation)
    : matrix_(matrix), norm_(std::move(norm)), activation_(activation) {
  require(!norm_ || norm_->size() == matrix.inputs(), "a norm needs one weight for each input");
  if (bias) bias_ = matrix.in_panel_order(*bias);
}

void Projection::apply(Engine& engine, Strided in, int rows, Strided out, bool accumulate) const {
  if (rows == 0) return;
  const Kernels& kernels = engine.kernels;
  const Panels& weights = matrix_.panels();
  const Blocking blocking = kernels.blocking(weights);
  const int blocks = divide_up(rows, blocking.block_rows);
  const int row_steps = divide_up(rows, blocking.row_step);
  const auto first_row = [&](std::ptrdiff_t block) {
    return std::min(rows, static_cast<int>(row_steps * block / blocks) * blocking.row_step);
  };
  const int step = rows <= blocking.twin_rows ? 2 : 1;
  const int panels = matrix_.panel_count();
  const int steps = divide_up(panels, step);
  // A small matrix has few chunks, so each thread must get the same number, of the same size.
  const auto wanted = static_cast<int>(matrix_.bytes() / kChunkBytes);
  const int block_chunks = std::min(steps, pad_to(wanted + 1, size_of(engine.workspaces)));
  const auto first_panel = [&](std::ptrdiff_t chunk) {
    return std::min(panels, static_cast<int>(steps * chunk / block_chunks) * step);
  };
  const int chunks = within(std::int64_t{blocks} * block_chunks, 1, 1 << 30, "the chunk count");

  const std::size_t staged_floats =
      kernels.staged_floats(weights, divide_up(row_steps, blocks) * blocking.row_step);
  for (Workspace& workspace : engine.workspaces) {
    workspace.floats.reserve(staged_floats);
    workspace.staged_block = -1;
  }
  const NormView norm = norm_view();
  engine.pool.run(chunks, [&](int chunk, int thread) {
    const int block = chunk / block_chunks;
    const std::ptrdiff_t first = first_row(block);
    const int count = first_row(block + 1) - first_row(block);
    // Each thread stages the rows for itself: it must bring them to its cache anyway, and the
    // norm then needs no operation of its own.
    Workspace& workspace = engine.workspaces[thread];
    if (std::exchange(workspace.staged_block, block) != block) {
      kernels.stage({in.data + first * in.stride, in.stride}, count, matrix_.inputs(), norm,
                    weights, workspace.floats.data());
    }
    const Strided block_out{out.data + first * out.stride, out.stride};
    kernels.multiply(product(workspace.floats.data(), count, block_out, accumulate),
                     first_panel(chunk % block_chunks), first_panel(chunk % block_chunks + 1));
  });
}

void Projection::apply_to_panels_of(Engine& engine, float* in, const std::vector<int>& outputs,
                                    float* out) const {
  const Kernels& kernels = engine.kernels;
  require(!matrix_.gated(), "a gated matrix has no single outputs");
  float* staged = engine.workspaces[0].floats.reserve(kernels.staged_floats(matrix_.panels(), 1));
  const FloatMode mode;
  kernels.stage({in, 0}, 1, matrix_.inputs(), norm_view(), matrix_.panels(), staged);
  for (const int output : outputs) {
    const int panel =
        within(output, 0, matrix_.outputs() - 1, "the output") / matrix_.panel_outputs();
    kernels.multiply(product(staged, 1, {out, 0}, false), panel, panel + 1);
  }
}

Product Projection::product(const float* staged, int rows, Strided out, bool accumulate) const {
  return {.weights = matrix_.panels(),
          .staged = staged,
          .rows = rows,
          .bias = bias_.empty() ? nullptr : bias_.data(),
          .activation = activation_,
          .gated = matrix_.gated(),
          .accumulate = accumulate,
          .out = out};
}

}  // namespace headlong
