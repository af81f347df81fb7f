// Matrix products, with the losses that tensor cores add to them.
#include "core/launch.h"
#include "instructions/floats.h"

namespace {

// Mirrored by `Accumulator` in _lowering/dots.py.
enum class Accumulator : Index { kExact, kTf32Inputs, kFloat16, kHopperFp8 };

struct Dot {
  Index batch, rows, columns, depth;
  Accumulator accumulator;
  Index promotion_depth;  // How much of the depth is summed before it is added in float32.
};

#if defined(__AVX512F__)
constexpr Index kVectorBytes = 64;
#elif defined(__AVX__)
constexpr Index kVectorBytes = 32;
#else
constexpr Index kVectorBytes = 16;
#endif

// Adds to a tile of `sums` that stays in the CPU's registers. This is the one place where the
// compiler may fuse a product with a sum, as a GPU does.
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
template <class T, int tile_rows, int vectors, Index bytes>
void add_tile(const Dot& dot, const T* a, const T* b, T* sums, Index depth) {
  typedef T Vector __attribute__((vector_size(bytes), aligned(sizeof(T)), may_alias));
  Vector tile[tile_rows][vectors];
  const auto at = [&](auto* matrix, Index row) { return (Vector*)(matrix + row * dot.columns); };
  for (int i = 0; i < tile_rows; ++i) {
    for (int j = 0; j < vectors; ++j) tile[i][j] = at(sums, i)[j];
  }
  for (Index k = 0; k < depth; ++k) {
    for (int i = 0; i < tile_rows; ++i) {
      for (int j = 0; j < vectors; ++j) tile[i][j] += a[i * dot.depth + k] * at(b, k)[j];
    }
  }
  for (int i = 0; i < tile_rows; ++i) {
    for (int j = 0; j < vectors; ++j) at(sums, i)[j] = tile[i][j];
  }
}
#pragma GCC pop_options

template <class T, int tile_rows, int vectors, Index bytes>
void add_tiles(const Dot& dot, const T* a, const T* b, T* sums, Index depth) {
  for (Index column = 0; column < dot.columns; column += vectors * bytes / sizeof(T)) {
    for (Index row = 0; row < dot.rows; row += tile_rows) {
      add_tile<T, tile_rows, vectors, bytes>(dot, a + row * dot.depth, b + column,
                                             sums + row * dot.columns + column, depth);
    }
  }
}

// Adds the products for `depth` values of k, from `first` on. Every size is a power of two.
template <class T>
void add_products(const Dot& dot, const T* a, const T* b, T* sums, Index first, Index depth) {
  a += first;
  b += first * dot.columns;
  if (dot.columns * Index{sizeof(T)} < 2 * kVectorBytes) {
    add_tiles<T, 1, 1, sizeof(T)>(dot, a, b, sums, depth);
  } else if (dot.rows < 4) {
    add_tiles<T, 1, 2, kVectorBytes>(dot, a, b, sums, depth);
  } else {
    add_tiles<T, 4, 2, kVectorBytes>(dot, a, b, sums, depth);
  }
}

void truncate_fractions(float* values, Index count, int kept_bits) {
  const std::uint32_t kept = ~std::uint32_t{0} << (23 - kept_bits);
  for (Index i = 0; i < count; ++i) {
    const float truncated = bits_as<float>(bits_as<std::uint32_t>(values[i]) & kept);
    values[i] = values[i] != values[i] ? values[i] : truncated;
  }
}

void add_in_tf32(const Dot& dot, const float* a, const float* b, float* sums) {
  std::vector<float> short_a(a, a + dot.rows * dot.depth), short_b(b, b + dot.depth * dot.columns);
  truncate_fractions(short_a.data(), short_a.size(), 10);
  truncate_fractions(short_b.data(), short_b.size(), 10);
  add_products(dot, short_a.data(), short_b.data(), sums, 0, dot.depth);
}

// One instruction takes 16 values of k, and rounds its sums to float16.
void add_in_float16(const Dot& dot, const float* a, const float* b, float* sums) {
  const Index step = std::min<Index>(dot.depth, 16);
  for (Index first = 0; first < dot.depth; first += step) {
    add_products(dot, a, b, sums, first, step);
    for (Index i = 0; i < dot.rows * dot.columns; ++i) {
      sums[i] = Float16::decode(Float16::encode(sums[i], false));
    }
  }
}

// One wgmma takes 32 values of k, and keeps 13 fraction bits of its sums.
void add_as_hopper_fp8(const Dot& dot, const float* a, const float* b, float* sums) {
  const Index count = dot.rows * dot.columns, step = std::min<Index>(dot.depth, 32);
  const bool promotes = dot.promotion_depth <= dot.depth;
  std::vector<float> partial(promotes ? count : 0);
  float* running = promotes ? partial.data() : sums;
  for (Index first = 0, since_promotion = step; first < dot.depth; first += step) {
    add_products(dot, a, b, running, first, step);
    truncate_fractions(running, count, 13);
    if (promotes && (since_promotion >= dot.promotion_depth || first + step == dot.depth)) {
      for (Index i = 0; i < count; ++i) sums[i] += std::exchange(running[i], 0);
      since_promotion = 0;
    }
    since_promotion += step;
  }
}

template <class T>
void add_product(const Dot& dot, Accumulator accumulator, const T* a, const T* b, T* sums) {
  if constexpr (std::is_same_v<T, float>) {
    if (accumulator == Accumulator::kTf32Inputs) return add_in_tf32(dot, a, b, sums);
    if (accumulator == Accumulator::kFloat16) return add_in_float16(dot, a, b, sums);
    if (accumulator == Accumulator::kHopperFp8) return add_as_hopper_fp8(dot, a, b, sums);
  }
  add_products(dot, a, b, sums, 0, dot.depth);
}

// A mark spreads along its row of the first operand, or down its column of the second.
void spread_marks(Program& program, const Instruction& instruction, const Dot& dot) {
  const Mark* a = program.marks(instruction.in[0]);
  const Mark* b = program.marks(instruction.in[1]);
  const Mark* start = program.marks(instruction.in[2]);
  program.clear_marks(instruction.out);
  if (!a && !b && !start) return;
  Mark* own = program.edit_marks(instruction.out);
  if (start) std::memcpy(own, start, instruction.out.lanes);
  for (Index matrix = 0; matrix < dot.batch; ++matrix) {
    std::vector<Mark> columns(dot.columns);
    for (Index k = 0; b && k < dot.depth; ++k, b += dot.columns) {
      for (Index j = 0; j < dot.columns; ++j) columns[j] = std::max(columns[j], b[j]);
    }
    for (Index i = 0; i < dot.rows; ++i, own += dot.columns) {
      Mark row = 0;
      for (Index k = 0; a && k < dot.depth; ++k) row = std::max(row, *a++);
      for (Index j = 0; j < dot.columns; ++j) own[j] = std::max({own[j], row, columns[j]});
    }
  }
}

template <class T>
void multiply(Program& program, const Instruction& instruction) {
  const Dot dot = *reinterpret_cast<const Dot*>(instruction.options);
  const bool is_exact =
      program.launch.settings.has_exact_dots && dot.accumulator != Accumulator::kFloat16;
  const T* a = program.lanes<T>(instruction.in[0]);
  const T* b = program.lanes<T>(instruction.in[1]);
  T* sums = program.lanes<T>(instruction.out);
  std::copy_n(program.lanes<T>(instruction.in[2]), instruction.out.lanes, sums);
  for (Index matrix = 0; matrix < dot.batch; ++matrix) {
    add_product(dot, is_exact ? Accumulator::kExact : dot.accumulator,
                a + matrix * dot.rows * dot.depth, b + matrix * dot.depth * dot.columns,
                sums + matrix * dot.rows * dot.columns);
  }
  program.launch.work += instruction.out.lanes * dot.depth / 8;
  spread_marks(program, instruction, dot);
}

}  // namespace

void define_dots() {
  define("dot.f32", multiply<float>);
  define("dot.f64", multiply<double>);
  define("dot.i32", multiply<std::uint32_t>);
}
