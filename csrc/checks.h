// Everything that comes from Python is checked here before a kernel trusts it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace headlong {

using Indices = std::vector<std::int32_t>;

// Bounds every size and position, so that sums and small multiples of them fit an int.
constexpr int kMaxSize = 1 << 24;

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Returns `value`, which must lie in [lowest, highest].
inline int within(std::int64_t value, std::int64_t lowest, std::int64_t highest, const char* name) {
  if (value < lowest || value > highest) {
    throw std::invalid_argument(std::string(name) + " is " + std::to_string(value) +
                                ", outside the range " + std::to_string(lowest) + " to " +
                                std::to_string(highest));
  }
  return static_cast<int>(value);
}

template <class Container>
int size_of(const Container& items) {
  return within(static_cast<std::int64_t>(items.size()), 0, kMaxSize, "a list's length");
}

constexpr int divide_up(int value, int step) { return (value + step - 1) / step; }
constexpr int pad_to(int value, int step) { return divide_up(value, step) * step; }

}  // namespace headlong
