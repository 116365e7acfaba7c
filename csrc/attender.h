// An attention layer.
#pragma once

#include <vector>

#include "cache.h"
#include "pass.h"

namespace headlong {

struct Attender {
  int layer;
  int heads;
  float scale;
  int window;  // The most keys that a row attends to: the latest.
  bool cross;  // Rows see all of their source, instead of a part of their own table.
  std::vector<float> distance_bias;  // [heads][2 * reach + 1], or empty.
  // If not 0, the window ends so many keys after the row's own position.
  int ahead = 0;
  float softcap = 0;
  std::vector<float> sinks = {};  // One for each head, or none.

  void check(const KVCache& cache) const;
  // `weights`, unless null, gets for each output row the heads' mean attention to each entry of its
  // table, or of its source. Zeros pad the rows to the longest of those.
  void apply(Engine& engine, const KVCache& cache, Pass& pass, Strided queries, Strided out,
             Output* weights) const;
};

}  // namespace headlong
