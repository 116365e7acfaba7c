#include "attention_plan.h"

#include <algorithm>

#include "distant_keys.h"
#include "pass.h"

namespace headlong {
namespace {

// Enough queries to repay the packing of their keys, with scores that still fit the L2 cache.
constexpr int kBandQueries = 192;
// With fewer splits, merging them in a second step would cost more than sharing them saves.
constexpr int kMinSharedSplits = 3;
// Each thread should get about so many chunks, so that none waits long for the last.
constexpr int kThreadChunks = 8;

std::vector<AttentionMask> masks_of(const Pass& pass, const AttentionKind& kind) {
  std::vector<AttentionMask> masks = pass.masks();
  for (const Span& span : pass.spans()) {
    require(!kind.cross || span.segment->source.size() > 0, "cross-attention needs a source");
    if (kind.cross) {
      std::fill_n(masks.begin() + span.first, span.count,
                  AttentionMask{0, span.segment->source.size(), nullptr, 0});
    }
  }
  for (AttentionMask& mask : masks) {
    if (kind.ahead > 0 && mask.extra_count == 0) {
      mask.prefix = std::min(mask.prefix, mask.position + kind.ahead + 1);
    }
  }
  return masks;
}

int keys_of(const AttentionMask& mask) { return mask.prefix + mask.extra_count; }

int reach_of(const AttentionMask& mask) {
  return mask.extra_count > 0 ? mask.extras[mask.extra_count - 1] + 1 : mask.prefix;
}

}  // namespace

AttentionPlan::AttentionPlan(const Pass& pass, const AttentionKind& kind, int threads)
    : masks(masks_of(pass, kind)) {
  cut_bands(pass, kind, threads);
  list_items(kind, threads);
  within(std::int64_t{size_of(items)} * kind.key_heads, 0, 1 << 30, "the chunk count");
}

void AttentionPlan::cut_bands(const Pass& pass, const AttentionKind& kind, int threads) {
  const int tallest = divide_up(kBandQueries, kind.group);
  // With many threads, shorter bands give each of them one, but each band reads all keys.
  const int shared =
      std::clamp(divide_up(pass.rows(), divide_up(threads, kind.key_heads)), 1, tallest);
  for (const Span& span : pass.spans()) {
    const SlotTable& table = kind.cross ? span.segment->source : span.segment->table;
    const bool is_long = std::min(table.size(), kind.window) >= kMinSharedSplits * kSplitKeys;
    const std::int64_t count =
        divide_up(span.count, is_long && span.count <= tallest ? tallest : shared);
    for (std::int64_t at = 0; at < count; ++at) {
      const int first = span.first + static_cast<int>(span.count * at / count);
      const int end = span.first + static_cast<int>(span.count * (at + 1) / count);
      Band band{&table, kind.plain ? table.distant().get() : nullptr, first, end - first};
      for (int row = first; row < end; ++row) {
        require(band.distant == nullptr || band.distant->replaced() <= masks[row].prefix,
                "a row must see all that its distant keys stand for");
        band.reach = std::max(band.reach, reach_of(masks[row]));
        band.spread = std::max(band.spread, reach_of(masks[row]) - keys_of(masks[row]));
      }
      band.ends_sequence = at + 1 == count;
      queries = std::max(queries, band.rows * kind.group);
      entries = std::max(entries, kSplitKeys + band.spread);
      bands.push_back(band);
    }
  }
}

void AttentionPlan::list_items(const AttentionKind& kind, int threads) {
  struct Extent {
    int first;
    int last;
    int distant;
    [[nodiscard]] int splits() const { return last - first + distant; }
  };
  std::vector<Extent> extents;
  std::int64_t work = 0;
  for (const Band& band : bands) {
    int oldest = kMaxSize;
    int end = 0;
    for (int row = band.first; row < band.first + band.rows; ++row) {
      oldest = std::min({oldest, keys_of(masks[row]), masks[row].position + 1});
      end = std::max(end, keys_of(masks[row]));
    }
    const int first =
        std::max(oldest - kind.window, band.distant != nullptr ? band.distant->replaced() : 0);
    extents.push_back({first / kSplitKeys, divide_up(end, kSplitKeys),
                       band.distant != nullptr ? divide_up(band.distant->count(), kSplitKeys) : 0});
    work += std::int64_t{extents.back().splits()} * band.rows * kind.key_heads;
  }
  const std::int64_t chunk_work = work / threads / kThreadChunks;
  for (int at = 0; at < size_of(bands); ++at) {
    Band& band = bands[at];
    const Extent extent = extents[at];
    // A prefill has bands enough, and the partial results of all would take much memory.
    const bool is_large = threads > 1 && extent.splits() >= kMinSharedSplits &&
                          band.ends_sequence &&
                          std::int64_t{extent.splits()} * band.rows > chunk_work &&
                          (at == 0 || bands[at - 1].ends_sequence);
    if (!is_large && extent.distant == 0) {
      items.push_back({at});
      continue;
    }
    divided.push_back(at);
    band.splits = extent.splits();
    band.first_partial = partials;
    const int step =
        static_cast<int>(std::clamp<std::int64_t>(chunk_work / band.rows / 2, 1, band.splits));
    const auto add = [&](int first, int last, bool distant) {
      for (; first < last; first += step) {
        items.push_back({at, first, std::min(first + step, last), distant, partials});
        partials += std::ptrdiff_t{items.back().last_split - first} * band.rows * kind.group;
      }
    };
    add(0, extent.distant, true);
    add(extent.first, extent.last, false);
  }
}

}  // namespace headlong
