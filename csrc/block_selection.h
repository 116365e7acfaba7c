// Sparse attention: each head reads only the blocks of a sequence's older keys that score best.
#pragma once

#include <vector>

#include "distant_keys.h"
#include "slot_table.h"

namespace headlong {

class BlockSelection : public DistantKeys {
 public:
  // Each head reads so many `blocks`, of which `sinks` are always the first. With `upper_bound`, a
  // block scores as in Quest, by the query that ranks it best. Otherwise it scores as in SpecPV.
  BlockSelection(std::shared_ptr<KVCache> cache, int blocks, int sinks, bool upper_bound);

  // Stands for the whole blocks among the table's first entries. What it stood for must be the
  // same.
  void cover(const SlotTable& table, int entries);
  // Whether passes choose blocks anew, and whether they read only the chosen ones.
  void set_mode(bool chooses, bool sparse);

  [[nodiscard]] int replaced() const override { return is_sparse() ? size_of(slots_) : 0; }
  [[nodiscard]] int count() const override { return is_sparse() ? blocks_ * kSummaryKeys : 0; }
  [[nodiscard]] KeySource source(int layer, int head) const override;
  [[nodiscard]] std::size_t choosing_floats() const override;
  void choose(int layer, int head, HeadQueries queries, float* scratch) override;
  [[nodiscard]] std::size_t bytes() const;

 private:
  struct Head {
    std::vector<std::uint32_t> summaries;
    Indices chosen;
  };

  [[nodiscard]] int covered() const { return size_of(slots_) / kSummaryKeys; }
  [[nodiscard]] bool is_sparse() const { return sparse_ && covered() > blocks_; }

  int blocks_;
  int sinks_;
  bool upper_bound_;
  bool chooses_ = true;
  bool sparse_ = true;
  Indices slots_;
  std::vector<std::vector<Head>> heads_;
};

}  // namespace headlong
