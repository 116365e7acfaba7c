// Tests the engine without Python, for processors that the test machine can only emulate.
// Each kernel set named on the command line must agree with plain loops in double precision, and
// give a row the same bits alone and among others, on one thread and on several. Without a name,
// it prints the set that the processor gets by default.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "head.h"
#include "program.h"

namespace headlong {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

int passed = 0;
int failed = 0;

void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED: %s\n", what.c_str());
}

bool close(const float* ours, const Doubles& expected, double tolerance = 2e-5) {
  return std::equal(expected.begin(), expected.end(), ours, [=](double exact, float value) {
    return std::abs(value - exact) <= tolerance * (1 + std::abs(exact));
  });
}

bool same_bits(const float* first, const float* second, std::size_t count) {
  return std::memcmp(first, second, count * sizeof(float)) == 0;
}

// Multiples of 1/64 in [-1, 1], which every storage holds exactly.
Floats random_floats(std::size_t count) {
  static std::mt19937 generator(7);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(generator() % 129) / 64 - 1;
  return values;
}

Matrix pack(Engine& engine, const Floats& values, int inputs, Storage storage, bool gated = false,
            Precision precision = Precision::kFull) {
  std::vector<std::uint16_t> halves;
  for (const float value : values) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = value == 0 ? 0 : ((bits & 0x7fffffff) >> 13) - (112 << 10);
    halves.push_back(storage == Storage::kBFloat16 ? bits >> 16
                                                   : (bits >> 16 & 0x8000) | magnitude);
  }
  const bool wide = storage == Storage::kFloat32;
  const auto* data = wide ? reinterpret_cast<const std::byte*>(values.data())
                          : reinterpret_cast<const std::byte*>(halves.data());
  const int outputs = size_of(values) / inputs / (gated ? 2 : 1);
  std::vector<MatrixPart> parts{{data, outputs, inputs, storage}};
  if (gated) parts.push_back({data + outputs * inputs * (wide ? 4 : 2), outputs, inputs, storage});
  return {engine, parts, gated, {precision, {}}};
}

Doubles normalised(const float* row, const Floats& weight, const Floats& bias) {
  const int count = size_of(weight);
  const double mean = bias.empty() ? 0 : std::accumulate(row, row + count, 0.0) / count;
  double squares = 0;
  for (int at = 0; at < count; ++at) squares += (row[at] - mean) * (row[at] - mean);
  Doubles values(count);
  for (int at = 0; at < count; ++at) {
    values[at] = (row[at] - mean) / std::sqrt(squares / count + 1e-5) * weight[at] +
                 (bias.empty() ? 0 : bias[at]);
  }
  return values;
}

// Weights that quantization leaves almost as they are, so that a wrong product stands out: sixteen
// levels for int4, and for int8 the levels of a scale of 1/128.
Floats quantizable(Floats weights, int inputs, Precision precision) {
  if (precision < Precision::kInt8) return weights;
  const bool wide = precision == Precision::kInt8;
  for (int at = 0; at < size_of(weights); ++at) {
    const float level = wide ? std::clamp(weights[at], -63.0F / 64, 63.0F / 64)
                             : std::min(std::round(weights[at] * 8), 7.0F) / 8;
    const float largest = wide ? 126.45F / 128 : -1.0F;
    weights[at] = at % inputs % kGroup == 0 ? largest : level;
  }
  return weights;
}

void check_head(const std::string& kernels, Storage storage, bool gated,
                Precision precision = Precision::kFull, double tolerance = 2e-5) {
  constexpr int kInputs = 75;
  constexpr int kOutputs = 1003;
  constexpr int kRows = 31;
  const int parts = gated ? 2 : 1;
  const Floats weights = quantizable(random_floats(parts * kOutputs * kInputs), kInputs, precision);
  const Floats bias = random_floats(parts * kOutputs);
  const Floats norm_weight = random_floats(kInputs);
  const Floats norm_bias = random_floats(gated ? 0 : kInputs);
  const Floats rows = random_floats(kRows * kInputs);
  const auto head_on = [&](int threads) {
    auto engine = std::make_shared<Engine>(kernels, threads);
    return LMHeadKernel(engine, {pack(*engine, weights, kInputs, storage, gated, precision),
                                 Norm(norm_weight, norm_bias, 1e-5F), bias,
                                 gated ? Activation::kSilu : Activation::kGelu});
  };

  LMHeadKernel alone = head_on(1);
  std::vector<Floats> logits;
  for (int row = 0; row < kRows; ++row) {
    alone.prepare(&rows[row * kInputs], 1, kInputs);
    const int best = alone.best(0);
    const Floats& ours = logits.emplace_back(alone.logits(0));
    const Doubles input = normalised(&rows[row * kInputs], norm_weight, norm_bias);
    const auto sum = [&](int output) {
      return std::inner_product(input.begin(), input.end(), &weights[output * kInputs],
                                double{bias[output]});
    };
    Doubles expected(kOutputs);
    for (int at = 0; at < kOutputs; ++at) {
      expected[at] = gated ? sum(at) / (1 + std::exp(-sum(at))) * sum(kOutputs + at)
                           : sum(at) * std::erfc(-sum(at) / std::sqrt(2.0)) / 2;
    }
    expect(close(ours.data(), expected, tolerance), kernels + ": a projection's values");
    expect(best == std::max_element(ours.begin(), ours.end()) - ours.begin(), kernels + ": argmax");
  }
  LMHeadKernel together = head_on(3);
  for (int count = 2; count <= kRows; ++count) {
    together.prepare(rows.data(), count, kInputs);
    bool same = true;
    for (int row = 0; row < count; ++row) {
      same = same && same_bits(together.logits(row).data(), logits[row].data(), kOutputs);
    }
    expect(same, kernels + ": a projection's bits among " + std::to_string(count) + " rows");
  }
}

// Skipping zeros gives the bits of the product that does not.
void check_sparse(const std::string& kernels, Storage storage, Precision precision) {
  constexpr int kInputs = 200;
  constexpr int kOutputs = 41;
  constexpr int kRows = 17;
  constexpr std::ptrdiff_t kStride = padded_stride(kOutputs);
  Engine engine(kernels, 2);
  const Floats weights = random_floats(kOutputs * kInputs);
  const Projection dense(pack(engine, weights, kInputs, storage, false, precision), {}, {},
                         Activation::kNone);
  Projection sparse = dense;
  sparse.expect_sparse_inputs(engine);
  Floats rows = random_floats(kRows * kInputs);
  for (float& value : rows) value = std::max(value - 0.9F, 0.0F);
  for (const int count : {1, 2, 5, kRows}) {
    Floats expected(count * kStride);
    Floats ours(count * kStride);
    dense.apply(engine, {rows.data(), kInputs}, count, {expected.data(), kStride}, false);
    sparse.apply(engine, {rows.data(), kInputs}, count, {ours.data(), kStride}, false);
    expect(same_bits(ours.data(), expected.data(), ours.size()), kernels + ": skipping zeros");
  }
}

// Blocks of random bits whose scales, wherever a format has them, are small and finite.
std::vector<std::byte> random_blocks(Storage storage, int rows, int inputs) {
  std::mt19937 generator(11);
  const BlockFormat format = block_format(storage);
  std::vector<std::byte> bytes(rows * inputs / format.weights * format.bytes);
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    const std::size_t place = at % format.bytes;
    const bool scale = storage == Storage::kQ6_K ? place == 209 : place == 1 || place == 3;
    bytes[at] = std::byte(scale ? (generator() & 0x83) | 0x10 : generator());
    if (storage == Storage::kMXFP4 && place == 0) bytes[at] = std::byte(120 + generator() % 4);
  }
  return bytes;
}

// Of those blocks' weights as they are read on x86, where test_blocks.py compares them with GGML's.
constexpr std::uint32_t kBlockDigests[] = {3190082067, 211859016,  518117088,  622015262,
                                           898383246,  2175985256, 3218316417, 1450398011,
                                           2218404492, 4023342614};

void check_blocks(const std::string& kernels, int format, Precision precision) {
  constexpr int kInputs = 512;
  constexpr int kOutputs = 41;
  constexpr int kRows = 5;
  constexpr std::ptrdiff_t kStride = padded_stride(kOutputs);
  const std::string name = kernels + ": " + kBlockFormats[format].name;
  const Storage storage = block_storage(kBlockFormats[format].name);
  const std::vector<std::byte> blocks = random_blocks(storage, kOutputs, kInputs);
  Engine engine(kernels, 2);
  const Matrix matrix(engine, {{blocks.data(), kOutputs, kInputs, storage}}, false,
                      {precision, {}});
  std::vector<int> all(kOutputs);
  std::iota(all.begin(), all.end(), 0);
  const Floats weights = matrix.read(all);
  std::uint32_t digest = 0;
  for (const float weight : weights)
    digest = (std::rotl(digest, 5) ^ std::bit_cast<std::uint32_t>(weight)) * 0x9e3779b1;
  expect(digest == kBlockDigests[format],
         name + "'s weights have the digest " + std::to_string(digest));

  // With the largest input of each group at 127 steps, both precisions hold the inputs exactly.
  Floats rows = random_floats(kRows * kInputs);
  for (std::size_t at = 0; at < rows.size(); at += kGroup) rows[at] = 127.0F / 64;
  // In 16 bits, this reaches the low bytes too.
  for (std::size_t at = 1; precision == Precision::kFull && at < rows.size(); at += 2) {
    rows[at] += static_cast<float>(at % 251) / (64 * 256);
  }
  const Projection projection(matrix, {}, {}, Activation::kNone);
  Floats together(kRows * kStride);
  Floats alone(kStride);
  projection.apply(engine, {rows.data(), kInputs}, kRows, {together.data(), kStride}, false);
  for (int row = 0; row < kRows; ++row) {
    float* input = &rows[row * kInputs];
    Doubles expected(kOutputs);
    for (int at = 0; at < kOutputs * kInputs; ++at) {
      expected[at / kInputs] += double{input[at % kInputs]} * weights[at];
    }
    projection.apply(engine, {input, kInputs}, 1, {alone.data(), kStride}, false);
    expect(close(alone.data(), expected), name + "'s products");
    expect(same_bits(alone.data(), &together[row * kStride], kOutputs),
           name + "'s bits among rows");
  }
}

// One attention layer, whose embedding table holds each token's queries, keys and values.
class Layer {
 public:
  static constexpr int kHeads = 4;
  static constexpr int kKeyHeads = 2;
  static constexpr int kSize = 22;
  static constexpr int kWidth = (kHeads + 2 * kKeyHeads) * kSize;
  static constexpr int kMixed = kHeads * kSize;

  Layer(const std::string& kernels, int threads, const Floats& table, int window, bool rounded)
      : program_(std::make_shared<KVCache>(std::make_shared<Engine>(kernels, threads),
                                           std::vector{std::pair(kKeyHeads, kSize)}, Indices(),
                                           Indices(), CacheOptions{.rounded = rounded})) {
    const int projected = program_.add_buffer(kWidth);
    const int out = program_.add_buffer(kMixed);
    program_.add_embed(pack(program_.engine(), table, kWidth, Storage::kBFloat16), 1, projected,
                       true);
    program_.add_store(projected, kMixed, 0);
    program_.add_attend({0, kHeads, 0.5F, window, false, {}, 0}, projected, out, {});
    program_.add_output("out", out);
  }

  Floats run(const Segment& segment) { return program_.run({segment}).at("out").values; }

 private:
  Program program_;
};

Doubles attended(const Floats& table, const Indices& seen, int window) {
  Doubles mixed(Layer::kMixed);
  for (int head = 0; head < Layer::kHeads; ++head) {
    const float* query = &table[seen.back() * Layer::kWidth + head * Layer::kSize];
    double total = 0;
    for (int at = std::max(0, size_of(seen) - window); at < size_of(seen); ++at) {
      const float* key = &table[seen[at] * Layer::kWidth + Layer::kMixed + head / 2 * Layer::kSize];
      const double weight = std::exp(std::inner_product(query, query + Layer::kSize, key, 0.0) / 2);
      total += weight;
      for (int part = 0; part < Layer::kSize; ++part) {
        mixed[head * Layer::kSize + part] += weight * key[Layer::kKeyHeads * Layer::kSize + part];
      }
    }
    for (int part = 0; part < Layer::kSize; ++part) mixed[head * Layer::kSize + part] /= total;
  }
  return mixed;
}

// Row i has token i and slot i. After a chain, the rows form three interleaved branches.
void check_attention(const std::string& kernels, int window, bool rounded) {
  constexpr int kChain = kSplitKeys - 6;
  constexpr int kRows = kChain + 30;
  const Floats table = random_floats(kRows * Layer::kWidth);
  Segment tree{};
  tree.outputs = kRows;
  for (int row = 0; row < kRows; ++row) {
    Indices extras;
    for (int entry = kChain + std::max(0, row - kChain) % 3; entry <= row; entry += 3)
      extras.push_back(entry);
    tree.tokens.push_back(row);
    tree.prefixes.push_back(std::min(row + 1, kChain));
    tree.positions.push_back(tree.prefixes.back() + size_of(extras) - 1);
    tree.extras.push_back(extras);
  }
  tree.table = tree.slots = tree.tokens;
  const Floats together = Layer(kernels, 3, table, window, rounded).run(tree);

  Layer alone(kernels, 1, table, window, rounded);
  for (int row = 0; row < kRows; ++row) {
    Indices seen(tree.slots.begin(), tree.slots.begin() + tree.prefixes[row]);
    seen.insert(seen.end(), tree.extras[row].begin(), tree.extras[row].end());
    const Floats ours =
        alone.run({{row}, {tree.positions[row]}, {row}, seen, {size_of(seen)}, {{}}, {}, 1});
    expect(close(ours.data(), attended(table, seen, window), rounded ? 3e-3 : 2e-5),
           kernels + ": attention's values");
    expect(same_bits(ours.data(), &together[row * Layer::kMixed], Layer::kMixed),
           kernels + ": attention's bits in a tree");
  }
}

}  // namespace
}  // namespace headlong

int main(int count, char** arguments) {
  using headlong::Precision;
  using headlong::Storage;
  if (count == 1) return std::puts(headlong::runnable_kernels().front()->name) < 0;
  for (const std::string& kernels : std::vector<std::string>(arguments + 1, arguments + count)) {
    for (const Storage storage : {Storage::kFloat32, Storage::kBFloat16, Storage::kFloat16}) {
      for (const bool gated : {false, true}) headlong::check_head(kernels, storage, gated);
    }
    headlong::check_head(kernels, Storage::kFloat32, false, Precision::kBFloat16, 0.05);
    for (const Precision precision :
         {Precision::kFull, Precision::kBFloat16, Precision::kInt8, Precision::kInt4}) {
      headlong::check_sparse(kernels, Storage::kBFloat16, precision);
    }
    headlong::check_head(kernels, Storage::kFloat32, false, Precision::kInt8, 0.02);
    headlong::check_head(kernels, Storage::kBFloat16, false, Precision::kInt4, 0.12);
    for (int format = 0; format < std::ssize(headlong::kBlockFormats); ++format) {
      headlong::check_blocks(kernels, format, Precision::kFull);
      headlong::check_blocks(kernels, format, Precision::kInt8);
    }
    for (const int window : {5, 37, headlong::kMaxSize})
      headlong::check_attention(kernels, window, false);
    headlong::check_attention(kernels, 37, true);
  }
  std::printf("kernels: %d passed, %d failed\n", headlong::passed, headlong::failed);
  return headlong::failed > 0 || headlong::passed == 0 ? 1 : 0;
}
