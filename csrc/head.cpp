#include "head.h"

#include <algorithm>
#include <cmath>

namespace headlong {

LMHeadKernel::LMHeadKernel(std::shared_ptr<Engine> engine, Projection projection)
    : engine_(std::move(engine)), projection_(std::move(projection)) {
  projection_.matrix().check_packed_for(*engine_);
}

std::vector<int> LMHeadKernel::project(const float* hidden, int rows, int width) {
  require(width == projection_.matrix().inputs(), "the hidden states do not fit the head");
  const std::ptrdiff_t stride = padded_stride(vocabulary());
  rows_ = 0;
  const Strided logits{logits_.reserve(rows * stride), stride};
  projection_.apply(*engine_, {const_cast<float*>(hidden), width}, rows, logits, false);
  rows_ = rows;
  std::vector<int> best(rows);
  engine_->pool.run(rows, [&](int row, int /*thread*/) {
    best[row] = engine_->kernels.logits.argmax(logits.data + row * stride, vocabulary());
  });
  return best;
}

const float* LMHeadKernel::row_of(int row) const {
  return logits_.data() + within(row, 0, rows_ - 1, "the row") * padded_stride(vocabulary());
}

std::vector<float> LMHeadKernel::logits(int row) const {
  return {row_of(row), row_of(row) + vocabulary()};
}

std::vector<std::pair<int, float>> LMHeadKernel::top(int row, int count) const {
  using Entry = std::pair<int, float>;
  const auto better = [](const Entry& a, const Entry& b) {
    return a.second != b.second ? a.second > b.second : a.first < b.first;
  };
  const float* logits = row_of(row);
  const std::size_t wanted = within(count, 0, kMaxSize, "the count");
  std::vector<Entry> heap;  // The worst entry is at the front.
  for (int token = 0; wanted > 0 && token < vocabulary(); ++token) {
    if (std::isnan(logits[token])) continue;
    if (heap.size() == wanted) {
      token = engine_->kernels.logits.next_above(logits, token, vocabulary(), heap.front().second);
      if (token == vocabulary()) break;
      std::pop_heap(heap.begin(), heap.end(), better);
      heap.pop_back();
    }
    heap.emplace_back(token, logits[token]);
    std::push_heap(heap.begin(), heap.end(), better);
  }
  std::sort_heap(heap.begin(), heap.end(), better);
  return heap;
}

std::vector<float> LMHeadKernel::logits_of(const float* hidden, int width,
                                           const std::vector<int>& tokens) {
  require(width == projection_.matrix().inputs(), "the hidden state does not fit the head");
  float* sparse = sparse_logits_.reserve(padded_stride(vocabulary()));
  projection_.apply_to_panels_of(*engine_, const_cast<float*>(hidden), tokens, sparse);
  std::vector<float> logits;
  logits.reserve(tokens.size());
  for (const int token : tokens) logits.push_back(sparse[token]);
  return logits;
}

float LMHeadKernel::log_sum_exp(int row) const {
  const FloatMode mode;
  return engine_->kernels.logits.log_sum_exp(row_of(row), vocabulary());
}

}  // namespace headlong
