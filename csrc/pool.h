// Threads that share the chunks of one operation.
#pragma once

#include <memory>

namespace headlong {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  [[nodiscard]] int threads() const { return threads_; }

  // Calls body(chunk, thread) once for each chunk, and returns when the chunks are done, whether
  // or not every thread took part. The caller is thread 0. `body` must not throw.
  template <class Body>
  void run(int chunks, const Body& body) {
    run_job(chunks, {&body, [](const void* erased, int chunk, int thread) {
                       (*static_cast<const Body*>(erased))(chunk, thread);
                     }});
  }

 private:
  struct Job {
    const void* body;
    void (*call)(const void* body, int chunk, int thread);
  };
  class Crew;

  void run_job(int chunks, Job job);
  void drop_crew_lost_in_fork();

  int threads_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace headlong
