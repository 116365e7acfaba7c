// Reads memory as fast as this machine allows, as a yardstick for the engine.
#include <cstddef>
#include <cstdint>

// Several streams at once, each with a prefetch ahead of it, draw the most from one core.
extern "C" std::uint64_t read_all(const std::uint64_t* words, std::size_t count,
                                  std::size_t streams) {
  constexpr std::size_t kLine = 8;
  constexpr std::size_t kAhead = 192;
  std::uint64_t sum = 0;
  const std::size_t length = count / streams - kAhead;
  for (std::size_t at = 0; at < length; at += kLine) {
    for (std::size_t stream = 0; stream < streams; ++stream) {
      // One word is enough to bring in its whole cache line.
      const std::uint64_t* line = words + stream * length + at;
      __builtin_prefetch(line + kAhead);
      sum += *line;
    }
  }
  return sum;
}
