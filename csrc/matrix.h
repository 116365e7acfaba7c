// A weight matrix, packed once for one kernel set.
#pragma once

#include <string>
#include <vector>

#include "engine.h"

namespace headlong {

constexpr bool in_blocks(Storage storage) { return storage >= kFirstBlockStorage; }

// Floats count as blocks of one weight.
BlockFormat block_format(Storage stored);
Storage block_storage(const std::string& name);

// A row-major [outputs][inputs] array that the caller keeps alive while it is packed.
struct MatrixPart {
  const std::byte* data;
  int outputs;
  int inputs;
  Storage storage;
};

enum class Precision : std::uint8_t { kFull, kBFloat16, kInt8, kInt4 };

struct Quantization {
  Precision precision = Precision::kFull;
  // For integers: each input's weights are multiplied by its factor, and the input divided by it.
  std::vector<float> smoothing;
};

class Matrix {
 public:
  // The parts' outputs follow each other. A gated matrix has two parts of one shape, the gate and
  // the values, and as many outputs as one of them. If a part is in blocks, all stay as they are,
  // and may differ in format.
  Matrix(Engine& engine, const std::vector<MatrixPart>& parts, bool gated,
         const Quantization& quantization = {});
  // A copy in integers, in memory from `arena`. `centre`, of whole groups of inputs, is subtracted
  // from every row.
  Matrix(Engine& engine, Arena& arena, const Matrix& source, const Quantization& quantization,
         const float* centre = nullptr);

  // Some of the rows of a matrix in 4 bits. Given the last selection from it, they follow that
  // one's rows in the same memory, which the earlier one does not notice.
  [[nodiscard]] Matrix select(const std::vector<int>& rows, const Matrix* earlier) const;

  // The rows, one after the other. Those of a gated matrix are in the order of its panels.
  [[nodiscard]] std::vector<float> read(const std::vector<int>& rows) const;

  [[nodiscard]] int rows() const { return outputs_ * (gated_ ? 2 : 1); }
  [[nodiscard]] int inputs() const { return inputs_; }
  [[nodiscard]] int outputs() const { return outputs_; }
  [[nodiscard]] bool gated() const { return gated_; }
  // Whether it holds the weights as they were stored.
  [[nodiscard]] bool exact() const {
    return panels_.storage <= Storage::kFloat16 || in_blocks(panels_.storage);
  }
  // If the parts differ in format, each run of one format is a matrix without gates, and this one
  // has no panels of its own. Otherwise there are none.
  [[nodiscard]] const std::vector<Matrix>& sections() const { return sections_; }
  // What a product with it reads first.
  [[nodiscard]] const Matrix& first_section() const {
    return sections_.empty() ? *this : sections_[0];
  }
  [[nodiscard]] int panel_count() const;
  // The rows of the parts that one panel holds.
  [[nodiscard]] int panel_outputs() const { return panels_.outputs; }
  // The panels that hold these outputs, each once.
  [[nodiscard]] std::vector<int> panels_of(const std::vector<int>& outputs) const;
  // See Blocking.
  [[nodiscard]] int free_rows() const { return kernels_->blocking(panels_).free_rows; }
  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] const Panels& panels() const {
    require(sections_.empty(), "only a linear layer without experts can mix formats");
    return panels_;
  }

  void check_packed_for(const Engine& engine) const {
    require(kernels_ == &engine.kernels, "the matrix was packed for another kernel set");
  }

  // Puts one value for each row of the parts into the order of the panels' lanes.
  [[nodiscard]] std::vector<float> in_panel_order(const std::vector<float>& values) const;

 private:
  // Which of the parts' rows a lane of the panels holds, or -1 for padding.
  [[nodiscard]] int source_row(int lane) const;

  void pack_sections(Engine& engine, const std::vector<MatrixPart>& parts,
                     const Quantization& quantization);

  // Returns the factors by which the weights are to be multiplied.
  std::vector<float> scale_inputs(const std::vector<float>& smoothing);

  const Kernels* kernels_;
  int inputs_ = 0;
  int outputs_ = 0;
  bool gated_;
  bool selected_ = false;
  Memory memory_;
  std::shared_ptr<std::vector<float>> input_scales_;
  Panels panels_{};  // With sections, those of the first, without their data.
  std::vector<Matrix> sections_;
};

}  // namespace headlong
