// What the LM head and the sampler may ask of a kernel set. Plain data only, as in api.h.
#pragma once

namespace headlong {

struct LogitKernels {
  // The lowest index of the maximum, or -1 if any value is not finite.
  int (*argmax)(const float* values, int count);
  // The first index from `from` on whose value is above the threshold, or else `count`.
  int (*next_above)(const float* values, int from, int count, float threshold);
  float (*log_sum_exp)(const float* values, int count);
};

}  // namespace headlong
