// Tests the AMX kernels through the kernel interface: on the model, and on the unit if it is there.
// The references are plain scalar loops, which share no code with the model.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>

#include "agreement.h"
#include "checks.h"
#include "processor.h"

namespace headlong {
namespace {

using Floats = std::vector<float>;
using Entries = std::vector<std::int32_t>;

int passed = 0;
int failed = 0;
std::mt19937 generator(11);

void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED: %s\n", what.c_str());
}

bool same_bits(const float* first, const float* second, std::size_t count) {
  return std::memcmp(first, second, count * sizeof(float)) == 0;
}

Floats random_floats(std::size_t count, float spread = 0) {
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(generator) * std::exp(spread * normal(generator));
  return values;
}

float truncated(float value) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & 0xffff0000U);
}

float nearest(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
}

// Weights that bfloat16 holds, packed for one set.
class Layer {
 public:
  static constexpr int kOutputs = 96;

  Layer(const Kernels& kernels, const Floats& weights, Storage storage)
      : kernels_(kernels),
        inputs_(size_of(weights) / kOutputs),
        ones_(pad_to(inputs_, kGroup), 1.0F),
        panels_(kernels.empty_panels(storage, inputs_)),
        packed_(kOutputs / panels_.outputs * panels_.panel_bytes) {
    std::vector<std::uint16_t> halves;
    for (const float weight : weights) halves.push_back(std::bit_cast<std::uint32_t>(weight) >> 16);
    std::vector<const std::byte*> rows;
    for (int row = 0; row < kOutputs; ++row) {
      rows.push_back(reinterpret_cast<const std::byte*>(&halves[row * inputs_]));
    }
    Panels exact = kernels.empty_panels(Storage::kBFloat16, inputs_);
    std::vector<std::byte> spare(exact.panel_bytes);
    exact.data = spare.data();
    for (int panel = 0; panel < kOutputs / panels_.outputs; ++panel) {
      std::byte* to = &packed_[panel * panels_.panel_bytes];
      const bool as_stored = storage == exact.storage;
      kernels.pack(&rows[panel * panels_.outputs], inputs_, exact.storage,
                   as_stored ? to : spare.data());
      if (!as_stored) kernels.quantize_panel(exact, nullptr, ones_.data(), storage, to);
    }
    panels_.data = packed_.data();
    panels_.input_scales = ones_.data();
  }

  // What the staged rows leave unwritten is NaN, which must reach no output.
  Floats apply(Floats& in, int rows) const {
    const FloatMode mode;
    Floats staged(kernels_.staged_floats(panels_, rows), std::bit_cast<float>(~0U));
    Floats out(rows * kOutputs);
    kernels_.stage({in.data(), inputs_}, rows, inputs_, {}, panels_, staged.data());
    kernels_.multiply({panels_,
                       staged.data(),
                       rows,
                       nullptr,
                       Activation::kNone,
                       false,
                       false,
                       {out.data(), kOutputs}},
                      0, kOutputs / panels_.outputs);
    return out;
  }

 private:
  const Kernels& kernels_;
  int inputs_;
  Floats ones_;
  Panels panels_;
  std::vector<std::byte> packed_;
};

Floats random_weights(int inputs) {
  Floats weights = random_floats(Layer::kOutputs * inputs, 1);
  std::transform(weights.begin(), weights.end(), weights.begin(), truncated);
  return weights;
}

// Each step of 32 is two chains, whose sum joins the total. A product of bfloat16s is exact.
float tile_sum(const Floats& values, const float* weights) {
  float total = 0;
  for (int first = 0; first < size_of(values); first += 32) {
    float chains[2] = {};
    for (int at = first; at < std::min(first + 32, size_of(values)); ++at) {
      chains[at / 16 % 2] += values[at] * weights[at];
    }
    total += chains[0] + chains[1];
  }
  return total;
}

Floats scalar_products(const Floats& in, const Floats& weights, int inputs, bool exact) {
  Floats out;
  for (auto row = in.begin(); row != in.end(); row += inputs) {
    Floats pieces[3];
    std::for_each(row, row + inputs, [&](float rest) {
      for (Floats& piece : pieces)
        rest -= piece.emplace_back(exact ? truncated(rest) : nearest(rest));
    });
    for (int output = 0; output < Layer::kOutputs; ++output) {
      const auto sum = [&](int piece) {
        return tile_sum(pieces[piece], &weights[output * inputs]);
      };
      out.push_back(exact ? sum(2) + sum(1) + sum(0) : sum(0));
    }
  }
  return out;
}

void check_products(const Kernels& kernels, Storage storage, int inputs, int most_rows) {
  const Floats weights = random_weights(inputs);
  Floats in = random_floats(most_rows * inputs, 1);
  const bool integers = storage >= Storage::kInt8;
  const Floats expected = integers
                              ? Layer(avx2::kKernels, weights, storage).apply(in, most_rows)
                              : scalar_products(in, weights, inputs, storage == Storage::kBFloat16);
  const Layer layer(kernels, weights, storage);
  for (const int rows : {1, 2, 3, 5, 6, 7, 10, 11, 16, 17, 22, 32, 33, 43, 65, 96, 97, 200}) {
    if (rows > most_rows) break;
    expect(same_bits(layer.apply(in, rows).data(), expected.data(), rows * Layer::kOutputs),
           std::string(kernels.name) + ": storage " + std::to_string(static_cast<int>(storage)) +
               ", " + std::to_string(rows) + " rows of " + std::to_string(inputs));
  }
}

// Sums of 27 bits, which a float must round, and round once.
void check_largest_sums(const Kernels& kernels) {
  constexpr int kRows = 20;
  const auto near_one = [](Floats values) {
    for (float& value : values) value = 1 - std::abs(value) / 16;
    return values;
  };
  Floats weights = near_one(random_floats(Layer::kOutputs * kGroup));
  Floats in = near_one(random_floats(kRows * kGroup));
  std::transform(in.begin(), in.begin() + kRows / 2 * kGroup, in.begin(), std::negate());
  for (const Storage storage : {Storage::kInt8, Storage::kInt4}) {
    expect(Layer(kernels, weights, storage).apply(in, kRows) ==
               Layer(avx2::kKernels, weights, storage).apply(in, kRows),
           std::string(kernels.name) + ": the largest integer sums");
  }
}

void check_pieces_beat_a_chain(const Kernels& kernels) {
  constexpr int kInputs = 1024;
  constexpr int kRows = 4;
  const Floats weights = random_weights(kInputs);
  Floats in = random_floats(kRows * kInputs, 1);
  const auto error = [&](const Kernels& set) {
    const Floats out = Layer(set, weights, Storage::kBFloat16).apply(in, kRows);
    double squares = 0;
    for (int at = 0; at < size_of(out); ++at) {
      const float* row = &in[at / Layer::kOutputs * kInputs];
      const double exact =
          std::inner_product(row, row + kInputs, &weights[at % Layer::kOutputs * kInputs], 0.0,
                             std::plus(), std::multiplies<double>());
      squares += (out[at] - exact) * (out[at] - exact);
    }
    return std::sqrt(squares);
  };
  expect(error(kernels) < error(avx2::kKernels) / 2,
         std::string(kernels.name) + ": the error of three pieces");
}

// The keys and values of one head, and rows of queries against them.
struct Head {
  int size;
  int heads;
  int window;
  Floats cache;

  [[nodiscard]] int padded() const { return pad_to(size, kLineFloats); }
  [[nodiscard]] float* key(int slot) { return &cache[2 * slot * padded()]; }
  [[nodiscard]] float* value(int slot) { return key(slot) + padded(); }

  Floats attend(const Kernels& kernels, float* queries, const std::vector<AttentionMask>& masks,
                const Entries& table) {
    const FloatMode mode;
    const int rows = size_of(masks);
    const int count = size_of(table);
    std::vector<std::byte*> blocks;
    for (int slot = 0; slot <= table.back(); slot += kBlockSlots)
      blocks.push_back(reinterpret_cast<std::byte*>(key(slot)));
    const HeadRows keys{blocks.data(), 0, 8 * padded(), size};
    const HeadRows values{blocks.data(), 4 * padded(), 8 * padded(), size};
    Floats out(rows * heads * size);
    Floats scratch(kernels.attention_scratch(rows * heads, count, size), std::bit_cast<float>(~0U));
    kernels.attend({.queries = {queries, heads * size},
                    .out = {out.data(), heads * size},
                    .masks = masks.data(),
                    .rows = rows,
                    .heads = heads,
                    .source = {keys, values, table.data(), count},
                    .spread = count,
                    .scale = 0.25F,
                    .window = window,
                    .rounded = true,
                    .scratch = scratch.data()});
    return out;
  }

  // Rounds what the kernel rounds. A weight on the edge may round the other way, by 1 in 128.
  bool close(const float* query, const Entries& seen, const float* ours) {
    const Entries slots(seen.end() - std::min(window, size_of(seen)), seen.end());
    std::vector<double> scores;
    for (const int slot : slots) {
      double& score = scores.emplace_back();
      for (int at = 0; at < size; ++at)
        score += double{nearest(query[at] / 4)} * nearest(key(slot)[at]);
    }
    const double peak = *std::max_element(scores.begin(), scores.end());
    double total = 0;
    std::vector<double> mixed(size);
    for (int at = 0; at < size_of(slots); ++at) {
      total += std::exp(scores[at] - peak);
      const double weight = nearest(static_cast<float>(std::exp(scores[at] - peak)));
      for (int part = 0; part < size; ++part)
        mixed[part] += weight * nearest(value(slots[at])[part]);
    }
    return std::equal(mixed.begin(), mixed.end(), ours, [&](double sum, float found) {
      return std::abs(sum / total - found) < 2e-3;
    });
  }
};

// The last rows of a chain, then a tree whose branches cross a step of 32 keys. With `poison`, a
// few keys and values are not finite, and must spoil only the rows that attend to them.
void check_attention(const Kernels& kernels, int size, int heads, int window, int chain,
                     bool poison) {
  const int slots = chain + 30;
  const int first = std::max(0, chain - 20);
  Head head{size, heads, window, {}};
  head.cache.resize(2 * slots * head.padded());
  for (int vector = 0; vector < 2 * slots; ++vector) {
    std::copy_n(random_floats(size).begin(), size, &head.cache[vector * head.padded()]);
  }
  const Entries spoiled =
      poison ? Entries{chain + 1, chain + 20, window < first ? first - window + 3 : slots - 1}
             : Entries{};
  for (const int slot : spoiled) head.value(slot)[size - 1] = slot % 2 == 0 ? NAN : INFINITY;
  if (poison) head.key(spoiled[0])[0] = NAN;

  // The first branch continues the chain, so that its rows need no extras at first.
  std::vector<Entries> paths(slots);
  std::vector<AttentionMask> masks;
  for (int slot = 0; slot < slots; ++slot) {
    const int parent = slot < chain + 3 ? slot - 1 : slot < chain + 6 ? chain - 1 : slot - 3;
    if (parent >= 0) paths[slot] = paths[parent];
    Entries& path = paths[slot];
    path.push_back(slot);
    int prefix = 0;
    while (prefix < size_of(path) && path[prefix] == prefix) ++prefix;
    if (slot >= first)
      masks.push_back({size_of(path) - 1, prefix, path.data() + prefix, size_of(path) - prefix});
  }
  Entries table(slots);
  std::iota(table.begin(), table.end(), 0);
  const int width = heads * size;
  Floats queries = random_floats(masks.size() * width);
  const Floats together = head.attend(kernels, queries.data(), masks, table);

  bool same = true;
  bool close = true;
  int clean = 0;
  for (int row = 0; row < size_of(masks); ++row) {
    const Entries& path = paths[first + row];
    const float* ours = &together[row * width];
    if (std::find_first_of(path.end() - std::min(window, size_of(path)), path.end(),
                           spoiled.begin(), spoiled.end()) != path.end()) {
      close = close && !std::isfinite(ours[size - 1]);
      continue;
    }
    ++clean;
    const Floats alone = head.attend(kernels, &queries[row * width],
                                     {{size_of(path) - 1, size_of(path), nullptr, 0}}, path);
    same = same && same_bits(alone.data(), ours, width);
    close = close && head.close(&queries[(row + 1) * width - size], path, ours + width - size);
  }
  const std::string what = std::string(kernels.name) + ": attention with heads of " +
                           std::to_string(size) + ", a window of " + std::to_string(window) +
                           " and a chain of " + std::to_string(chain);
  expect(same && clean > 10, what + ": bits");
  expect(close, what + ": values");
}

// A new thread has no configuration, and another library may drop or replace this thread's.
void check_configuration(const Kernels& kernels) {
  const Layer layer(kernels, random_weights(64), Storage::kBFloat16);
  Floats in = random_floats(20 * 64);
  const Floats expected = layer.apply(in, 20);
  const auto holds = [&] { return layer.apply(in, 20) == expected; };
  std::thread([&] { expect(holds(), "tiles in a new thread"); }).join();
  const pid_t child = fork();
  if (child == 0) _exit(holds() ? 0 : 1);
  int status = 1;
  expect(waitpid(child, &status, 0) == child && status == 0, "tiles after a fork");
  asm volatile("tilerelease");
  expect(holds(), "tiles after they were released");
  alignas(64) std::uint8_t one_small_tile[64] = {1};
  one_small_tile[16] = 8;
  one_small_tile[48] = 2;
  asm volatile("ldtilecfg %0" : : "m"(one_small_tile));
  expect(holds(), "tiles after another configuration");
}

void flip_last_bit(float& value) {
  value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) ^ 1);
}

// One wrong bit, in one format at few rows or at many, or in one kind of attention.
void check_faults_are_noticed() {
  static const Kernels& model = amx_model::kKernels;
  static Storage faulty_storage;
  static bool faulty_kind;
  expect(kernels_agree(model, model), "the model agrees with itself");
  Kernels products = model;
  products.multiply = [](const Product& product, int first, int last) {
    model.multiply(product, first, last);
    if (product.weights.storage == faulty_storage &&
        (faulty_kind ? product.rows > 16 : product.rows == 1)) {
      flip_last_bit(product.out.data[(product.rows - 1) * product.out.stride + 70]);
    }
  };
  Kernels attention = model;
  attention.attend = [](const AttentionTask& task) {
    model.attend(task);
    if (task.rounded == faulty_kind) flip_last_bit(task.out.data[5]);
  };
  for (const bool kind : {false, true}) {
    faulty_kind = kind;
    expect(!kernels_agree(attention, model), "a fault in attention is noticed");
    for (int storage = 0; storage <= static_cast<int>(Storage::kInt4); ++storage) {
      faulty_storage = static_cast<Storage>(storage);
      expect(!kernels_agree(products, model),
             "a fault in storage " + std::to_string(storage) + " is noticed");
    }
  }
}

void check(const Kernels& kernels) {
  std::printf("checking %s\n", kernels.name);
  for (const Storage storage :
       {Storage::kBFloat16, Storage::kBFloat16Pairs, Storage::kInt8, Storage::kInt4}) {
    check_products(kernels, storage, 7, 43);
    check_products(kernels, storage, 75, 200);
    check_products(kernels, storage, 416, 33);
  }
  check_largest_sums(kernels);
  check_pieces_beat_a_chain(kernels);
  for (const bool poison : {false, true}) {
    check_attention(kernels, 64, 3, kMaxSize, 91, poison);
    check_attention(kernels, 22, 1, kMaxSize, 4, poison);
    check_attention(kernels, 80, 2, 37, 125, poison);
    check_attention(kernels, 7, 1, 5, 64, poison);
    check_attention(kernels, 64, 3, 300, 2 * kSplitKeys - 5, poison);
  }
}

}  // namespace
}  // namespace headlong

int main() {
  using namespace headlong;
  const std::vector<const Kernels*> runnable = runnable_kernels();
  if (runnable.back() != &amx_model::kKernels) return std::puts("amx: skipped without AVX2") < 0;
  // The engine passes over a unit that differs from the model without a word, which must show here.
  if (__builtin_cpu_supports("avx512bf16") && amx_permitted()) {
    expect(runnable.front() == &amx::kKernels, "the unit agrees with the model, and is chosen");
    check(amx::kKernels);
    check_configuration(amx::kKernels);
  } else {
    std::puts("amx: no unit, or no permission to use it");
  }
  check(amx_model::kKernels);
  check_faults_are_noticed();
  std::printf("amx: %d passed, %d failed\n", passed, failed);
  return failed > 0 ? 1 : 0;
}
