// The rows of one pass, checked and laid flat.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/api.h"

namespace headlong {

using Indices = std::vector<std::int32_t>;

// One sequence's rows: see headlong.core.rows.Rows.
struct Segment {
  Indices tokens;
  Indices positions;
  Indices slots;
  Indices table;
  Indices prefixes;
  std::vector<Indices> extras;
  Indices source;
  int outputs;
};

// The rows of one segment that are still in the pass.
struct Span {
  const Segment* segment;
  int first;
  int count;
};

class Pass {
 public:
  // Borrows `segments`. Throws unless every index in them is in range.
  explicit Pass(const std::vector<Segment>& segments);

  [[nodiscard]] int rows() const { return static_cast<int>(tokens_.size()); }
  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }
  [[nodiscard]] const Indices& tokens() const { return tokens_; }
  [[nodiscard]] const Indices& slots() const { return slots_; }
  [[nodiscard]] const std::vector<Sight>& sights() const { return sights_; }
  // One more than the highest slot written, and than the highest slot read.
  [[nodiscard]] int slots_written() const { return slots_written_; }
  [[nodiscard]] int slots_read() const { return slots_read_; }

  // Drops the rows that give no output, and returns where the others stood.
  Indices keep_outputs();

 private:
  void add(const Segment& segment);

  std::vector<Span> spans_;
  Indices tokens_;
  Indices slots_;
  std::vector<Sight> sights_;
  int slots_written_ = 0;
  int slots_read_ = 0;
};

}  // namespace headlong
