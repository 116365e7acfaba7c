// The rows of one pass, checked and laid flat.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "attention_plan.h"
#include "kernels/api.h"
#include "slot_table.h"
#include "walks.h"

namespace headlong {

// One sequence's rows: see headlong.core.batch.SequenceRows.
struct Segment {
  Indices tokens;
  Indices positions;
  Indices slots;
  SlotTable table;
  Indices prefixes;
  std::vector<Indices> extras;
  SlotTable source;
  int outputs;
};

// The token of a row that brings its own embedding.
constexpr int kGiven = -1;

// The vectors that the rows of a pass bring, one after the other. The caller keeps them alive.
struct Vectors {
  const float* data = nullptr;
  int rows = 0;
  int width = 0;
};

// Rows of floats, one after the other.
struct Output {
  std::size_t width = 0;
  std::vector<float> values;
};
using Outputs = std::map<std::string, Output>;

// The rows of one segment that are still in the pass.
struct Span {
  const Segment* segment;
  int first;
  int count;
};

using AttentionPlans = std::map<AttentionKind, AttentionPlan>;

class Pass {
 public:
  // Borrows `segments`. Throws unless every index in them is in range.
  Pass(const std::vector<Segment>& segments, Vectors vectors, const Walks* walks);

  [[nodiscard]] int rows() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }
  [[nodiscard]] const Indices& tokens() const { return tokens_; }
  [[nodiscard]] const Indices& slots() const { return slots_; }
  [[nodiscard]] const std::vector<AttentionMask>& masks() const { return masks_; }
  [[nodiscard]] Outputs& outputs() { return outputs_; }
  [[nodiscard]] AttentionPlans& plans() { return plans_; }
  // Throws unless the pass has such a vector, of this width.
  [[nodiscard]] const float* vector(int index, int width) const;
  // Throws unless the pass has them, and still has all its rows.
  [[nodiscard]] const Walks& walks() const;
  // One more than the highest slot written, and than the highest slot read.
  [[nodiscard]] int slots_written() const { return slots_written_; }
  [[nodiscard]] int slots_read() const { return slots_read_; }

  // The rows that give an output.
  [[nodiscard]] Indices output_rows() const;
  // Drops the other rows, and returns where these stood.
  Indices keep_outputs();

 private:
  void add(const Segment& segment);

  Vectors vectors_;
  const Walks* walks_;
  std::vector<Span> spans_;
  Indices tokens_;
  Indices slots_;
  std::vector<AttentionMask> masks_;
  Outputs outputs_;
  AttentionPlans plans_;
  int slots_written_ = 0;
  int slots_read_ = 0;
};

}  // namespace headlong
