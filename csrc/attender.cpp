#include "attender.h"

#include <algorithm>

#include "distant_keys.h"

namespace headlong {
namespace {

// One layer's work in one pass. It is small, since each job copies it.
struct Attending {
  const Attender* layer;
  Engine* engine;
  const KVCache* cache;
  const Band* bands;
  const AttentionMask* masks;
  Strided queries;
  Strided out;
  int group;
  int rows;
  // [key head][row][query head][2], or null.
  float* statistics;

  [[nodiscard]] Strided corner(Strided all, int row, std::ptrdiff_t key_head, int size) const {
    return {all.data + row * all.stride + key_head * group * size, all.stride};
  }

  [[nodiscard]] KeySource source_of(const Band& band, int key_head) const {
    KeySource source = cache->head(layer->layer, key_head);
    source.table = band.table->slots().data();
    source.count = band.reach;
    return source;
  }

  [[nodiscard]] AttentionTask task(const Band& band, int key_head, int thread) const {
    const KeySource source = source_of(band, key_head);
    const std::ptrdiff_t first_head = std::ptrdiff_t{key_head} * group;
    const int bias_width = size_of(layer->distance_bias) / layer->heads;
    return {
        .queries = corner(queries, band.first, key_head, source.values.size),
        .out = corner(out, band.first, key_head, source.values.size),
        .masks = &masks[band.first],
        .rows = band.rows,
        .heads = group,
        .source = source,
        .spread = band.spread,
        .scale = layer->scale,
        .window = layer->window,
        .ahead = layer->ahead,
        .first_key = band.distant != nullptr ? band.distant->replaced() : 0,
        .distance_bias = bias_width > 0 ? &layer->distance_bias[first_head * bias_width] : nullptr,
        .bias_reach = bias_width / 2,
        .softcap = layer->softcap,
        .sinks = layer->sinks.empty() ? nullptr : &layer->sinks[first_head],
        .rounded = cache->rounded(),
        .scratch = engine->workspaces[thread].floats.data(),
        .statistics =
            statistics == nullptr
                ? nullptr
                : statistics + 2 * (first_head * rows + std::ptrdiff_t{band.first} * group)};
  }

  [[nodiscard]] AttentionTask distant_task(const Band& band, int key_head, int thread) const {
    AttentionTask distant = task(band, key_head, thread);
    distant.source = band.distant->source(layer->layer, key_head);
    distant.masks = nullptr;
    distant.spread = distant.first_key = 0;
    return distant;
  }
};

void choose_keys(const Attending& work, const Pass& pass, int key_heads) {
  std::vector<Span> choosing;
  for (const Span& span : pass.spans()) {
    const auto& distant = span.segment->table.distant();
    if (!distant || span.count == 0) continue;
    if (distant->choosing_floats() == 0) continue;
    const auto same = [&](const Span& other) { return other.segment->table.distant() == distant; };
    if (std::ranges::none_of(choosing, same)) choosing.push_back(span);
    work.engine->reserve_floats(distant->choosing_floats());
  }
  if (choosing.empty()) return;
  work.engine->pool.run(size_of(choosing) * key_heads, [work, key_heads, spans = choosing.data()](
                                                           int chunk, int thread) {
    const auto [segment, first, count] = spans[chunk / key_heads];
    const int layer = work.layer->layer;
    const Strided queries =
        work.corner(work.queries, first, chunk % key_heads, work.cache->head_size(layer));
    segment->table.distant()->choose(layer, chunk % key_heads, {queries, count, work.group},
                                     work.engine->workspaces[thread].floats.data());
  });
}

bool weighs_distant(const Band& band) {
  return band.ends_sequence && band.distant != nullptr && band.distant->wants_weights();
}

void weigh_distant(const Attending& work, const Band& band, int key_heads) {
  work.engine->pool.run(key_heads, [&](int key_head, int thread) {
    Band last = band;
    last.first += band.rows - 1, last.rows = 1;
    float* weights = band.distant->weights(work.layer->layer, key_head);
    std::fill_n(weights, band.distant->count(), 0.0F);
    work.engine->kernels.add_attention_weights(work.distant_task(last, key_head, thread),
                                               {weights, 0});
  });
}

Output mean_weights(const Attending& work, const Pass& pass, int band_count, int key_heads) {
  std::ptrdiff_t entries = 1;
  for (const Span& span : pass.spans()) {
    const Segment& segment = *span.segment;
    entries = std::max<std::ptrdiff_t>(entries,
                                       (work.layer->cross ? segment.source : segment.table).size());
  }
  // Each key head has sums of its own, so that they are added in one order on any thread count.
  std::vector<float> sums(entries * pass.rows() * key_heads);
  const auto sums_of = [&](std::ptrdiff_t key_head, int row) {
    return &sums[(key_head * pass.rows() + row) * entries];
  };
  work.engine->pool.run(band_count * key_heads, [&](int chunk, int thread) {
    const Band& band = work.bands[chunk % band_count];
    work.engine->kernels.add_attention_weights(work.task(band, chunk / band_count, thread),
                                               {sums_of(chunk / band_count, band.first), entries});
  });
  const Indices rows = pass.output_rows();
  Output means{static_cast<std::size_t>(entries), std::vector<float>(entries * rows.size())};
  const auto heads = static_cast<float>(work.layer->heads);
  work.engine->pool.run(size_of(rows), [&](int row, int /*thread*/) {
    float* mean = &means.values[row * entries];
    for (int key_head = 0; key_head < key_heads; ++key_head) {
      const float* sum = sums_of(key_head, rows[row]);
      for (std::ptrdiff_t at = 0; at < entries; ++at) mean[at] += sum[at] / heads;
    }
  });
  return means;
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
  const int size = cache.head_size(layer);
  const auto fits = [&](const Span& span) {
    const auto& distant = span.segment->table.distant();
    return !distant || distant->cache().shares(cache, layer);
  };
  const bool plain = !cross && window == kMaxSize && ahead == 0 && distance_bias.empty() &&
                     std::ranges::all_of(pass.spans(), fits);
  const AttentionKind kind{key_heads, heads / key_heads, window, ahead, cross, plain};
  const AttentionPlan& plan =
      pass.plans().try_emplace(kind, pass, kind, engine.pool.threads()).first->second;
  const bool weighs = weights != nullptr || std::ranges::any_of(plan.bands, weighs_distant);
  std::vector<float> statistics(weighs ? std::size_t{2} * pass.rows() * heads : 0);
  const Attending work{
      this,    &engine, &cache,     plan.bands.data(), plan.masks.data(),
      queries, out,     kind.group, pass.rows(),       weighs ? statistics.data() : nullptr};
  if (plain) choose_keys(work, pass, key_heads);

  engine.reserve_floats(engine.kernels.attention_scratch(plan.queries, plan.entries, size));
  const std::ptrdiff_t partial = pad_to(size, kGroup) + kPartialExtra;
  const Strided partials{engine.attention_partials.reserve(key_heads * plan.partials * partial),
                         plan.partials * partial};
  const int count = size_of(plan.items);
  engine.pool.run(count * key_heads, [=, items = plan.items.data()](int chunk, int thread) {
    const AttentionItem& item = items[chunk % count];
    const Band& band = work.bands[item.band];
    const int key_head = chunk / count;
    AttentionTask task = item.distant ? work.distant_task(band, key_head, thread)
                                      : work.task(band, key_head, thread);
    if (band.splits == 0) {
      const int next = std::min(chunk + 1, count * key_heads - 1);
      const KeySource following =
          work.source_of(work.bands[items[next % count].band], next / count);
      task.following = &following;
      return work.engine->kernels.attend(task);
    }
    work.engine->kernels.attend_splits(
        task, item.first_split, item.last_split,
        partials.data + key_head * partials.stride + item.first_partial * partial);
  });
  if (const int bands = size_of(plan.divided); bands > 0) {
    engine.pool.run(bands * key_heads, [=, divided = plan.divided.data()](int chunk, int thread) {
      const Band& band = work.bands[divided[chunk % bands]];
      const int key_head = chunk / bands;
      work.engine->kernels.merge_splits(
          work.task(band, key_head, thread),
          partials.data + key_head * partials.stride + band.first_partial * partial, band.splits);
    });
  }
  if (!weighs) return;
  for (const Band& band : plan.bands) {
    if (weighs_distant(band)) weigh_distant(work, band, key_heads);
  }
  if (weights != nullptr) *weights = mean_weights(work, pass, size_of(plan.bands), key_heads);
}

}  // namespace headlong
