// What the programs of one model share: kernels, threads and working space.
#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "checks.h"
#include "memory.h"
#include "pool.h"
#include "processor.h"

namespace headlong {

constexpr int kMaxThreads = 1024;

// One thread's own working space.
struct alignas(128) Workspace {
  Scratch floats;
  Scratch gathered;
  // The job and the block whose rows `floats` holds. The caller reads the line above all the time.
  alignas(128) std::pair<std::uint64_t, int> staged;
};

struct Engine {
  Engine(const std::string& kernel_set, int threads)
      : kernels(kernels_named(kernel_set)),
        pool(within(threads, 1, kMaxThreads, "the thread count")),
        workspaces(threads) {}

  void reserve_floats(std::size_t count) {
    for (Workspace& workspace : workspaces) workspace.floats.reserve(count);
  }

  const Kernels& kernels;
  Pool pool;
  std::vector<Workspace> workspaces;
  // The rows of the running program, by buffer number. They grow to fit the longest prompt, so all
  // programs share them, and one that is kept idle costs no memory.
  std::vector<Scratch> buffers;
  Scratch expert_results;
  Scratch attention_partials;
  // What follows is written often, and no worker reads it.
  alignas(128) std::uint64_t jobs = 0;
  Arena arena;
  // The raw sums of a matrix that mixes formats.
  Scratch section_sums;
  // Held by every call from Python, since calls run without the interpreter's lock.
  std::mutex mutex;
};

}  // namespace headlong
