// How one kind of attention layer divides a pass among the threads. No bit depends on it.
#pragma once

#include <compare>
#include <vector>

#include "kernels/api.h"
#include "slot_table.h"

namespace headlong {

class Pass;

// Layers of the same kind share a plan, which workers then find in their own caches.
struct AttentionKind {
  int key_heads;
  int group;  // The query heads of each.
  int window;
  int ahead;
  bool cross;
  bool plain;  // Whether it can attend to distant keys.

  auto operator<=>(const AttentionKind&) const = default;
};

// Neighbouring rows of one sequence, which read each key once for all.
struct Band {
  const SlotTable* table;
  DistantKeys* distant;
  int first;
  int rows;
  // The table entries that any of them sees, and AttentionTask's `spread`.
  int reach = 0;
  int spread = 0;
  // If its splits are shared out: their count, and the partial results of earlier bands.
  int splits = 0;
  std::ptrdiff_t first_partial = 0;
  bool ends_sequence = false;
};

// For each key head: a whole band, or some splits of its table or of its distant keys.
struct AttentionItem {
  int band;
  int first_split = 0;
  int last_split = 0;
  bool distant = false;
  std::ptrdiff_t first_partial = 0;
};

struct AttentionPlan {
  AttentionPlan(const Pass& pass, const AttentionKind& kind, int threads);

  std::vector<AttentionMask> masks;
  std::vector<Band> bands;
  std::vector<AttentionItem> items;
  // The bands whose splits are shared out.
  Indices divided;
  // Of one key head, counted in queries.
  std::ptrdiff_t partials = 0;
  // The most that a task has, as `attention_scratch` counts them.
  int queries = 0;
  int entries = 0;

 private:
  void cut_bands(const Pass& pass, const AttentionKind& kind, int threads);
  void list_items(const AttentionKind& kind, int threads);
};

}  // namespace headlong
