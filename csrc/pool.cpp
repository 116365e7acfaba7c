#include "pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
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
// A few microseconds of pauses, between offers of the core to a thread that has work.
constexpr int kPausesPerYield = 64;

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
// unbroken, while threads that have finished their own take from the back.
class alignas(128) Lane {
 public:
  void assign(std::uint64_t begin, std::uint64_t end) {
    range_.store(end << 32 | begin, std::memory_order_release);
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

}  // namespace

class Pool::Crew {
 public:
  explicit Crew(int threads) : lanes_(threads) {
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
    announce();
    for (std::thread& worker : workers_) worker.join();
  }

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  [[nodiscard]] bool lost_in_fork() const { return forks_at_birth_ != fork_count(); }

  void run(int chunks, Job job) {
    job_ = job;
    unfinished_.store(chunks, std::memory_order_relaxed);
    const std::uint64_t lanes = std::min<std::uint64_t>(lanes_.size(), chunks);
    busy_lanes_.store(static_cast<int>(lanes), std::memory_order_relaxed);
    for (std::uint64_t lane = 0; lane < lanes; ++lane) {
      lanes_[lane].assign(chunks * lane / lanes, chunks * (lane + 1) / lanes);
    }
    announce();
    work(0);
    while (!spin_briefly([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
      std::this_thread::yield();
    }
  }

 private:
  void announce() {
    epoch_.fetch_add(1);
    if (sleepers_.load() > 0) {
      const std::scoped_lock lock(mutex_);
      wake_.notify_all();
    }
  }

  // A job cannot end while a claimed chunk is unreported, so job_ is read only after a claim.
  void work(int thread) {
    // A thread without a lane stays away, or many would fight over the few chunks of a small job.
    const int lanes = busy_lanes_.load(std::memory_order_relaxed);
    for (int offset = 0; thread < lanes && offset < lanes; ++offset) {
      Lane& lane = lanes_[(thread + offset) % lanes];
      int done = 0;
      for (int chunk = lane.claim(offset == 0); chunk >= 0; chunk = lane.claim(offset == 0)) {
        job_.call(job_.body, chunk, thread);
        ++done;
      }
      // Each lane is a miss in the cache, so the job must not wait for a look at all the others.
      if (done > 0 && unfinished_.fetch_sub(done, std::memory_order_release) == done) return;
      if (thread == 0 && unfinished_.load(std::memory_order_relaxed) == 0) return;
    }
  }

  void await_change(std::uint64_t seen) {
    const auto changed = [&] { return epoch_.load() != seen; };
    if (spin_briefly(changed)) return;
    for (const auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline;) {
      std::this_thread::yield();
      if (spin_briefly(changed)) return;
    }
    std::unique_lock lock(mutex_);
    sleepers_.fetch_add(1);
    wake_.wait(lock, changed);
    sleepers_.fetch_sub(1);
  }

  void serve(int thread) {
    const FloatMode mode;
    while (true) {
      const std::uint64_t seen = epoch_.load();
      if (stopping_.load()) return;
      work(thread);
      await_change(seen);
    }
  }

  // Each of the two hot counters leads a cache line pair of its own.
  alignas(128) std::atomic<std::uint64_t> epoch_{0};
  std::atomic<int> busy_lanes_{0};
  Job job_{};
  std::vector<Lane> lanes_;
  std::vector<std::thread> workers_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
  int forks_at_birth_ = fork_count();
  std::mutex mutex_;
  std::condition_variable wake_;
};

Pool::Pool(int threads) : threads_(threads) {}

Pool::~Pool() { drop_crew_lost_in_fork(); }

// A child process has the crew's memory and none of its threads: joining them would hang.
void Pool::drop_crew_lost_in_fork() {
  if (crew_ && crew_->lost_in_fork()) {
    [[maybe_unused]] const Crew* leaked = crew_.release();
  }
}

void Pool::run_job(int chunks, Job job) {
  const FloatMode mode;
  if (chunks <= 1 || threads_ == 1) {
    for (int chunk = 0; chunk < chunks; ++chunk) job.call(job.body, chunk, 0);
    return;
  }
  drop_crew_lost_in_fork();
  if (!crew_) crew_ = std::make_unique<Crew>(threads_);
  crew_->run(chunks, job);
}

}  // namespace headlong
