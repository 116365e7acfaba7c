// A list of operations on buffers of rows. Python describes it once, and runs it once for a pass.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "attender.h"
#include "experts.h"
#include "projection.h"
#include "recurrence.h"

namespace headlong {

struct Columns {
  int buffer;
  int offset;
  int width;
};

class Program {
 public:
  explicit Program(std::shared_ptr<KVCache> cache);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  [[nodiscard]] Engine& engine() const { return *engine_; }

  // Returns the number by which operations name a new buffer of `floats` for each row.
  int add_buffer(int floats);

  // Rows whose token is kGiven take the pass's vectors in turn, as they are, or else zeros.
  void add_embed(const Matrix& table, float scale, int out, bool takes_vectors);
  // Every row takes one of the pass's vectors.
  void add_load(int out);
  // Adds row `offset + position` of the table.
  void add_positions(const Matrix& table, int offset, int out);
  // Normalises `groups` neighbouring runs of each row, from column `offset`, into the same columns.
  void add_normalise(const Norm& norm, int in, int out, int offset, int groups, bool accumulate);
  void add_linear(Projection projection, int in, int out, bool accumulate);
  // For these, see headlong.models.operations.
  void add_multiply(Columns in, Columns out, const std::optional<Columns>& gate,
                    Activation activation, float scale, bool accumulate);
  void add_prune(int in, int out, float centre, float threshold);
  void add_scale_by_position(Columns columns, float slope, int period);
  void add_route(int logits, int out, bool renormalise, const std::vector<float>& scales);
  void add_experts(const Experts& experts, int in, int routes, int out, bool accumulate);
  void add_convolve_block(const std::vector<float>& weights, int block, int in, Columns corrections,
                          int out, bool accumulate);
  void add_convolve(const Convolution& convolution, Columns in, int out);
  void add_scan(const Scan& scan, Columns queries, Columns keys, Columns values, Columns time_steps,
                const std::optional<Columns>& betas, int out);
  // Writes the cosines, then the sines, of each row's position times the frequencies.
  void add_rope_table(const std::vector<float>& frequencies, int out, float scale);
  // Applies RoPE to the start of the first `heads` heads of each row.
  void add_rope(int buffer, int heads, int angles, int head_size);
  // Copies each row's keys, from column `offset`, and the values after them to the row's slot.
  void add_store(int buffer, int offset, int layer);
  // `weights` names an output for the attention weights: see Attender::apply.
  void add_attend(const Attender& attender, int queries, int out,
                  const std::optional<std::string>& weights);
  // Goes on with the rows that give an output, which move to the top of the buffers named.
  void add_keep_outputs(const std::vector<int>& buffers);
  // Appends the buffer's output rows, as they are at this point, to the output of that name.
  void add_output(const std::string& name, int buffer, bool every_row = false);

  Outputs run(const std::vector<Segment>& segments, Vectors vectors = {},
              const Walks* walks = nullptr);

 private:
  [[nodiscard]] int width(int buffer) const;
  void check_table(const Matrix& table, int out) const;
  void check(Columns columns, std::int64_t wanted) const;
  [[nodiscard]] Strided rows_of(int buffer) const;
  [[nodiscard]] Strided rows_of(Columns columns) const;
  [[nodiscard]] float* row_of(Columns columns, int row) const;
  [[nodiscard]] float* row_of(int buffer, int row) const;
  template <class Body>
  void for_each_row(const Pass& pass, const Body& body) const;

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<KVCache> cache_;
  std::vector<int> widths_;
  // The buffer that the last linear layer wrote, if that had a ReLU, or the last that was pruned.
  std::optional<int> rectified_;
  // Of the linear layers, in their order.
  std::vector<Matrix> matrices_;
  std::vector<std::function<void(Pass&)>> operations_;
  // By name. That of attention weights depends on the pass, and is 0 here.
  std::map<std::string, int> output_widths_;
};

}  // namespace headlong
