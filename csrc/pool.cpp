#include "pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "processor.h"

namespace headlong {
namespace {

using Clock = std::chrono::steady_clock;

// Bridges the Python work between two passes; after that an idle thread sleeps.
constexpr auto kSpinTime = std::chrono::microseconds(1000);
// Several microseconds of pauses, between offers of the core to a thread that has work.
constexpr int kPausesPerYield = 256;

// A worker looks at this many lanes after its own. The caller looks at all.
constexpr int kHelpedLanes = 7;

std::atomic<int> forks{0};

int fork_count() {
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { forks.fetch_add(1); });
  return forks.load(std::memory_order_relaxed);
}

template <class Ready>
bool spin_briefly(const Ready& ready) {
  for (int pause = 0; pause < kPausesPerYield; ++pause) {
    if (ready()) return true;
    relax();
  }
  return false;
}

// One thread's run of chunks. It takes them from the front, which keeps its stream of weights
// unbroken, while threads that have finished their own take from the back. A worker waits on its
// own lane, so that one line both wakes it and tells it what to do.
class alignas(128) Lane {
 public:
  void assign(std::uint64_t begin, std::uint64_t end) {
    range_.store(end << 32 | begin, std::memory_order_release);
  }

  [[nodiscard]] bool has_work() const {
    const std::uint64_t range = range_.load(std::memory_order_relaxed);
    return (range & 0xffffffffU) < range >> 32;
  }

  // Returns a chunk, or -1.
  int claim(bool front) {
    std::uint64_t range = range_.load(std::memory_order_relaxed);
    while (true) {
      const auto begin = static_cast<int>(range & 0xffffffffU);
      const auto end = static_cast<int>(range >> 32);
      if (begin >= end) return -1;
      const std::uint64_t rest = front ? range + 1 : range - (std::uint64_t{1} << 32);
      if (range_.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
        return front ? begin : end - 1;
      }
    }
  }

 private:
  std::atomic<std::uint64_t> range_{0};
};

struct Sleep {
  std::atomic<bool> asleep{false};
  std::mutex mutex;
  std::condition_variable alarm;
};

}  // namespace

class Pool::Crew {
 public:
  explicit Crew(int threads) : lanes_(threads), sleeps_(threads) {
    workers_.reserve(threads);
    try {
      for (int thread = 1; thread < threads; ++thread) {
        workers_.emplace_back([this, thread] { serve(thread); });
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system has no more threads to give. Those that started take over the idle lanes.
    }
  }

  ~Crew() {
    stopping_.store(true);
    wake(static_cast<int>(lanes_.size()));
    for (std::thread& worker : workers_) worker.join();
  }

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  [[nodiscard]] bool lost_in_fork() const { return forks_at_birth_ != fork_count(); }

  void run(int chunks, const void* body, std::size_t bytes, Call call) {
    job_.call = call;
    std::memcpy(job_.body, body, bytes);
    // Threads without a lane stay away, or many would fight over the few chunks of a small job.
    const int lanes = std::min(static_cast<int>(lanes_.size()), chunks);
    const auto first = [&](std::uint64_t lane) { return chunks * lane / lanes; };
    for (int lane = lanes - 1; lane > 0; --lane) lanes_[lane].assign(first(lane), first(lane + 1));
    // The first chunk is not claimed, since that would wait for all these stores to arrive.
    lanes_[0].assign(1, first(1));
    // A worker that is just falling asleep may be missed. The others then take its chunks.
    wake(lanes);
    call(body, 0, 0);
    std::uint64_t left = chunks - 1;
    const auto finished = [&] {
      return reported_.load(std::memory_order_acquire) - counted_ == left;
    };
    for (int lane = 0; lane < lanes && (lane == 0 || !finished()); ++lane) {
      for (int chunk = 0; (chunk = lanes_[lane].claim(lane == 0)) >= 0; --left)
        call(body, chunk, 0);
      __builtin_prefetch(&lanes_[(lane + 1) % lanes]);
    }
    while (!spin_briefly(finished)) std::this_thread::yield();
    counted_ += left;
  }

 private:
  struct alignas(128) Job {
    Call call;
    std::byte body[kMaxBodyBytes];
  };

  // Only threads with work are woken, so that those which small jobs never reach stay asleep.
  void wake(int lanes) {
    for (int lane = 1; lane < lanes; ++lane) {
      if (sleeps_[lane].asleep.load(std::memory_order_relaxed) || stopping_.load()) {
        const std::scoped_lock lock(sleeps_[lane].mutex);
        sleeps_[lane].asleep.store(false);
        sleeps_[lane].alarm.notify_one();
      }
    }
  }

  // A job cannot end while a claimed chunk is unreported, so job_ is read only after a claim.
  void work(int thread) {
    for (std::size_t at = 0; at < sizeof job_; at += 64) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(&job_) + at);
    }
    // Each lane is a miss in the cache, so a thread helps only its neighbours, and reports first.
    const int lanes = static_cast<int>(lanes_.size());
    for (int offset = 0; offset < std::min(lanes, kHelpedLanes + 1); ++offset) {
      if (offset > 0 && lanes_[thread].has_work()) return;
      Lane& lane = lanes_[(thread + offset) % lanes];
      int done = 0;
      for (int chunk = 0; (chunk = lane.claim(offset == 0)) >= 0; ++done) {
        job_.call(job_.body, chunk, thread);
      }
      if (done > 0) reported_.fetch_add(done, std::memory_order_release);
    }
  }

  void await_work(int thread) {
    const auto called = [&] {
      return lanes_[thread].has_work() || stopping_.load(std::memory_order_relaxed);
    };
    if (spin_briefly(called)) return;
    for (const auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;) {
      std::this_thread::yield();
      if (spin_briefly(called)) return;
    }
    Sleep& sleep = sleeps_[thread];
    std::unique_lock lock(sleep.mutex);
    sleep.asleep.store(true);
    // It stays awake even if its chunks are gone by then, or it would be late for every short job.
    sleep.alarm.wait(lock, [&] { return !sleep.asleep.load() || called(); });
    sleep.asleep.store(false);
  }

  void serve(int thread) {
    const FloatMode mode;
    while (!stopping_.load()) {
      work(thread);
      await_work(thread);
    }
  }

  Job job_{};
  // The chunks that workers have ever finished, and those of the jobs before this one.
  alignas(128) std::atomic<std::uint64_t> reported_{0};
  alignas(128) std::uint64_t counted_ = 0;
  alignas(128) std::vector<Lane> lanes_;
  std::vector<std::thread> workers_;
  std::vector<Sleep> sleeps_;
  std::atomic<bool> stopping_{false};
  int forks_at_birth_ = fork_count();
};

Pool::Pool(int threads) : threads_(threads) {}

Pool::~Pool() { drop_crew_lost_in_fork(); }

// A child process has the crew's memory and none of its threads: joining them would hang.
void Pool::drop_crew_lost_in_fork() {
  if (crew_ && crew_->lost_in_fork()) {
    [[maybe_unused]] const Crew* leaked = crew_.release();
  }
}

void Pool::run_job(int chunks, const void* body, std::size_t bytes, Call call) {
  const FloatMode mode;
  if (chunks <= 1 || threads_ == 1) {
    for (int chunk = 0; chunk < chunks; ++chunk) call(body, chunk, 0);
    return;
  }
  drop_crew_lost_in_fork();
  if (!crew_) crew_ = std::make_unique<Crew>(threads_);
  crew_->run(chunks, body, bytes, call);
}

}  // namespace headlong
