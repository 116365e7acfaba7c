#include "projection.h"

#include <algorithm>
#include <utility>

namespace headlong {
namespace {

// A few microseconds of streaming: claiming a chunk is negligible, and the last one ends soon.
constexpr std::ptrdiff_t kChunkBytes = std::ptrdiff_t{64} * 1024;

// The kernels prefetch this far ahead, and so never the start of what they read.
constexpr int kLeadBytes = 4096;

// Twice the error of the kernels' tanh, and the roundings of its product with the scale.
constexpr float kTanhSlack = 1e-6F;

// Cuts a product into blocks of rows, and each block into chunks of panels.
class Chunking {
 public:
  Chunking(const Engine& engine, const Matrix& matrix, int rows)
      : rows_(rows), panels_(matrix.panel_count()) {
    const Blocking blocking = engine.kernels.blocking(matrix.panels());
    blocks_ = divide_up(rows, blocking.block_rows);
    row_step_ = blocking.row_step;
    panel_step_ = rows <= blocking.twin_rows ? 2 : 1;
    // A small matrix has few chunks, so each thread must get the same number, of the same size.
    const auto wanted = static_cast<int>(matrix.bytes() / kChunkBytes);
    block_chunks_ =
        std::min(divide_up(panels_, panel_step_), pad_to(wanted + 1, engine.pool.threads()));
    within(std::int64_t{blocks_} * block_chunks_, 1, 1 << 30, "the chunk count");
  }

  [[nodiscard]] int count() const { return blocks_ * block_chunks_; }
  [[nodiscard]] int block_of(int chunk) const { return chunk / block_chunks_; }
  // The most that any block has.
  [[nodiscard]] int block_rows() const {
    return pad_to(divide_up(pad_to(rows_, row_step_), blocks_), row_step_);
  }
  [[nodiscard]] int first_row(int block) const { return cut(rows_, row_step_, block, blocks_); }

  [[nodiscard]] std::pair<int, int> panels_of(int chunk) const {
    const int part = chunk % block_chunks_;
    return {cut(panels_, panel_step_, part, block_chunks_),
            cut(panels_, panel_step_, part + 1, block_chunks_)};
  }

  // The chunk at which the pool has a thread start, if every thread gets some.
  [[nodiscard]] int share_start(int thread, int threads) const {
    return cut(count(), 1, thread, threads);
  }

 private:
  static int cut(int total, int step, std::ptrdiff_t part, int parts) {
    return std::min(total, static_cast<int>(divide_up(total, step) * part / parts) * step);
  }

  int rows_;
  int panels_;
  int blocks_;
  int row_step_;
  int panel_step_;
  int block_chunks_;
};

}  // namespace

Norm::Norm(std::vector<float> weight, std::vector<float> bias, float epsilon)
    : weight_(std::move(weight)), bias_(std::move(bias)), epsilon_(epsilon) {
  require(size() > 0 && (bias_.empty() || size_of(bias_) == size()),
          "a norm needs weights, and as many biases or none");
}

Projection::Projection(const Matrix& matrix, std::optional<Norm> norm,
                       const std::optional<std::vector<float>>& bias, Activation activation,
                       float scale)
    : matrix_(matrix),
      weights_(matrix.first_section().panels()),
      norm_(std::move(norm)),
      activation_(activation),
      scale_(scale) {
  require(!norm_ || norm_->size() == matrix.inputs(), "a norm needs one weight for each input");
  if (bias) bias_ = matrix.in_panel_order(*bias);
  for (const Matrix& section : matrix.sections()) {
    sections_.emplace_back(section, norm_, std::nullopt, Activation::kNone);
  }
}

void Projection::expect_sparse_inputs(Engine& engine) {
  if (norm_) return;
  // A weight that is not finite must spoil every row, and not only those that do not skip it.
  std::vector<float> zeros(matrix_.inputs());
  std::vector<float> sums(padded_stride(matrix_.outputs()));
  Projection(matrix_, std::nullopt, std::nullopt, Activation::kNone)
      .apply(engine, {zeros.data(), 0}, 1, {sums.data(), 0}, false);
  weights_.sparse_inputs = std::ranges::all_of(sums, [](float sum) { return sum == 0; });
}

void Projection::apply(Engine& engine, Strided in, int rows, Strided out, bool accumulate,
                       const Matrix* following) const {
  if (rows == 0) return;
  if (!sections_.empty()) return apply_sections(engine, in, rows, out, accumulate, following);
  if (following != nullptr) following = &following->first_section();
  const Kernels& kernels = engine.kernels;
  const Chunking chunking(engine, matrix_, rows);
  engine.reserve_floats(kernels.staged_floats(weights_, chunking.block_rows()));
  const std::byte* next_weights = following != nullptr ? following->panels().data : nullptr;
  const Chunking next = following != nullptr ? Chunking(engine, *following, rows) : chunking;
  const std::ptrdiff_t next_bytes = following != nullptr ? following->panels().panel_bytes : 0;
  engine.pool.run(
      chunking.count(),
      [=, &engine, &kernels, whole = product(nullptr, rows, out, accumulate), norm = norm_view(),
       inputs = matrix_.inputs(), job = ++engine.jobs](int chunk, int thread) {
        const int block = chunking.block_of(chunk);
        const std::ptrdiff_t first = chunking.first_row(block);
        Workspace& workspace = engine.workspaces[thread];
        Product part = whole;
        part.rows = chunking.first_row(block + 1) - chunking.first_row(block);
        part.staged = workspace.floats.data();
        part.out.data += first * part.out.stride;
        // Each thread stages the rows for itself: it must bring them to its cache anyway, and the
        // norm then needs no operation of its own.
        if (std::exchange(workspace.staged, {job, block}) != std::pair(job, block)) {
          const float* row = in.data + first * in.stride;
          for (int at = 0; at < inputs; at += kLineFloats) __builtin_prefetch(row + at);
          kernels.stage({in.data + first * in.stride, in.stride}, part.rows, inputs, norm,
                        part.weights, workspace.floats.data());
        }
        const int threads = engine.pool.threads();
        if (next_weights != nullptr && chunk + 1 == chunking.share_start(thread + 1, threads)) {
          part.following =
              next_weights + next.panels_of(next.share_start(thread, threads)).first * next_bytes;
        }
        const auto [first_panel, last_panel] = chunking.panels_of(chunk);
        kernels.multiply(part, first_panel, last_panel);
      });
}

void Projection::apply_sections(Engine& engine, Strided in, int rows, Strided out, bool accumulate,
                                const Matrix* following) const {
  // A section writes whole panels, and the next one overwrites what is too much.
  const std::ptrdiff_t stride = padded_stride(matrix_.rows() + matrix_.panel_outputs());
  const Strided sums{engine.section_sums.reserve(rows * stride), stride};
  float* next = sums.data;
  for (const Projection& section : sections_) {
    const bool last = &section == &sections_.back();
    section.apply(engine, in, rows, {next, stride}, false,
                  last ? following : &(&section + 1)->matrix_);
    next += section.matrix_.outputs();
  }
  engine.reserve_floats(stride);
  engine.pool.run(rows, [&](int row, int thread) {
    float* ordered = sums.data + row * stride;
    if (matrix_.gated()) {
      const float* gates = std::exchange(ordered, engine.workspaces[thread].floats.data());
      const std::ptrdiff_t half = matrix_.panel_outputs() / 2;
      for (std::ptrdiff_t at = 0; at < matrix_.outputs(); at += half) {
        std::copy_n(gates + at, half, ordered + 2 * at);
        std::copy_n(gates + matrix_.outputs() + at, half, ordered + 2 * at + half);
      }
    }
    engine.kernels.finish(product(nullptr, 1, {out.data + row * out.stride, 0}, accumulate),
                          {ordered, 0}, matrix_.panel_count());
  });
}

void Projection::apply_to_panels_of(Engine& engine, float* in, const std::vector<int>& outputs,
                                    float* out) const {
  const Kernels& kernels = engine.kernels;
  const std::vector<int> panels = matrix_.panels_of(outputs);
  engine.reserve_floats(kernels.staged_floats(weights_, 1));
  engine.pool.run(
      size_of(panels),
      [&engine, &kernels, in, listed = panels.data(), whole = product(nullptr, 1, {out, 0}, false),
       norm = norm_view(), inputs = matrix_.inputs(), job = ++engine.jobs](int chunk, int thread) {
        Workspace& workspace = engine.workspaces[thread];
        Product part = whole;
        part.staged = workspace.floats.data();
        const std::byte* weights = part.weights.data + listed[chunk] * part.weights.panel_bytes;
        for (int at = 0; at < kLeadBytes; at += kLineBytes)
          __builtin_prefetch(weights + at % part.weights.panel_bytes, 0, 2);
        if (std::exchange(workspace.staged, {job, 0}).first != job) {
          kernels.stage({in, 0}, 1, inputs, norm, part.weights, workspace.floats.data());
        }
        kernels.multiply(part, listed[chunk], listed[chunk] + 1);
      });
}

float Projection::output_of(const Engine& engine, float sum) const {
  return engine.kernels.activate_one(sum, activation_) * scale_;
}

void Projection::bound_outputs(const Engine& engine, float* row) const {
  if (activation_ == Activation::kNone && scale_ == 1) return;
  const FloatMode mode;
  Product unbiased = product(nullptr, 1, {row, 0}, false);
  unbiased.bias = nullptr;
  engine.kernels.finish(unbiased, {row, 0}, matrix_.panel_count());
  if (activation_ == Activation::kNone) return;
  const float slack = kTanhSlack * scale_;
  std::for_each_n(row, matrix_.outputs(), [slack](float& bound) { bound += slack; });
}

Product Projection::product(const float* staged, int rows, Strided out, bool accumulate) const {
  return {.weights = weights_,
          .staged = staged,
          .rows = rows,
          .bias = bias_.empty() ? nullptr : bias_.data(),
          .activation = activation_,
          .gated = matrix_.gated(),
          .accumulate = accumulate,
          .out = out,
          .scale = scale_};
}

}  // namespace headlong
