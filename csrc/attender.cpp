#include "attender.h"

#include <algorithm>

namespace headlong {
namespace {

// Enough queries to repay the transposing of their keys, with scores that still fit the L2 cache.
constexpr int kBandQueries = 84;

std::vector<AttentionMask> source_masks(const Pass& pass) {
  std::vector<AttentionMask> masks;
  for (const Span& span : pass.spans()) {
    require(span.segment->source.size() > 0, "cross-attention needs a source");
    masks.insert(masks.end(), span.count, {0, span.segment->source.size(), nullptr, 0});
  }
  return masks;
}

std::vector<AttentionMask> masks_up_to(const Pass& pass, int ahead) {
  std::vector<AttentionMask> masks = pass.masks();
  for (AttentionMask& mask : masks) {
    if (mask.extra_count == 0) mask.prefix = std::min(mask.prefix, mask.position + ahead + 1);
  }
  return masks;
}

int reach_of(const AttentionMask& mask) {
  return mask.extra_count > 0 ? mask.extras[mask.extra_count - 1] + 1 : mask.prefix;
}

std::vector<Band> cut_bands(const Pass& pass, const std::vector<AttentionMask>& masks, bool cross,
                            int tallest) {
  std::vector<Band> bands;
  for (const Span& span : pass.spans()) {
    const int end = span.first + span.count;
    for (int first = span.first; first < end; first += tallest) {
      Band band{&(cross ? span.segment->source : span.segment->table).slots(), first,
                std::min(tallest, end - first), 0};
      for (int row = first; row < first + band.rows; ++row) {
        band.reach = std::max(band.reach, reach_of(masks[row]));
      }
      bands.push_back(band);
    }
  }
  return bands;
}

// Every layer of a pass has the same bands. Workers then find them in their own caches.
const Banding& banding_of(Pass& pass, bool cross, int ahead, int tallest) {
  const auto [found, is_new] = pass.bandings().try_emplace({cross, ahead, tallest});
  Banding& banding = found->second;
  if (is_new) {
    banding.masks = cross       ? source_masks(pass)
                    : ahead > 0 ? masks_up_to(pass, ahead)
                                : pass.masks();
    banding.bands = cut_bands(pass, banding.masks, cross, tallest);
  }
  return banding;
}

std::size_t longest_table(const Pass& pass, bool cross) {
  std::size_t longest = 1;
  for (const Span& span : pass.spans()) {
    longest =
        std::max(longest, (cross ? span.segment->source : span.segment->table).slots().size());
  }
  return longest;
}

}  // namespace

void Attender::check(const KVCache& cache) const {
  within(heads, 1, 1 << 12, "the head count");
  within(window, 1, kMaxSize, "the window");
  within(ahead, 0, cross ? 0 : window - 1, "the keys ahead");
  require(heads % cache.heads(layer) == 0, "the key heads must divide the query heads");
  require(sinks.empty() || size_of(sinks) == heads, "each head needs a sink");
  const int biases = size_of(distance_bias);
  require(biases == 0 || (biases % heads == 0 && biases / heads % 2 == 1),
          "a distance bias needs an odd number of values for each head");
}

void Attender::apply(Engine& engine, const KVCache& cache, Pass& pass, Strided queries, Strided out,
                     Output* weights) const {
  const int key_heads = cache.heads(layer);
  const int head_size = cache.head_size(layer);
  const int group = heads / key_heads;
  // With many threads, shorter bands give each of them one.
  const int bands_wanted = divide_up(engine.pool.threads(), key_heads);
  const int tallest =
      std::clamp(divide_up(pass.rows(), bands_wanted), 1, divide_up(kBandQueries, group));
  const Banding& banding = banding_of(pass, cross, ahead, tallest);
  const std::vector<Band>& bands = banding.bands;
  for (const Band& band : bands) {
    const std::size_t floats =
        engine.kernels.attention_scratch(band.rows * group, band.reach, head_size);
    for (Workspace& workspace : engine.workspaces) {
      workspace.floats.reserve(floats);
      workspace.pointers.reserve<const float*>(band.reach);
    }
  }

  const int band_count = size_of(bands);
  const int chunks = within(std::int64_t{band_count} * key_heads, 0, 1 << 30, "chunk count");
  const int bias_width = size_of(distance_bias) / heads;
  // Each key head has sums of its own, so that they are added in one order on any thread count.
  const std::size_t entries = weights == nullptr ? 0 : longest_table(pass, cross);
  std::vector<float> sums(entries * pass.rows() * key_heads);
  const auto sums_of = [data = sums.data(), rows = pass.rows(), entries](std::size_t key_head,
                                                                         int row) {
    return data + (key_head * rows + row) * entries;
  };
  engine.pool.run(chunks, [=, this, &engine, &cache, listed = bands.data(),
                           masks = banding.masks.data()](int chunk, int thread) {
    const Band& band = listed[chunk % band_count];
    const int key_head = chunk / band_count;
    const Workspace& workspace = engine.workspaces[thread];
    const auto** keys = workspace.pointers.data<const float*>();
    for (int entry = 0; entry < band.reach; ++entry) {
      keys[entry] = cache.key(layer, key_head, (*band.table)[entry]);
    }
    const std::ptrdiff_t first_head = std::ptrdiff_t{key_head} * group;
    const auto corner = [&](Strided rows) {
      return Strided{rows.data + band.first * rows.stride + first_head * head_size, rows.stride};
    };
    const AttentionTask task{
        .queries = corner(queries),
        .out = corner(out),
        .masks = &masks[band.first],
        .rows = band.rows,
        .heads = group,
        .head_size = head_size,
        .keys = keys,
        .key_count = band.reach,
        .value_offset = cache.value_offset(layer),
        .scale = scale,
        .window = window,
        .ahead = ahead,
        .distance_bias = bias_width > 0 ? &distance_bias[first_head * bias_width] : nullptr,
        .bias_reach = bias_width / 2,
        .scratch = workspace.floats.data(),
        .bfloat16 = bfloat16,
        .softcap = softcap,
        .sinks = sinks.empty() ? nullptr : &sinks[first_head]};
    engine.kernels.attend(task);
    if (weights == nullptr) return;
    engine.kernels.add_attention_weights(
        task, {sums_of(key_head, band.first), static_cast<std::ptrdiff_t>(entries)});
  });
  if (weights == nullptr) return;

  const Indices rows = pass.output_rows();
  *weights = {entries, std::vector<float>(entries * rows.size())};
  engine.pool.run(size_of(rows), [&](int row, int /*thread*/) {
    float* means = &weights->values[row * entries];
    for (int key_head = 0; key_head < key_heads; ++key_head) {
      const float* sum = sums_of(key_head, rows[row]);
      for (std::size_t at = 0; at < entries; ++at) means[at] += sum[at] / static_cast<float>(heads);
    }
  });
}

}  // namespace headlong
