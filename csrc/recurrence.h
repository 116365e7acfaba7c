// Recurrent layers, and how their walks are cut into chunks for the threads.
#pragma once

#include <vector>

#include "cache.h"
#include "walks.h"

namespace headlong {

// See headlong.models.operations.Convolve.
struct Convolution {
  int layer;
  int taps;
  std::vector<float> weights;
  std::vector<float> bias;  // Or empty.
  Activation activation;

  void check(const KVCache& cache, int width) const;
  void apply(Engine& engine, const KVCache& cache, const Walks& walks, Strided in,
             Strided out) const;
};

struct ScanInputs {
  Strided queries;
  Strided keys;
  Strided values;
  Strided time_steps;
  Strided betas;
};

// See headlong.models.operations.Scan.
struct Scan {
  int layer;
  int key_heads;
  int key_size;
  int value_size;
  std::vector<float> rates;
  std::vector<float> time_step_bias;
  std::vector<float> skip;  // Or empty.
  bool delta;
  bool tiled;

  [[nodiscard]] int heads() const { return size_of(rates); }
  void check(const KVCache& cache) const;
  void apply(Engine& engine, const KVCache& cache, const Walks& walks, const ScanInputs& in,
             Strided out) const;
};

}  // namespace headlong
