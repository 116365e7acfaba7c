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
// Only the name "amx" touches the matrix unit, so any other is a way around it.
const Kernels& kernels_named(const std::string& name);

// Whether the processor has AMX, and the system grants it. Linux then refuses the whole process any
// signal stack that is too small for the tiles, and it refuses the tiles if there is one already.
bool amx_permitted();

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
