#include "matrix.h"

#include <algorithm>
#include <cmath>

namespace headlong {
namespace {

Storage storage_for(Precision precision, Storage stored, const Kernels& kernels) {
  if (in_blocks(stored)) return stored;
  switch (precision) {
    case Precision::kBFloat16:
      if (kernels.multiplies_pairs) return Storage::kBFloat16Pairs;
      // Without the instructions, quantization gains only where it saves bytes.
      return stored == Storage::kFloat32 ? Storage::kBFloat16 : stored;
    case Precision::kInt8:
      return Storage::kInt8;
    case Precision::kInt4:
      return Storage::kInt4;
    case Precision::kFull:
      break;
  }
  return stored;
}

}  // namespace

BlockFormat block_format(Storage stored) {
  if (!in_blocks(stored)) return {"", 1, stored == Storage::kFloat32 ? 4 : 2};
  return kBlockFormats[static_cast<int>(stored) - static_cast<int>(kFirstBlockStorage)];
}

Storage block_storage(const std::string& name) {
  const auto* found = std::ranges::find(kBlockFormats, name, &BlockFormat::name);
  require(found != std::end(kBlockFormats), "no format of blocks has that name");
  return static_cast<Storage>(static_cast<int>(kFirstBlockStorage) + (found - kBlockFormats));
}

Matrix::Matrix(Engine& engine, const std::vector<MatrixPart>& parts, bool gated,
               const Quantization& quantization)
    : kernels_(&engine.kernels), gated_(gated) {
  require(!parts.empty(), "a matrix needs at least one part");
  require(!gated || (parts.size() == 2 && parts[0].outputs == parts[1].outputs),
          "a gated matrix needs two parts of one shape");
  inputs_ = within(parts[0].inputs, 1, kMaxSize, "a matrix's input count");
  const Storage storage = parts[0].storage;
  const bool any_blocks = std::ranges::any_of(parts, in_blocks, &MatrixPart::storage);
  require(
      quantization.smoothing.empty() || (quantization.precision >= Precision::kInt8 && !any_blocks),
      "only weights that are quantized to integers can be smoothed");

  std::vector<const std::byte*> rows;
  for (const MatrixPart& part : parts) {
    require(part.inputs == inputs_ && (part.storage == storage || any_blocks),
            "a matrix's parts must have the same input count and type");
    const BlockFormat format = block_format(part.storage);
    require(inputs_ % format.weights == 0, "a row must consist of whole blocks");
    const std::ptrdiff_t row_bytes = std::ptrdiff_t{format.bytes} * (inputs_ / format.weights);
    for (int row = 0; row < part.outputs; ++row) rows.push_back(part.data + row * row_bytes);
  }
  outputs_ = within(size_of(rows) / (gated ? 2 : 1), 1, kMaxSize, "a matrix's output count");
  if (std::ranges::count(parts, storage, &MatrixPart::storage) < size_of(parts)) {
    pack_sections(engine, parts, quantization);
    return;
  }

  panels_ =
      kernels_->empty_panels(storage_for(quantization.precision, storage, *kernels_), inputs_);
  panels_.byte_inputs = any_blocks && quantization.precision >= Precision::kInt8;
  const std::ptrdiff_t width = panels_.outputs;
  std::vector<const std::byte*> sources(panel_count() * width);
  for (std::size_t lane = 0; lane < sources.size(); ++lane) {
    const int row = source_row(static_cast<int>(lane));
    sources[lane] = row < 0 ? nullptr : rows[row];
  }

  const std::vector<float> factors = scale_inputs(quantization.smoothing);
  memory_ = engine.arena.take(bytes());
  panels_.data = memory_.get();
  const Panels exact = kernels_->empty_panels(storage, inputs_);
  for (Workspace& workspace : engine.workspaces) {
    workspace.floats.reserve<std::byte>(exact.panel_bytes);
  }
  engine.pool.run(panel_count(), [&](int panel, int thread) {
    std::byte* packed = memory_.get() + panel * panels_.panel_bytes;
    if (panels_.storage == storage) {
      kernels_->pack(&sources[panel * width], inputs_, storage, packed);
      return;
    }
    auto* unquantized = engine.workspaces[thread].floats.data<std::byte>();
    kernels_->pack(&sources[panel * width], inputs_, storage, unquantized);
    Panels source = exact;
    source.data = unquantized;
    kernels_->quantize_panel(source, nullptr, factors.data(), panels_.storage, packed);
  });
}

void Matrix::pack_sections(Engine& engine, const std::vector<MatrixPart>& parts,
                           const Quantization& quantization) {
  for (auto first = parts.begin(); first != parts.end();) {
    const Storage storage = first->storage;
    const auto last = std::find_if(first, parts.end(),
                                   [&](const MatrixPart& part) { return part.storage != storage; });
    sections_.emplace_back(engine, std::vector(first, last), false,
                           in_blocks(storage) ? quantization : Quantization{});
    first = last;
  }
  panels_ = kernels_->empty_panels(parts[0].storage, inputs_);
}

Matrix::Matrix(Engine& engine, Arena& arena, const Matrix& source, const Quantization& quantization,
               const float* centre)
    : kernels_(&engine.kernels),
      inputs_(source.inputs_),
      outputs_(source.outputs_),
      gated_(source.gated_) {
  source.check_packed_for(engine);
  require(quantization.precision >= Precision::kInt8, "a copy must be in integers");
  panels_ = kernels_->empty_panels(storage_for(quantization.precision, {}, *kernels_), inputs_);
  for (const Matrix& section : source.sections_) {
    sections_.emplace_back(engine, arena, section, quantization, centre);
  }
  if (!sections_.empty()) return;
  const std::vector<float> factors = scale_inputs(quantization.smoothing);
  memory_ = arena.take(bytes());
  panels_.data = memory_.get();
  engine.pool.run(panel_count(), [&](int panel, int /*thread*/) {
    Panels one = source.panels_;
    one.data += panel * one.panel_bytes;
    kernels_->quantize_panel(one, centre, factors.data(), panels_.storage,
                             memory_.get() + panel * panels_.panel_bytes);
  });
}

Matrix Matrix::select(const std::vector<int>& rows, const Matrix* earlier) const {
  require(panels().storage == Storage::kInt4 && !gated_ && !selected_,
          "only a whole matrix in 4 bits, without gates, has selections");
  require(earlier == nullptr || (earlier->selected_ && earlier->input_scales_ == input_scales_),
          "the earlier selection must be from the same matrix");
  for (const int row : rows) within(row, 0, outputs_ - 1, "a selected row");
  Matrix selection = earlier == nullptr ? *this : *earlier;
  const int first = earlier == nullptr ? 0 : earlier->outputs_;
  selection.outputs_ = within(first + size_of(rows), 1, outputs_, "the count of selected rows");
  if (earlier == nullptr) {
    selection.memory_ = allocate(bytes());
    selection.panels_.data = selection.memory_.get();
    selection.selected_ = true;
  }
  for (int at = 0; at < size_of(rows); ++at) {
    kernels_->copy_output(panels_, rows[at], selection.memory_.get(), first + at);
  }
  return selection;
}

std::vector<float> Matrix::read(const std::vector<int>& rows) const {
  std::vector<float> weights(rows.size() * inputs_);
  float* next = weights.data();
  for (int row : rows) {
    within(row, 0, this->rows() - 1, "the row");
    const Matrix* holder = sections_.empty() ? this : sections_.data();
    for (; row >= holder->rows(); ++holder) row -= holder->rows();
    kernels_->unpack(holder->panels_, row, inputs_, next);
    next += inputs_;
  }
  return weights;
}

std::vector<float> Matrix::scale_inputs(const std::vector<float>& smoothing) {
  require(smoothing.empty() || size_of(smoothing) == inputs_,
          "smoothing needs a factor for each input");
  std::vector<float> factors = smoothing;
  factors.resize(pad_to(inputs_, kGroup), 1.0F);
  input_scales_ = std::make_shared<std::vector<float>>();
  for (const float factor : factors) {
    require(std::isnormal(factor), "smoothing factors must be finite and not zero");
    input_scales_->push_back(1.0F / factor);
  }
  panels_.input_scales = input_scales_->data();
  return factors;
}

std::size_t Matrix::bytes() const {
  std::size_t total = sections_.empty() ? panel_count() * panels_.panel_bytes : 0;
  for (const Matrix& section : sections_) total += section.bytes();
  return total;
}

int Matrix::panel_count() const { return divide_up(rows(), panels_.outputs); }

std::vector<int> Matrix::panels_of(const std::vector<int>& outputs) const {
  require(!gated_, "a gated matrix has no single outputs");
  std::vector<int> panels;
  panels.reserve(outputs.size());
  for (const int output : outputs) {
    panels.push_back(within(output, 0, outputs_ - 1, "the output") / panel_outputs());
  }
  std::ranges::sort(panels);
  panels.erase(std::unique(panels.begin(), panels.end()), panels.end());
  return panels;
}

int Matrix::source_row(int lane) const {
  if (!gated_) return lane < outputs_ ? lane : -1;
  const int gates = panels_.outputs / 2;
  const int output = lane / panels_.outputs * gates + lane % gates;
  const int part = lane / gates % 2;
  return output < outputs_ ? part * outputs_ + output : -1;
}

std::vector<float> Matrix::in_panel_order(const std::vector<float>& values) const {
  require(size_of(values) == outputs_ * (gated_ ? 2 : 1), "a bias needs one value for each row");
  std::vector<float> ordered(std::size_t{1} * panels_.outputs * panel_count());
  for (std::size_t lane = 0; lane < ordered.size(); ++lane) {
    const int row = source_row(static_cast<int>(lane));
    ordered[lane] = row < 0 ? 0.0F : values[row];
  }
  return ordered;
}

}  // namespace headlong
