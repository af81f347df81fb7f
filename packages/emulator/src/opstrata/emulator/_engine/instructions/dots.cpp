// Matrix products.
#include "core/launch.h"
#include "instructions/tensor_cores.h"
#include "instructions/vectors.h"

namespace {

// Mirrored by `_multiply` in _lowering/rules/dots.py.
struct Dot {
  Index batch, rows, columns, depth;
  Index is_tf32;
  TensorCore core;
};

// Adds to a tile of `sums` that stays in the CPU's registers. This is the one place where the
// compiler may fuse a product with a sum, as a GPU does.
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
template <class T, int tile_rows, int vectors, Index bytes>
void add_tile(const Dot& dot, const T* a, const T* b, T* sums) {
  typedef T Vector __attribute__((vector_size(bytes), aligned(sizeof(T)), may_alias));
  Vector tile[tile_rows][vectors];
  const auto at = [&](auto* matrix, Index row) { return (Vector*)(matrix + row * dot.columns); };
  for (int i = 0; i < tile_rows; ++i) {
    for (int j = 0; j < vectors; ++j) tile[i][j] = at(sums, i)[j];
  }
  for (Index k = 0; k < dot.depth; ++k) {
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
void add_tiles(const Dot& dot, const T* a, const T* b, T* sums) {
  for (Index column = 0; column < dot.columns; column += vectors * bytes / sizeof(T)) {
    for (Index row = 0; row < dot.rows; row += tile_rows) {
      add_tile<T, tile_rows, vectors, bytes>(dot, a + row * dot.depth, b + column,
                                             sums + row * dot.columns + column);
    }
  }
}

// As a chain of FMAs. Every size is a power of two.
template <class T>
void add_products(const Dot& dot, const T* a, const T* b, T* sums) {
  if (dot.columns * Index{sizeof(T)} < 2 * kVectorBytes) {
    add_tiles<T, 1, 1, sizeof(T)>(dot, a, b, sums);
  } else if (dot.rows < 4) {
    add_tiles<T, 1, 2, kVectorBytes>(dot, a, b, sums);
  } else {
    add_tiles<T, 4, 2, kVectorBytes>(dot, a, b, sums);
  }
}

// The hardware ignores the low 13 bits, even where they are all that makes a NaN.
std::vector<float> as_tf32(const float* values, Index count) {
  std::vector<float> cut(values, values + count);
  for (float& each : cut) each = bits_as<float>(bits_as<std::uint32_t>(each) & ~0x1FFFu);
  return cut;
}

void add_as_on_gpu(const Dot& dot, const float* a, const float* b, float* sums) {
  std::vector<float> short_a, short_b;
  if (dot.is_tf32) {
    short_a = as_tf32(a, dot.rows * dot.depth);
    short_b = as_tf32(b, dot.depth * dot.columns);
    a = short_a.data();
    b = short_b.data();
  }
  if (!dot.core.block) return add_products(dot, a, b, sums);
  add_products_as(dot.core, {dot.rows, dot.columns, dot.depth, a, b, sums});
}

template <class T>
void add_product(const Dot& dot, bool is_exact, const T* a, const T* b, T* sums) {
  if constexpr (std::is_same_v<T, float>) {
    if (!is_exact) return add_as_on_gpu(dot, a, b, sums);
  }
  add_products(dot, a, b, sums);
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
  const bool is_exact = program.launch.settings.has_exact_dots && dot.core.sum_bits != kFloat16Bits;
  const T* a = program.lanes<T>(instruction.in[0]);
  const T* b = program.lanes<T>(instruction.in[1]);
  T* sums = program.lanes<T>(instruction.out);
  std::copy_n(program.lanes<T>(instruction.in[2]), instruction.out.lanes, sums);
  for (Index matrix = 0; matrix < dot.batch; ++matrix) {
    add_product(dot, is_exact, a + matrix * dot.rows * dot.depth,
                b + matrix * dot.depth * dot.columns, sums + matrix * dot.rows * dot.columns);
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
