#include "attender.h"

#include <algorithm>

namespace headlong {
namespace {

// Enough queries to repay the transposing of their keys, with scores that still fit the L2 cache.
constexpr int kBandQueries = 84;

// Neighbouring rows of one sequence, and the table entries that any of them sees.
struct Band {
  const Indices* table;
  int first;
  int rows;
  int reach;
};

std::vector<Sight> source_sights(const Pass& pass) {
  std::vector<Sight> sights;
  for (const Span& span : pass.spans()) {
    require(!span.segment->source.empty(), "cross-attention needs a source");
    sights.insert(sights.end(), span.count, {0, size_of(span.segment->source), nullptr, 0});
  }
  return sights;
}

std::vector<Sight> sights_up_to(const Pass& pass, int ahead) {
  std::vector<Sight> sights = pass.sights();
  for (Sight& sight : sights) {
    if (sight.extra_count == 0) sight.prefix = std::min(sight.prefix, sight.position + ahead + 1);
  }
  return sights;
}

int reach_of(const Sight& sight) {
  return sight.extra_count > 0 ? sight.extras[sight.extra_count - 1] + 1 : sight.prefix;
}

std::vector<Band> cut_bands(const Pass& pass, const std::vector<Sight>& sights, bool cross,
                            int tallest) {
  std::vector<Band> bands;
  for (const Span& span : pass.spans()) {
    const int end = span.first + span.count;
    for (int first = span.first; first < end; first += tallest) {
      Band band{cross ? &span.segment->source : &span.segment->table, first,
                std::min(tallest, end - first), 0};
      for (int row = first; row < first + band.rows; ++row) {
        band.reach = std::max(band.reach, reach_of(sights[row]));
      }
      bands.push_back(band);
    }
  }
  return bands;
}

}  // namespace

void Attender::check(const Cache& cache) const {
  within(plane, 0, cache.planes() - 1, "the plane");
  within(heads, 1, 1 << 12, "the head count");
  within(window, 1, kLargest, "the window");
  within(ahead, 0, cross ? 0 : window - 1, "the keys ahead");
  require(heads % cache.heads() == 0, "the key heads must divide the query heads");
  const int biases = size_of(distance_bias);
  require(biases == 0 || (biases % heads == 0 && biases / heads % 2 == 1),
          "a distance bias needs an odd number of values for each head");
}

void Attender::apply(Engine& engine, const Cache& cache, const Pass& pass, Strided queries,
                     Strided out) const {
  const int group = heads / cache.heads();
  std::vector<Sight> own;
  if (cross || ahead > 0) own = cross ? source_sights(pass) : sights_up_to(pass, ahead);
  const std::vector<Sight>& sights = cross || ahead > 0 ? own : pass.sights();
  const std::vector<Band> bands = cut_bands(pass, sights, cross, divide_up(kBandQueries, group));
  for (const Band& band : bands) {
    const std::size_t floats =
        engine.kernels.attention_scratch(band.rows * group, band.reach, cache.head_size());
    for (Workspace& workspace : engine.workspaces) {
      workspace.floats.reserve(floats);
      workspace.pointers.reserve<const float*>(band.reach);
    }
  }

  const int band_count = size_of(bands);
  const int chunks = within(std::int64_t{band_count} * cache.heads(), 0, 1 << 30, "chunk count");
  const int bias_width = size_of(distance_bias) / heads;
  engine.pool.run(chunks, [&](int chunk, int thread) {
    const Band& band = bands[chunk % band_count];
    const int key_head = chunk / band_count;
    const Workspace& workspace = engine.workspaces[thread];
    const auto** keys = workspace.pointers.data<const float*>();
    for (int entry = 0; entry < band.reach; ++entry) {
      keys[entry] = cache.key(plane, key_head, (*band.table)[entry]);
    }
    const std::ptrdiff_t first_head = std::ptrdiff_t{key_head} * group;
    const auto corner = [&](Strided rows) {
      return Strided{rows.data + band.first * rows.stride + first_head * cache.head_size(),
                     rows.stride};
    };
    engine.kernels.attend(
        {.queries = corner(queries),
         .out = corner(out),
         .sights = &sights[band.first],
         .rows = band.rows,
         .heads = group,
         .head_size = cache.head_size(),
         .keys = keys,
         .key_count = band.reach,
         .value_offset = cache.value_offset(),
         .scale = scale,
         .window = window,
         .ahead = ahead,
         .distance_bias = bias_width > 0 ? &distance_bias[first_head * bias_width] : nullptr,
         .bias_reach = bias_width / 2,
         .scratch = workspace.floats.data()});
  });
}

}  // namespace headlong
