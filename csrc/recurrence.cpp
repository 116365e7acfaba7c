#include "recurrence.h"

#include <algorithm>
#include <cmath>

namespace headlong {
namespace {

// With keys of 128, so many columns of a head's state stay in the first-level cache for a walk.
constexpr int kScanColumns = 64;
constexpr int kConvolvedColumns = 512;

float* row_of(Strided rows, int row) { return rows.data + row * rows.stride; }

// A part of a layer's state that needs no other part, and lies together in a snapshot.
struct StatePart {
  std::ptrdiff_t offset;
  std::ptrdiff_t floats;
};

// Takes each of `parts` parts along each walk, with advance(part, step, state).
template <class Locate, class Advance>
void run_walks(Engine& engine, const StatePool& snapshots, int layer, const Walks& walks, int parts,
               const Locate& locate, const Advance& advance) {
  const std::ptrdiff_t room = pad_to(static_cast<int>(locate(0).floats) + 1, kLineFloats);
  engine.reserve_floats(room * (1 + walks.forks));
  const int chunks = within(std::int64_t{parts} * walks.count(), 0, 1 << 30, "the chunk count");
  engine.pool.run(chunks, [&, layer, room](int chunk, int thread) {
    const int part = chunk / walks.count();
    const int walk = chunk % walks.count();
    const StatePart where = locate(part);
    float* state = engine.workspaces[thread].floats.data();
    const auto place = [&](int number) {
      return number >= 0 ? snapshots.at(number, layer) + where.offset
                         : state + (1 + kFork - number) * room;
    };
    for (int at = walks.starts[walk]; at < walks.starts[walk + 1]; ++at) {
      const WalkStep& step = walks.steps[at];
      if (step.load == kZeros) {
        std::fill_n(state, where.floats, 0.0F);
      } else if (step.load != kNone) {
        std::copy_n(place(step.load), where.floats, state);
      }
      advance(part, step, state);
      if (step.save != kNone) std::copy_n(state, where.floats, place(step.save));
    }
  });
}

bool records(const WalkStep& step) { return step.row != kNone && step.record != kNone; }

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

void Convolution::check(const KVCache& cache, int width) const {
  const std::int64_t all = std::int64_t{within(taps, 1, 64, "the count of taps")} * width;
  require(size_of(weights) == all && (bias.empty() || size_of(bias) == width) &&
              cache.snapshots().floats(layer) == all - width &&
              cache.records().floats(layer) == width,
          "the convolution does not fit its columns or its state");
}

void Convolution::apply(Engine& engine, const KVCache& cache, const Walks& walks, Strided in,
                        Strided out) const {
  const int width = size_of(weights) / taps;
  const auto count_of = [&](int part) {
    return std::min(kConvolvedColumns, width - part * kConvolvedColumns);
  };
  const auto locate = [&](int part) {
    const std::ptrdiff_t kept = taps - 1;
    return StatePart{kept * part * kConvolvedColumns, kept * count_of(part)};
  };
  const auto advance = [&](int part, const WalkStep& step, float* state) {
    const int first = part * kConvolvedColumns;
    const bool replays = step.row == kNone;
    float* record = step.record == kNone ? nullptr : cache.records().at(step.record, layer) + first;
    const float* input = replays ? record : row_of(in, step.row) + first;
    if (records(step)) std::copy_n(input, count_of(part), record);
    engine.kernels.convolve({.state = state,
                             .in = input,
                             .count = count_of(part),
                             .weights = &weights[first],
                             .taps = taps,
                             .tap_stride = width,
                             .bias = bias.empty() ? nullptr : &bias[first],
                             .activation = activation,
                             .out = replays ? nullptr : row_of(out, step.row) + first});
  };
  run_walks(engine, cache.snapshots(), layer, walks, divide_up(width, kConvolvedColumns), locate,
            advance);
}

void Scan::check(const KVCache& cache) const {
  const std::int64_t count = within(heads(), 1, 1 << 12, "the head count");
  within(key_size, 1, 1 << 12, "the size of a key");
  within(value_size, 1, 1 << 12, "the size of a value");
  require(count % within(key_heads, 1, count, "the key head count") == 0 &&
              size_of(time_step_bias) == count && (skip.empty() || size_of(skip) == count),
          "the scan's numbers do not fit its heads");
  require(cache.snapshots().floats(layer) == count * key_size * value_size &&
              cache.records().floats(layer) ==
                  std::int64_t{key_heads} * key_size + count * (value_size + 2),
          "the scan does not fit its state");
}

void Scan::apply(Engine& engine, const KVCache& cache, const Walks& walks, const ScanInputs& in,
                 Strided out) const {
  const std::ptrdiff_t count = heads();
  const int group = heads() / key_heads;
  const int head_parts = divide_up(value_size, kScanColumns);
  const auto count_of = [&](int part) {
    return std::min(kScanColumns, value_size - part % head_parts * kScanColumns);
  };
  const auto column_of = [&](int part) {
    return std::ptrdiff_t{part / head_parts} * value_size +
           std::ptrdiff_t{part % head_parts} * kScanColumns;
  };
  const auto locate = [&](int part) {
    return StatePart{column_of(part) * key_size, std::ptrdiff_t{count_of(part)} * key_size};
  };
  // A record holds the keys, the values, and each head's decay and gain.
  const std::ptrdiff_t values_at = std::ptrdiff_t{key_heads} * key_size;
  const std::ptrdiff_t factors_at = values_at + count * value_size;
  const auto advance = [&](int part, const WalkStep& step, float* state) {
    const std::ptrdiff_t head = part / head_parts;
    const std::ptrdiff_t key_at = (tiled ? head % key_heads : head / group) * key_size;
    const std::ptrdiff_t column = column_of(part);
    float* record = step.record == kNone ? nullptr : cache.records().at(step.record, layer);
    ScanStep one{.state = state, .key_size = key_size, .count = count_of(part), .delta = delta};
    if (step.row == kNone) {
      one.key = record + key_at;
      one.value = record + values_at + column;
      one.decay = record[factors_at + 2 * head];
      one.gain = record[factors_at + 2 * head + 1];
    } else {
      const float time = softplus(row_of(in.time_steps, step.row)[head] + time_step_bias[head]);
      one.query = row_of(in.queries, step.row) + key_at;
      one.key = row_of(in.keys, step.row) + key_at;
      one.value = row_of(in.values, step.row) + column;
      one.decay = std::exp(time * rates[head]);
      one.gain = delta ? 1.0F / (1.0F + std::exp(-row_of(in.betas, step.row)[head])) : time;
      one.skip = skip.empty() ? 0.0F : skip[head];
      one.out = row_of(out, step.row) + column;
    }
    if (records(step)) {
      std::copy_n(one.value, one.count, record + values_at + column);
      // What several parts share, the first of them writes.
      if (part % head_parts == 0) {
        record[factors_at + 2 * head] = one.decay;
        record[factors_at + 2 * head + 1] = one.gain;
        if (tiled ? head < key_heads : head % group == 0) {
          std::copy_n(one.key, key_size, record + key_at);
        }
      }
    }
    engine.kernels.scan(one);
  };
  run_walks(engine, cache.snapshots(), layer, walks, heads() * head_parts, locate, advance);
}

}  // namespace headlong
