// What the engine may ask of a kernel set. Plain data only: this header is compiled under every
// instruction set, so an inline function here could be linked into code that must not use it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/logits_api.h"

namespace headlong {

// Inner dimensions are padded with zeros to whole cache lines of floats.
constexpr int kLineFloats = 16;
constexpr int kLineBytes = 64;
// Low precisions take this many inputs at a time: few enough that one large value spoils few
// others, and enough to repay a scale.
constexpr int kGroup = 32;
// A group of inputs is rounded to the nearest integers, of which its largest becomes this: for
// 8-bit weights as far as two signed bytes reach, and for 4-bit ones as far as one does.
constexpr float kInt8InputTop = 127 * 256;
constexpr float kInt4InputTop = 127;
// No group counts as smaller, which keeps the reciprocal of its scale finite.
constexpr float kMinMagnitude = 1e-30F;

enum class Storage : std::uint8_t {
  // As a checkpoint has them, and multiplied with every bit of a float32 input.
  kFloat32,
  kBFloat16,
  kFloat16,
  // Quantized here.
  kBFloat16Pairs,
  kInt8,
  kInt4,
  // GGML's blocks, as a checkpoint has them, in the order of kBlockFormats.
  kQ8_0,
  kQ4_0,
  kQ5_0,
  kQ5_1,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIQ4_NL,
  kIQ4_XS,
  kMXFP4
};

struct BlockFormat {
  const char* name;
  int weights;
  int bytes;
};

constexpr Storage kFirstBlockStorage = Storage::kQ8_0;
constexpr BlockFormat kBlockFormats[] = {
    {"Q8_0", 32, 34},     {"Q4_0", 32, 18},   {"Q5_0", 32, 22},   {"Q5_1", 32, 24},
    {"Q4_K", 256, 144},   {"Q5_K", 256, 176}, {"Q6_K", 256, 210}, {"IQ4_NL", 32, 18},
    {"IQ4_XS", 256, 136}, {"MXFP4", 32, 17}};

enum class Activation : std::uint8_t {
  kNone,
  kRelu,
  kSilu,
  kGelu,
  kGeluTanh,
  kSigmoid,
  kTanh,
  kClampedSwiglu
};

// Rows of floats, `stride` apart.
struct Strided {
  float* data;
  std::ptrdiff_t stride;
};

// Weights in panels. A panel holds all the weights of a few outputs, laid out by their format.
struct Panels {
  const std::byte* data;
  std::ptrdiff_t panel_bytes;
  int padded_inputs;
  Storage storage;
  const float* input_scales;  // Of integer weights: what each input is multiplied by.
  int outputs;                // Of one panel.
  // Whether zeros among the inputs are worth skipping. Every weight must then be finite.
  bool sparse_inputs = false;
  // Of blocks: whether the inputs are rounded as for 4-bit weights, and not as for 8-bit ones.
  bool byte_inputs = false;
};

// How a format's products are best cut into calls. No bit depends on it.
struct Blocking {
  int block_rows;  // So many staged rows stay in a core's L2 cache while the weights stream past.
  int row_step;    // A block wastes no work if its rows are a multiple of this.
  int twin_rows;   // Up to so many rows, panels are read two at a time.
  // So many rows take about a quarter longer than one, with weights in memory. It is 0 on vector
  // units, where the bytes of a weight tell.
  int free_rows;
};

// Root-mean-square normalisation, or none when `weight` is null. With a bias it is layer
// normalisation, which first subtracts the mean.
struct NormView {
  const float* weight;
  const float* bias;
  float epsilon;
};

struct Product {
  Panels weights;
  const float* staged;
  int rows;
  const float* bias;  // In panel order, or null.
  Activation activation;
  bool gated;       // Half of a panel is gates and half is values, so it gives half the outputs.
  bool accumulate;  // Add to the output: the residual connection.
  Strided out;
  // What will be read after the last panel, if not the bytes behind it. Only to prefetch.
  const std::byte* following = nullptr;
  float scale = 1.0F;  // Of the outputs, after the activation.
};

// A row sees the first `prefix` entries of its table, then the entries that `extras` lists.
struct AttentionMask {
  int position;
  int prefix;
  const std::int32_t* extras;
  int extra_count;
};

// The KV cache grows in blocks of so many slots. One head's keys in a block are several pages in a
// row, which hardware prefetchers follow.
constexpr int kBlockSlots = 256;
// The keys that a row sees are cut into splits of this size, counted from its first.
constexpr int kSplitKeys = 256;
// In a format of few bits, so many numbers of a row share a scale and a zero point.
constexpr int kAffineGroup = 64;
// Sparse attention chooses keys in blocks of this size, by their channel-wise minima and maxima.
constexpr int kSummaryKeys = 16;

enum class RowFormat : std::uint8_t { kFloat32, kBFloat16, kInt16, kInt8, kAffine };

// Where the keys, or the values, of one head lie. A line beyond a block may be read too.
struct HeadRows {
  std::byte* const* blocks;
  std::ptrdiff_t offset;  // Of the first row in a block.
  std::ptrdiff_t row_bytes;
  int size;
  RowFormat format = RowFormat::kFloat32;
  // Of the rows' scales in a block, or -1. Integers need them. For bfloat16 they are the power of
  // two by which integer attention rounds the row.
  std::ptrdiff_t scales = -1;
  int bits = 0;  // Of kAffine: 2, 4 or 8.
  // Each slot's place in the blocks, or null if that is the slot's own number.
  const std::int32_t* places = nullptr;
};

// Keys and values in their logical order.
struct KeySource {
  HeadRows keys;
  HeadRows values;
  const std::int32_t* table;
  int count;
  // The channels of a head that the keys hold, or null for all.
  const std::int32_t* channels = nullptr;
};

// Neighbouring rows of one sequence, against one key head and the query heads that share it.
struct AttentionTask {
  Strided queries;
  Strided out;
  const AttentionMask* masks;  // If null, every row sees every key.
  int rows;
  int heads;
  KeySource source;
  // No key's entry in the table is further than this beyond its number among those its row sees.
  int spread = 0;
  float scale = 1;
  int window = 1 << 24;  // A row attends to no more than the last `window` keys that it sees.
  int ahead = 0;      // If not 0, those are counted back from so many after its position instead.
  int first_key = 0;  // No row attends to an earlier one.
  const float* distance_bias = nullptr;  // [heads][2 * bias_reach + 1], or null.
  int bias_reach = 0;
  float softcap = 0;             // If not 0, a score becomes softcap * tanh(score / softcap).
  const float* sinks = nullptr;  // For each head, a logit that joins the softmax.
  bool rounded = false;          // Whether the operands of the products may be rounded to 16 bits.
  float* scratch = nullptr;
  // Unless null, gets each query's highest score and its total weight relative to that.
  float* statistics = nullptr;
  // What the thread will probably read next, or null. Only to prefetch.
  const KeySource* following = nullptr;
};

// A query's result over some keys is its weighted values, in whole groups, and then a line for
// those statistics.
constexpr int kPartialExtra = kLineFloats;

// The scores of `blocks` blocks for one query, from summaries as `summarise` leaves them.
struct BlockScoring {
  const std::uint32_t* summaries;
  int blocks;
  const float* query;
  int size;
  // Either Quest's upper bound on a key's score, or the larger of the two products.
  bool upper_bound;
  float* out;
};

// `count` columns of one row. The state is their last inputs: [taps - 1][count].
struct ConvolutionStep {
  float* state;
  const float* in;
  int count;
  const float* weights;
  int taps;
  std::ptrdiff_t tap_stride;
  const float* bias;  // Or null.
  Activation activation;
  float* out;  // Null in a replay.
};

// `count` columns of one head, whose state is [key_size][count]. The state is multiplied by
// `decay`, and gains outer(key, gain * value). The delta rule first takes key @ state from the
// value.
struct ScanStep {
  float* state;
  int key_size;
  int count;
  bool delta;
  const float* query = nullptr;
  const float* key = nullptr;
  const float* value = nullptr;
  float decay = 0;
  float gain = 0;
  float skip = 0;
  float* out = nullptr;  // Null in a replay, which needs no query.
};

struct Kernels {
  const char* name;
  int lanes;
  bool multiplies_pairs;  // Whether Storage::kBFloat16Pairs may be used.
  // What rounded attention makes of keys and values, so that a cache need hold no more.
  RowFormat rounded_rows;

  Panels (*empty_panels)(Storage storage, int inputs);
  Blocking (*blocking)(const Panels& weights);
  // `sources` has one row of weights for each of the panel's outputs; a null row is zeros.
  void (*pack)(const std::byte* const* sources, int inputs, Storage storage, std::byte* panel);
  // Quantizes one panel to bfloat16 or to integers. Each input's weights first have its `centre`
  // subtracted, if there is one, and are multiplied by its factor.
  void (*quantize_panel)(const Panels& source, const float* centre, const float* factors,
                         Storage storage, std::byte* panel);
  void (*unpack)(const Panels& weights, int output, int inputs, float* out);
  // Of 4-bit weights: copies an output to a place that is still empty, in panels of the same shape.
  void (*copy_output)(const Panels& weights, int output, std::byte* panels, int place);
  // The room that `stage` needs for up to so many rows. It should start on a cache line.
  std::size_t (*staged_floats)(const Panels& weights, int rows);
  void (*stage)(Strided in, int rows, int inputs, NormView norm, const Panels& weights,
                float* staged);
  void (*multiply)(const Product& product, int first_panel, int last_panel);
  // Only the end of `multiply`, from the bias on, for sums in the order of so many panels.
  void (*finish)(const Product& product, Strided sums, int panels);

  void (*write_row)(const float* from, const HeadRows& rows, int slot);
  void (*read_row)(const HeadRows& rows, int slot, float* to);
  // `entries` is the lesser of the source's count and kSplitKeys + spread.
  std::size_t (*attention_scratch)(int queries, int entries, int head_size);
  void (*attend)(const AttentionTask& task);
  // The same bits in two steps, so that threads can share the splits: [split][query][partial].
  void (*attend_splits)(const AttentionTask& task, int first, int last, float* partials);
  void (*merge_splits)(const AttentionTask& task, const float* partials, int splits);
  // From the task's `statistics`: adds each head's weights to its row of `out`, by table entry.
  void (*add_attention_weights)(const AttentionTask& task, Strided out);
  // Writes a block's summary, of the keys in these slots. A line of blocks lies side by side.
  void (*summarise)(const HeadRows& keys, const std::int32_t* slots, int block,
                    std::uint32_t* summaries);
  // `out` needs room for whole lines.
  void (*score_blocks)(const BlockScoring& scoring);
  void (*normalise)(const float* in, int count, NormView norm, float* out, bool accumulate);
  void (*rotate)(float* row, int heads, int head_size, int rotated,
                 const float* cosines_then_sines);
  // in * activation(gates) * scale. `gates` may be null, and `out` may be either of the two.
  void (*multiply_row)(const float* in, const float* gates, int count, Activation activation,
                       float scale, float* out, bool accumulate);
  float (*activate_one)(float value, Activation activation);
  void (*convolve)(const ConvolutionStep& step);
  void (*scan)(const ScanStep& step);

  LogitKernels logits;
};

namespace portable {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace neon_i8mm {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}
namespace amx {
extern const Kernels kKernels;
}
namespace amx_model {
extern const Kernels kKernels;
}

}  // namespace headlong
