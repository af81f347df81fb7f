// The host memory behind the GPU's. A large block costs nothing until it is written.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace emulator::pages {

constexpr std::size_t kAlignment = 512;  // As torch's allocator for CUDA has it.
constexpr std::size_t kLeastMapped = std::size_t{1} << 24;
// What new memory holds: NaN in each float type of two bytes or more. The machine looks for it.
constexpr std::uint16_t kPoison = OPSTRATA_POISON;

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

inline std::size_t rounded_up(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

// A file in memory with these kLeastMapped bytes, or -1.
inline int file_of(const std::vector<std::uint16_t>& contents) {
  const int created = memfd_create("pattern", MFD_CLOEXEC);
  return write(created, contents.data(), kLeastMapped) == kLeastMapped ? created : -1;
}

// Make a large block copies of one such file, which share their pages until they are written.
// Gives the bytes that it has done.
inline std::size_t map_copies(int file, char* begin, std::size_t size) {
  std::size_t done = 0;
  while (done < size) {
    const std::size_t length = std::min(kLeastMapped, size - done);
    const int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(begin + done, length, PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED) break;
    done += length;
  }
  return done;
}

inline void poison(char* begin, std::size_t size) {
  std::size_t done = 0;
  if (size >= kLeastMapped) {
    static const int file = file_of(std::vector<std::uint16_t>(kLeastMapped / 2, kPoison));
    done = map_copies(file, begin, size);
  }
  std::fill_n(reinterpret_cast<std::uint16_t*>(begin + done), (size - done) / 2, kPoison);
}

// Null if the host has no room. `size` is a multiple of `alignment`, which is at most a page.
inline char* allocate(std::size_t size, std::size_t alignment) {
  if (size < kLeastMapped) return static_cast<char*>(std::aligned_alloc(alignment, size));
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, kAnonymous, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  static const bool wants_huge_pages = std::getenv("THP_MEM_ALLOC_ENABLE");  // torch's own switch.
  madvise(mapped, size, wants_huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return static_cast<char*>(mapped);
}

inline void free(char* begin, std::size_t size) {
  if (size < kLeastMapped) {
    std::free(begin);
  } else {
    munmap(begin, size);
  }
}

// Zero a part of a large block by giving its pages back.
inline void zero(char* begin, std::size_t size) {
  const std::size_t page = getpagesize(), address = reinterpret_cast<std::size_t>(begin);
  const std::size_t head = std::min(rounded_up(address, page) - address, size);
  std::size_t whole = (size - head) / page * page;
  if (mmap(begin + head, whole, PROT_READ | PROT_WRITE, kAnonymous | MAP_FIXED, -1, 0) ==
      MAP_FAILED) {
    whole = 0;
  }
  madvise(begin + head, whole, MADV_NOHUGEPAGE);
  std::memset(begin, 0, head);
  std::memset(begin + head + whole, 0, size - head - whole);
}

}  // namespace emulator::pages
