// Scratch memory, and cheaper first touches of large buffers.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace kgscore::cpu {

constexpr int64_t kCacheLine = 64;

// Faulting in a fresh buffer 4 KB at a time can cost as much as computing its contents. A smaller buffer is usually
// recycled by malloc and so is already mapped.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t{2 * kHugePage}) return;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (reinterpret_cast<uintptr_t>(data) + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// An array that is uninitialised, and aligned to a cache line.
template <class T> class Buffer {
 public:
  explicit Buffer(int64_t count = 0) {
    void* data = nullptr;
    if (count && posix_memalign(&data, kCacheLine, count * sizeof(T))) throw std::bad_alloc();
    data_.reset(static_cast<T*>(data));
    prefer_huge_pages(data, count * sizeof(T));
  }
  T* get() const { return data_.get(); }
  T& operator[](int64_t i) const { return data_.get()[i]; }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace kgscore::cpu
