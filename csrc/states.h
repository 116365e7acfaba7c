// Numbered snapshots of recurrent states, or records of rows' inputs to them.
#pragma once

#include <vector>

#include "checks.h"
#include "kernels/api.h"
#include "memory.h"

namespace headlong {

// An entry has floats for each recurrent layer. It takes memory once it has been reserved.
class StatePool {
 public:
  explicit StatePool(const Indices& floats) : floats_(floats) {
    for (const int count : floats) {
      offsets_.push_back(total_);
      total_ += pad_to(within(count, 0, kMaxSize, "a state's size"), kLineFloats);
    }
  }

  [[nodiscard]] int floats(int layer) const {
    return floats_[within(layer, 0, size_of(floats_) - 1, "the recurrent layer")];
  }

  void reserve(int entry) {
    if (entry >= size_of(entries_)) entries_.resize(within(entry, 0, 1 << 20, "an entry") + 1);
    if (!entries_[entry]) entries_[entry] = allocate((total_ + 1) * sizeof(float));
  }

  void require_written(int entry) const {
    require(entry < size_of(entries_) && entries_[entry],
            "a step reads a snapshot or a record that was never written");
  }

  [[nodiscard]] float* at(int entry, int layer) const {
    return reinterpret_cast<float*>(entries_[entry].get()) + offsets_[layer];
  }

 private:
  Indices floats_;
  std::vector<std::size_t> offsets_;
  std::size_t total_ = 0;
  std::vector<Memory> entries_;
};

}  // namespace headlong
