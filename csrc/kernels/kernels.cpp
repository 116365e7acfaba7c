// Compiled once for each instruction set, with HEADLONG_TARGET naming its namespace.
#include "kernels/attention.h"
#include "kernels/linear.h"
#include "kernels/logits.h"
#include "kernels/rowwise.h"

namespace headlong::HEADLONG_TARGET {

constinit const Kernels kKernels = {
    .name = HEADLONG_TARGET_NAME,
    .lanes = kLanes,
    .tile_rows = kTileRows,
    .multiplies_pairs = kMultipliesPairs,
    .empty_panels = empty_panels,
    .pack = pack,
    .quantize_panel = quantize_panel,
    .unpack = unpack,
    .copy_output = copy_output,
    .stage = stage,
    .multiply = multiply,
    .attention_scratch = attention_scratch,
    .attend = attend,
    .add_attention_weights = add_attention_weights,
    .normalise = normalise,
    .rotate = rotate,
    .logits = kLogitKernels,
};

}  // namespace headlong::HEADLONG_TARGET
