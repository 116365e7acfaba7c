// A short comparison of two kernel sets that should give the same bits.
#pragma once

#include "kernels/api.h"

namespace headlong {

// Runs every format at row counts that reach each of its kernels, and attention of both kinds.
bool kernels_agree(const Kernels& first, const Kernels& second);

}  // namespace headlong
