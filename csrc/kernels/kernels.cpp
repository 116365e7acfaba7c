// Compiled once for each instruction set, with HEADLONG_TARGET naming its namespace.
#include "kernels/amx_attention.h"
#include "kernels/amx_linear.h"
#include "kernels/attention.h"
#include "kernels/block_linear.h"
#include "kernels/linear.h"
#include "kernels/logits.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/sparse.h"
#include "kernels/summaries.h"

namespace headlong::HEADLONG_TARGET {

namespace {

std::size_t staged_floats(const Panels& weights, int rows) {
  if (weights.storage >= kFirstBlockStorage) return staged_block_floats(weights, rows);
  std::size_t floats = 0;
  with_format(weights.storage, [&]<class Format>(Format) {
    floats = Format::staged_floats(weights.padded_inputs, rows);
    with_sparse<Format>(weights, 1, [&](auto sparse) {
      floats = most(floats, sparse.staged_floats(weights.padded_inputs, rows));
    });
  });
  return floats;
}

// AMX takes the work that it is faster at, and leaves the rest to the vector kernels.

void stage(Strided in, int rows, int inputs, NormView norm, const Panels& weights, float* staged) {
  const auto for_blocks = [&](auto kernel) {
    kernel.stage(in, rows, inputs, norm, weights, staged);
  };
  if (with_block_kernel(weights, rows, for_blocks)) return;
  with_format(weights.storage, [&]<class Format>(Format format) {
    if constexpr (Format::kVectorRows != kAnyRows) {
      if (rows > Format::kVectorRows) {
        return stage_for_amx(format, in, rows, inputs, norm, weights, staged);
      }
    }
    const auto skipping = [&](auto sparse) {
      sparse.stage(in, rows, inputs, norm, weights, staged);
    };
    if (with_sparse<Format>(weights, rows, skipping)) return;
    stage_for_vectors<Format>(in, rows, inputs, norm, weights, staged);
  });
}

void multiply(const Product& product, int first_panel, int last_panel) {
  const auto on_blocks = [&](auto kernel) { kernel.multiply(product, first_panel, last_panel); };
  if (with_block_kernel(product.weights, product.rows, on_blocks)) return;
  with_format(product.weights.storage, [&]<class Format>(Format format) {
    if constexpr (Format::kVectorRows != kAnyRows) {
      if (product.rows > Format::kVectorRows) {
        return multiply_on_amx(format, product, first_panel, last_panel);
      }
    }
    const auto skipping = [&](auto sparse) { sparse.multiply(product, first_panel, last_panel); };
    if (with_sparse<Format>(product.weights, product.rows, skipping)) return;
    multiply_on_vectors<Format>(product, first_panel, last_panel);
  });
}

void finish(const Product& product, Strided sums, int panels) {
  for (std::ptrdiff_t panel = 0; panel < panels; ++panel) {
    finish_panel(product, {sums.data + panel * kPanelOutputs, sums.stride}, panel, 0, product.rows);
  }
}

std::size_t attention_scratch(int queries, int entries, int head_size) {
  std::size_t floats = Attention<FloatOperands>::scratch(queries, entries, head_size);
#ifdef HEADLONG_TILES
  floats = most(floats, AmxAttention::scratch(queries, entries, head_size));
#endif
  return floats;
}

// No row count has a say in the choice, since each kind rounds in its own way.
template <class Use>
void with_attention(const AttentionTask& task, const Use& use) {
#ifdef HEADLONG_TILES
  if (task.rounded && task.source.channels == nullptr) return use(AmxAttention(task));
#elif !defined(HEADLONG_NEON)
  if (task.rounded && task.source.keys.scales >= 0 && task.source.values.scales >= 0) {
    return use(Attention<IntegerOperands>(task));
  }
#endif
  use(Attention<FloatOperands>(task));
}

void attend(const AttentionTask& task) {
  with_attention(task, [](auto attention) { attend_whole(attention); });
}

void attend_splits(const AttentionTask& task, int first, int last, float* partials) {
  with_attention(task, [&](auto attention) { attend_apart(attention, first, last, partials); });
}

void merge_splits(const AttentionTask& task, const float* partials, int splits) {
  Splits(task).merge_all(partials, splits);
}

void add_attention_weights(const AttentionTask& task, Strided out) {
  with_attention(task, [&](auto attention) { add_weights(attention, out); });
}

}  // namespace

constinit const Kernels kKernels = {
    .name = HEADLONG_TARGET_NAME,
    .lanes = kLanes,
    .multiplies_pairs = kMultipliesPairs,
    .rounded_rows = kRoundedRows,
    .empty_panels = empty_panels,
    .blocking = blocking,
    .pack = pack,
    .quantize_panel = quantize_panel,
    .unpack = unpack,
    .copy_output = copy_output,
    .staged_floats = staged_floats,
    .stage = stage,
    .multiply = multiply,
    .finish = finish,
    .write_row = write_row,
    .read_row = read_row,
    .attention_scratch = attention_scratch,
    .attend = attend,
    .attend_splits = attend_splits,
    .merge_splits = merge_splits,
    .add_attention_weights = add_attention_weights,
    .summarise = summarise,
    .score_blocks = score_blocks,
    .normalise = normalise,
    .rotate = rotate,
    .multiply_row = multiply_row,
    .activate_one = activate_one,
    .convolve = convolve,
    .scan = scan,
    .logits = kLogitKernels,
};

}  // namespace headlong::HEADLONG_TARGET
