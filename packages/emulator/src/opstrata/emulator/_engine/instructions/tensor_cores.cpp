// `add_tile_in_doubles` is the rule as tensor_cores.h states it. `add_tile_in_integers` gives the
// same bits faster, and declines a tile whose numbers are too large or too small for it.
#include "instructions/tensor_cores.h"

#include <cfenv>

#include "instructions/floats.h"
#include "instructions/vectors.h"

namespace {

template <class T>
using Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias)) = T;
using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;
using Shorts = Vector<std::int16_t>;

constexpr Index kLanes = kVectorBytes / sizeof(float);
constexpr Index kStrip = 2 * kLanes;  // The columns of a tile.

// Exponents are kept as in a float32's bits. These two are so far out that sums with them are too.
constexpr int kBias = 127;
constexpr int kOfZero = -2000;
constexpr int kOfInfinity = 4000;  // And of NaN.

int exponent_of(float value, int least) {
  const int field = bits_as<std::uint32_t>(value) >> 23 & 0xFF;
  const int finite = value == 0 ? kOfZero : std::max(field, least + kBias);
  return field == 0xFF ? kOfInfinity : finite;
}

// Two exponents in one word, so that a vector instruction serves twice as many.
std::uint32_t pair_of(int low, int high) { return std::uint16_t(low) | std::uint32_t(high) << 16; }

// Some rows of the first operand, and one strip of the second.
struct Tile {
  Index depth;
  const float* a;
  const std::uint32_t* a_exponents;  // Each twice, and with no bias.
  const float* b;                    // With kStrip columns.
  const std::uint32_t* b_exponents;  // Column j is paired with column j + kLanes.
};

float rounded_sum(const TensorCore& core, double sum) {
  if (core.sum_bits == kFloat16Bits) return Float16::decode(Float16::encode(sum, false));
  if (!(std::fabs(sum) < 0x1p128)) return sum * INFINITY;
  const std::uint64_t kept = ~std::uint64_t{0} << (52 - core.sum_bits);
  const double cut = bits_as<double>(bits_as<std::uint64_t>(sum) & kept);
  return std::fabs(cut) < 0x1p-126 ? std::trunc(cut * 0x1p149) * 0x1p-149 : cut;
}

// For the tile's first row.
void add_tile_in_doubles(const TensorCore& core, const Tile& tile, float* sums) {
  const int least_of_sum = core.sum_bits == kFloat16Bits ? -14 : -126;
  for (Index first = 0; first < tile.depth; first += core.block) {
    const Index end = std::min(first + core.block, tile.depth);
    int largest[kStrip];
    for (Index j = 0; j < kStrip; ++j) largest[j] = exponent_of(sums[j], least_of_sum);
    for (Index k = first; k < end; ++k) {
      const int of_a = std::int16_t(tile.a_exponents[k]);
      for (Index j = 0; j < kLanes; ++j) {
        const std::uint32_t pair = tile.b_exponents[k * kLanes + j];
        largest[j] = std::max(largest[j], of_a + std::int16_t(pair));
        largest[j + kLanes] = std::max(largest[j + kLanes], of_a + std::int16_t(pair >> 16));
      }
    }
    double scales[kStrip], totals[kStrip];
    for (Index j = 0; j < kStrip; ++j) {
      const Index power = core.aligned_bits - std::clamp(largest[j] - kBias, -300, 300);
      scales[j] = bits_as<double>((1023 + power) << 52);
      totals[j] = 0.0 + std::trunc(sums[j] * scales[j]);
    }
    for (Index k = first; k < end; ++k) {
      const double a = tile.a[k];
      for (Index j = 0; j < kStrip; ++j)
        totals[j] += std::trunc(a * tile.b[k * kStrip + j] * scales[j]);
    }
    for (Index j = 0; j < kStrip; ++j) sums[j] = rounded_sum(core, totals[j] / scales[j]);
  }
}

template <class V>
V larger(V a, V b) {
  return a > b ? a : b;
}

// Needs the host to round toward zero. Gives false, and leaves `sums` alone, if it declines.
template <int rows, int block>
bool add_tile_in_integers(const TensorCore& core, const Tile& tile, float* sums, Index row_stride) {
  // Within these, a float32 holds each product that is not cut to zero, and each scale.
  constexpr int kLeast = kBias - 100, kMost = kBias + 120;
  // A product takes 27 bits, so 16 of them can just wrap round, and then they land beyond this.
  constexpr int kRun = std::min(block, 16);
  constexpr std::uint32_t kMostTotal = (block > kRun ? 32 : 61) << 25;
  const int bits = core.aligned_bits;
  const std::uint32_t kept = ~0u << (23 - core.sum_bits);

  Floats running[rows][2];
  for (int i = 0; i < rows; ++i) std::memcpy(running[i], sums + i * row_stride, sizeof(running[i]));
  Ints highest{};
  Words lowest = ~Words{}, widest{};
  for (Index first = 0; first < tile.depth; first += block) {
    const float* a = tile.a + first;
    const Floats* b = reinterpret_cast<const Floats*>(tile.b) + 2 * first;
    const Shorts* of_b = reinterpret_cast<const Shorts*>(tile.b_exponents) + first;
    Ints tops[rows][2];
    Floats scales[rows][2];
    Words totals[rows][2];
    for (int i = 0; i < rows; ++i) {
      const std::uint32_t* of_a = tile.a_exponents + i * tile.depth + first;
      Shorts pairs = Shorts(Words{} + of_a[0]) + of_b[0];
      for (int k = 1; k < block; ++k) pairs = larger(pairs, Shorts(Words{} + of_a[k]) + of_b[k]);
      const Ints of_products[] = {Ints(Words(pairs) << 16) >> 16, Ints(pairs) >> 16};
      for (int j = 0; j < 2; ++j) {
        const Words magnitude = Words(running[i][j]) << 1;
        const Ints of_sum = Ints(magnitude >> 24) | (Ints(magnitude == 0) & kOfZero);
        const Ints top = larger(of_products[j], of_sum);
        highest = larger(highest, top);
        // Where all the terms are zero this wraps round, and so is not the lowest.
        const Words raised = Words(top - kOfZero / 2);
        lowest = raised < lowest ? raised : lowest;
        tops[i][j] = larger(top, Ints{} + kLeast);
        scales[i][j] = Floats(Words(2 * kBias + bits - tops[i][j]) << 23);
        totals[i][j] = Words(__builtin_convertvector(running[i][j] * scales[i][j], Ints));
      }
    }
    for (int run = 0; run < block; run += kRun) {
#pragma GCC unroll 1
      for (int k = run; k < run + kRun; ++k) {
        for (int i = 0; i < rows; ++i) {
          for (int j = 0; j < 2; ++j) {
            const Floats product = a[i * tile.depth + k] * b[2 * k + j];
            totals[i][j] += Words(__builtin_convertvector(product * scales[i][j], Ints));
          }
        }
      }
      for (int i = 0; i < rows; ++i) {
        for (const Words total : totals[i]) widest = larger(widest, total + kMostTotal);
      }
    }
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < 2; ++j) {
        const Floats unit = Floats(Words(tops[i][j] - bits) << 23);
        const Floats sum = __builtin_convertvector(Ints(totals[i][j]), Floats) * unit;
        running[i][j] = Floats(Words(sum) & kept);
      }
    }
  }
  const Ints is_out =
      (highest > kMost) | (lowest < kLeast - kOfZero / 2) | (widest > 2 * kMostTotal);
  const Ints none{};
  if (std::memcmp(&is_out, &none, sizeof(none))) return false;
  for (int i = 0; i < rows; ++i) std::memcpy(sums + i * row_stride, running[i], sizeof(running[i]));
  return true;
}

template <int rows>
bool add_tile_quickly(const TensorCore& core, const Tile& tile, float* sums, Index row_stride) {
  if (core.sum_bits == kFloat16Bits || tile.depth < core.block) return false;
  if (core.block == 4) return add_tile_in_integers<rows, 4>(core, tile, sums, row_stride);
  if (core.block == 8) return add_tile_in_integers<rows, 8>(core, tile, sums, row_stride);
  if (core.block == 16) return add_tile_in_integers<rows, 16>(core, tile, sums, row_stride);
  return core.block == 32 && add_tile_in_integers<rows, 32>(core, tile, sums, row_stride);
}

template <int rows>
void add_strip(const TensorCore& core, Tile tile, Index count, float* sums, Index row_stride) {
  for (Index first = 0; first < count; first += rows) {
    const bool is_done = add_tile_quickly<rows>(core, tile, sums, row_stride);
    for (int i = 0; i < rows; ++i) {
      if (!is_done) {
        std::fesetround(FE_TONEAREST);
        add_tile_in_doubles(core, tile, sums);
        std::fesetround(FE_TOWARDZERO);
      }
      tile.a += tile.depth;
      tile.a_exponents += tile.depth;
      sums += row_stride;
    }
  }
}

// The same matrices with kStrip columns, where they have fewer.
void add_padded(const TensorCore& core, const Matrices& narrow) {
  const auto [rows, columns, depth, a, b, sums] = narrow;
  std::vector<float> wide_b(depth * kStrip), wide_sums(rows * kStrip);
  for (Index k = 0; k < depth; ++k) std::copy_n(b + k * columns, columns, &wide_b[k * kStrip]);
  for (Index i = 0; i < rows; ++i) std::copy_n(sums + i * columns, columns, &wide_sums[i * kStrip]);
  add_products_as(core, {rows, kStrip, depth, a, wide_b.data(), wide_sums.data()});
  for (Index i = 0; i < rows; ++i) std::copy_n(&wide_sums[i * kStrip], columns, sums + i * columns);
}

}  // namespace

void add_products_as(const TensorCore& core, const Matrices& matrices) {
  if (matrices.columns < kStrip) return add_padded(core, matrices);
  const auto [rows, columns, depth, a, b, sums] = matrices;
  const int least_of_a = core.least_exponents[0], least_of_b = core.least_exponents[1];
  const auto a_exponents = std::make_unique_for_overwrite<std::uint32_t[]>(rows * depth);
  const auto b_exponents = std::make_unique_for_overwrite<std::uint32_t[]>(depth * kLanes);
  const auto strip = std::make_unique_for_overwrite<float[]>(depth * kStrip);
  for (Index i = 0; i < rows * depth; ++i) {
    const int exponent = exponent_of(a[i], least_of_a) - kBias;
    a_exponents[i] = pair_of(exponent, exponent);
  }
  const Tile tile{depth, a, a_exponents.get(), strip.get(), b_exponents.get()};
  std::fesetround(FE_TOWARDZERO);
  for (Index column = 0; column < columns; column += kStrip) {
    for (Index k = 0; k < depth; ++k) {
      const float* row = b + k * columns + column;
      std::memcpy(&strip[k * kStrip], row, kStrip * sizeof(float));
#pragma GCC unroll 1
      for (Index j = 0; j < kLanes; ++j) {
        b_exponents[k * kLanes + j] =
            pair_of(exponent_of(row[j], least_of_b), exponent_of(row[j + kLanes], least_of_b));
      }
    }
    if (rows == 1) {
      add_strip<1>(core, tile, rows, sums + column, columns);
    } else {
      add_strip<2>(core, tile, rows, sums + column, columns);
    }
  }
  std::fesetround(FE_TONEAREST);
}
