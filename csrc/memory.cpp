#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "kernels/api.h"

namespace headlong {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kMaxHeapBytes = std::size_t{127} << 10;
constexpr std::size_t kSlabBytes = std::size_t{128} << 20;

// The address sanitizer knows the bounds only of what comes from the heap, piece by piece.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kExactPieces = true;
#else
constexpr bool kExactPieces = false;
#endif

Memory from_heap(std::size_t bytes) {
  constexpr std::align_val_t kAlignment{kLineBytes};
  void* piece = std::memset(operator new(bytes, kAlignment), 0, bytes);
  return {static_cast<std::byte*>(piece), [](std::byte* old) { operator delete(old, kAlignment); }};
}

}  // namespace

Memory allocate(std::size_t bytes) {
  // A mapping of its own would cost a small piece two system calls, and a fault for each page.
  if (kExactPieces || bytes <= kMaxHeapBytes) return from_heap(bytes);
  const bool huge = bytes >= kHugePage / 4;
  const std::size_t alignment = huge ? kHugePage : kLineBytes;
  const std::size_t rounded = (bytes + alignment - 1) / alignment * alignment;
  const std::size_t mapped = rounded + alignment;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  void* aligned = base;
  std::size_t space = mapped;
  std::align(alignment, rounded, aligned, space);
#ifdef MADV_HUGEPAGE
  if (huge) madvise(aligned, rounded, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(aligned), [base, mapped](std::byte*) { munmap(base, mapped); }};
}

Memory Arena::take(std::size_t bytes) {
  if (kExactPieces) return from_heap(bytes);
  bytes = (bytes + kLineBytes - 1) / kLineBytes * kLineBytes;
  if (bytes > capacity_ - used_) {
    const std::size_t capacity = std::max(bytes, kSlabBytes);
    slab_ = allocate(capacity);
    capacity_ = capacity;
    used_ = 0;
  }
  Memory piece(slab_, slab_.get() + used_);
  used_ += bytes;
  return piece;
}

void Scratch::grow(std::size_t bytes) {
  if (bytes <= capacity_) return;
  const std::size_t capacity = kExactPieces ? bytes : std::max(bytes, 2 * capacity_);
  memory_ = allocate(capacity);
  capacity_ = capacity;
}

}  // namespace headlong
