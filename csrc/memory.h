// Zeroed, aligned memory, on huge pages where the system has them.
#pragma once

#include <cstddef>
#include <memory>

namespace headlong {

using Memory = std::shared_ptr<std::byte>;

// Throws std::bad_alloc. A large piece's pages take no memory until they are written.
Memory allocate(std::size_t bytes);

// Hands out long-lived pieces of large slabs, so that small matrices share huge pages.
class Arena {
 public:
  Memory take(std::size_t bytes);

 private:
  Memory slab_;
  std::size_t used_ = 0;
  std::size_t capacity_ = 0;
};

// Working space that grows to the largest size asked for. Growing drops its contents.
class Scratch {
 public:
  template <class T = float>
  T* reserve(std::size_t count) {
    grow(count * sizeof(T));
    return data<T>();
  }

  template <class T = float>
  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  void grow(std::size_t bytes);

  Memory memory_;
  std::size_t capacity_ = 0;
};

}  // namespace headlong
