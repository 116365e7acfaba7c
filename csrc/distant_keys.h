// Keys that all rows of a sequence see beside those of its table, and that may differ by head.
#pragma once

#include <memory>
#include <utility>

#include "cache.h"

namespace headlong {

// The queries that share one key head.
struct HeadQueries {
  Strided first;
  int rows;
  int heads;
};

// Layers with a window or a distance bias, cross-attention and the layers of other caches pass them
// over.
class DistantKeys {
 public:
  explicit DistantKeys(std::shared_ptr<KVCache> cache) : cache_(std::move(cache)) {}
  virtual ~DistantKeys() = default;
  DistantKeys(const DistantKeys&) = delete;
  DistantKeys& operator=(const DistantKeys&) = delete;

  [[nodiscard]] Engine& engine() const { return *cache_->engine(); }
  [[nodiscard]] const KVCache& cache() const { return *cache_; }

  // So many entries at the start of the table are read only through `source`.
  [[nodiscard]] virtual int replaced() const = 0;
  // The most keys that any head has.
  [[nodiscard]] virtual int count() const = 0;
  [[nodiscard]] virtual KeySource source(int layer, int head) const = 0;

  // If not 0, each head is shown its queries before they attend, with so many floats of scratch.
  [[nodiscard]] virtual std::size_t choosing_floats() const { return 0; }
  virtual void choose(int /*layer*/, int /*head*/, HeadQueries /*queries*/, float* /*scratch*/) {}

  // Whether `weights` is to get the last row's attention to each key, summed over its query heads.
  [[nodiscard]] virtual bool wants_weights() const { return false; }
  virtual float* weights(int /*layer*/, int /*head*/) { return nullptr; }

 protected:
  // Calls body(layer, head, thread) for every key head of the cache.
  template <class Body>
  void for_each_head(const Body& body) const {
    engine().pool.run(cache_->layers(), [&](int layer, int thread) {
      for (int head = 0; head < cache_->heads(layer); ++head) body(layer, head, thread);
    });
  }

 private:
  std::shared_ptr<KVCache> cache_;
};

}  // namespace headlong
