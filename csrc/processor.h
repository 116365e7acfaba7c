// What the processor can run, and the state it must be in.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/api.h"

namespace headlong {

// The kernel sets that this processor can run, fastest first. The model of AMX, which is there
// to be tested, comes last.
std::vector<const Kernels*> runnable_kernels();
const Kernels& kernels_named(const std::string& name);

// One turn of a spin loop.
void relax();

// Rounds to nearest and flushes subnormals while it lives. Another library may have left the
// calling thread in a different mode from the workers, and then the thread would show in the bits.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace headlong
