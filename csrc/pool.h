// Threads that share the chunks of one operation.
//
// A pass of a small model has a new operation every few microseconds, and a cache line takes up to
// a fifth of one to come from another core. So the design counts such lines, and above all those
// that cannot be asked for until another has come.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>

namespace headlong {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  [[nodiscard]] int threads() const { return threads_; }

  // Calls body(chunk, thread) once for each chunk, and returns when the chunks are done, whether
  // or not every thread took part. The caller is thread 0. `body` must not throw. It is copied, so
  // what it captures by value reaches another thread at once, and a reference takes a second trip.
  template <class Body>
  void run(int chunks, const Body& body) {
    static_assert(std::is_trivially_copyable_v<Body> && sizeof(Body) <= kMaxBodyBytes);
    run_job(chunks, &body, sizeof body, [](const void* erased, int chunk, int thread) {
      (*static_cast<const Body*>(erased))(chunk, thread);
    });
  }

 private:
  static constexpr std::size_t kMaxBodyBytes = 248;
  using Call = void (*)(const void* body, int chunk, int thread);
  class Crew;

  void run_job(int chunks, const void* body, std::size_t bytes, Call call);
  void drop_crew_lost_in_fork();

  int threads_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace headlong
