#include "matrix.h"

namespace headlong {

Matrix::Matrix(Engine& engine, const std::vector<MatrixPart>& parts, bool gated)
    : kernels_(&engine.kernels), gated_(gated) {
  require(!parts.empty(), "a matrix needs at least one part");
  require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs),
          "a gated matrix needs two parts of one shape");
  inputs_ = within(parts[0].inputs, 1, kLargest, "a matrix's input count");
  const Storage storage = parts[0].storage;
  const std::ptrdiff_t weight_bytes = storage == Storage::kFloat32 ? 4 : 2;

  std::vector<const std::byte*> rows;
  for (const MatrixPart& part : parts) {
    require(part.inputs == inputs_ && part.storage == storage,
            "a matrix's parts must have the same input count and type");
    for (int row = 0; row < part.outputs; ++row) {
      rows.push_back(part.data + row * weight_bytes * inputs_);
    }
  }
  outputs_ = within(size_of(rows) / (gated ? 2 : 1), 1, kLargest, "a matrix's output count");

  const std::ptrdiff_t width = std::ptrdiff_t{2} * kernels_->lanes;
  std::vector<const std::byte*> sources(panel_count() * width);
  for (std::size_t lane = 0; lane < sources.size(); ++lane) {
    const int row = source_row(static_cast<int>(lane));
    sources[lane] = row < 0 ? nullptr : rows[row];
  }

  const int padded_inputs = pad_to(inputs_, kLineFloats);
  const std::ptrdiff_t panel_bytes = width * padded_inputs * weight_bytes;
  memory_ = engine.arena.take(panel_count() * panel_bytes);
  panels_ = {memory_.get(), panel_bytes, padded_inputs, storage};
  engine.pool.run(panel_count(), [&](int panel, int /*thread*/) {
    kernels_->pack(&sources[panel * width], inputs_, storage, memory_.get() + panel * panel_bytes);
  });
}

int Matrix::panel_count() const { return divide_up(outputs_, kernels_->lanes * (gated_ ? 1 : 2)); }

int Matrix::source_row(int lane) const {
  if (!gated_) return lane < outputs_ ? lane : -1;
  const int lanes = kernels_->lanes;
  const int output = lane / (2 * lanes) * lanes + lane % lanes;
  const int part = lane / lanes % 2;
  return output < outputs_ ? part * outputs_ + output : -1;
}

std::vector<float> Matrix::in_panel_order(const std::vector<float>& values) const {
  require(size_of(values) == outputs_ * (gated_ ? 2 : 1), "a bias needs one value for each row");
  std::vector<float> ordered(std::size_t{2} * kernels_->lanes * panel_count());
  for (std::size_t lane = 0; lane < ordered.size(); ++lane) {
    const int row = source_row(static_cast<int>(lane));
    ordered[lane] = row < 0 ? 0.0F : values[row];
  }
  return ordered;
}

}  // namespace headlong
