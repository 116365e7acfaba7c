// What the LM head and the sampler may ask of a kernel set. Plain data only, as in api.h.
#pragma once

namespace headlong {

struct Panels;

struct LogitKernels {
  // The lowest index of the maximum, or -1 if any value is not finite.
  int (*argmax)(const float* values, int count);
  // The first index from `from` on whose value is above the threshold, or else `count`.
  int (*next_above)(const float* values, int from, int count, float threshold);
  float (*log_sum_exp)(const float* values, int count);

  // For each output of one panel of a screen (see screen.h), stores the squares of its two norms.
  void (*measure_panel)(const Panels& head, const Panels& screen, int panel, const float* centre,
                        const float* factors, float* errors, float* norms);
  // Reads and writes whole vectors.
  void (*add_margins)(const float* estimates, int count, float constant, const float* errors,
                      float per_error, const float* norms, float per_norm, float* out);
};

}  // namespace headlong
