// `add_tile_in_doubles` is the rule as tensor_cores.h states it. `add_tile_in_integers` gives the
// same bits faster, and declines a tile whose numbers are too large or too small for it.
#include "instructions/tensor_cores.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

#include <cfenv>
#include <span>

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

// Exponents are kept as in a float32's bits. That of zero is so low that no product with it counts.
constexpr int kBias = 127;
constexpr int kOfZero = -256;
constexpr int kOfInfinity = 255;  // And of NaN.

int exponent_of(float value, int least) {
  const int field = bits_as<std::uint32_t>(value) >> 23 & 0xFF;
  return value == 0 ? kOfZero : std::max(field, least + kBias);
}

// Two exponents share a word, so that a vector instruction serves twice as many.
constexpr int kShift = 6;

std::uint32_t pair_of(int low, int high) {
  return std::uint16_t(low << kShift) | std::uint32_t(high) << (16 + kShift);
}

// Of the exponents of some numbers, but for zeros.
struct Range {
  int lowest = kOfInfinity, highest = 0;

  void add(int exponent) {
    lowest = std::min(lowest, exponent == kOfZero ? kOfInfinity : exponent);
    highest = std::max(highest, exponent);
  }
};

// Some rows of the first operand, and one strip of the second.
struct Tile {
  Index depth;
  const float* a;
  const std::uint32_t* a_exponents;  // Each twice, and with no bias.
  const Range* a_ranges;             // For each row.
  const float* b;                    // With kStrip columns.
  const std::uint32_t* b_exponents;  // Column j is paired with column j + kLanes.
  Range b_range;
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
      const int of_a = exponent_of(tile.a[k], core.least_exponents[0]) - kBias;
      for (Index j = 0; j < kStrip; ++j) {
        const int of_b = exponent_of(tile.b[k * kStrip + j], core.least_exponents[1]);
        if (tile.a[k] != 0 && of_b != kOfZero) largest[j] = std::max(largest[j], of_a + of_b);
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

// Between these, a float32 holds each scale, each product that is not cut to zero, and each sum.
constexpr int kLeast = kBias - 100, kMost = kBias + 100;
// A sum is a multiple of a unit that lies so far below its largest term.
constexpr int kLeastSafe = kLeast + 25;

// Of the products in the tile's first rows.
Range range_of_products(const Tile& tile, int rows) {
  Range products;
  for (const Range& row : std::span(tile.a_ranges, rows)) {
    products.lowest = std::min(products.lowest, row.lowest + tile.b_range.lowest - kBias);
    products.highest = std::max(products.highest, row.highest + tile.b_range.highest - kBias);
    if (std::max(row.highest, tile.b_range.highest) == kOfInfinity) products.highest = kOfInfinity;
  }
  return products;
}

#if defined(__F16C__)
constexpr bool kRoundsToFloat16 = true;

Floats rounded_to_float16(Floats values) {
  for (Index lane = 0; lane < kLanes; lane += 4) {
    float* four = reinterpret_cast<float*>(&values) + lane;
    _mm_storeu_ps(four, _mm_cvtph_ps(_mm_cvtps_ph(_mm_loadu_ps(four), _MM_FROUND_TO_NEAREST_INT)));
  }
  return values;
}
#else
constexpr bool kRoundsToFloat16 = false;

Floats rounded_to_float16(Floats values) { return values; }
#endif

// One vector of accumulators. Within a block, its terms are whole numbers of one unit. It needs the
// host to round toward zero.
template <int block, bool is_float16>
struct Accumulator {
  static constexpr int kField = 0xFF << 23;  // Here, exponents lie where a float32 has them.
  // A product is under 4 << 25 units. So 16 more of them either take a total that is within this
  // limit to one that is right, or wrap round to one that is beyond it.
  static constexpr std::uint32_t kMostTotal = (block > 16 ? 32 : 61) << 25;

  Floats value, scale;
  Ints top;
  Words total;

  [[gnu::always_inline]] void start_block(Ints top_of_products, int aligned_bits) {
    Ints own = Ints(value) & kField;
    if (is_float16) own = value != 0 ? larger(own, Ints{} + ((kBias - 14) << 23)) : own;
    top = larger(top_of_products, own);
    scale = Floats((std::uint32_t(2 * kBias + aligned_bits) << 23) - Words(top));
    total = Words(__builtin_convertvector(value * scale, Ints));
  }

  [[gnu::always_inline]] void add(Floats products) {
    total += Words(__builtin_convertvector(products * scale, Ints));
  }

  [[gnu::always_inline]] void end_block(const TensorCore& core) {
    const Floats unit = Floats(top - (int(core.aligned_bits) << 23));
    const Floats cut = __builtin_convertvector(Ints(total), Floats);
    if (is_float16) {  // A last bit for whatever was cut keeps the second rounding right.
      const Ints is_inexact = __builtin_convertvector(cut, Ints) != Ints(total);
      value = rounded_to_float16(Floats(Ints(cut) | (is_inexact & 1)) * unit);
    } else {
      value = cut * unit;
      if (block >= 16) value = Floats(Words(value) & ~0u << (23 - core.sum_bits));
    }
  }
};

// The largest exponent among a block's products, for each half of the strip.
template <int block>
[[gnu::always_inline]] inline std::pair<Ints, Ints> tops_of_products(const Tile& tile, Index row,
                                                                     Index first) {
  Shorts pairs = Shorts(Words{} + pair_of(kLeast, kLeast));
  for (Index k = first; k < first + block; ++k) {
    const Shorts of_a = Shorts(Words{} + tile.a_exponents[row * tile.depth + k]);
    pairs = larger(pairs, of_a + reinterpret_cast<const Shorts*>(tile.b_exponents)[k]);
  }
  return {Ints(Words(pairs) << (23 - kShift)), Ints(Words(pairs) >> (16 + kShift) << 23)};
}

// Gives false, and leaves `sums` alone, if it declines.
template <int rows, int block, bool is_float16>
bool add_tile_in_integers(const TensorCore core, const Tile& tile, float* sums, Index row_stride) {
  const Range products = range_of_products(tile, rows);
  if (products.highest > kMost) return false;
  using Sum = Accumulator<block, is_float16>;
  constexpr int kCount = 2 * rows, kRun = std::min(block, 16);
  const auto place = [&](int n) {
    return reinterpret_cast<Floats*>(sums + n / 2 * row_stride) + n % 2;
  };
  Sum running[kCount];
  Ints is_declined{}, lowest = Ints{} + Sum::kField;
  Words widest{};
  for (int n = 0; n < kCount; ++n) {
    running[n].value = *place(n);
    const Ints size = Ints(running[n].value) & 0x7FFFFFFF;
    is_declined |= (size > kMost << 23) | ((size > 0) & (size < kLeastSafe << 23));
  }
  for (Index first = 0; first < tile.depth; first += block) {
    for (int i = 0; i < rows; ++i) {
      const auto [left, right] = tops_of_products<block>(tile, i, first);
      running[2 * i].start_block(left, core.aligned_bits);
      running[2 * i + 1].start_block(right, core.aligned_bits);
    }
    for (Index run = first; run < first + block; run += kRun) {
#pragma GCC unroll 1
      for (Index k = run; k < run + kRun; ++k) {
        const Floats* b = reinterpret_cast<const Floats*>(tile.b) + 2 * k;
        for (int n = 0; n < kCount; ++n) running[n].add(tile.a[n / 2 * tile.depth + k] * b[n % 2]);
      }
      for (int n = 0; n < kCount && block >= 16; ++n)
        widest = larger(widest, running[n].total + Sum::kMostTotal);
    }
    for (Sum& each : running) {
      each.end_block(core);
      lowest = each.top < lowest ? each.top : lowest;
      if (is_float16) is_declined |= (Ints(each.value) & Sum::kField) == Sum::kField;
    }
  }
  is_declined |= widest > 2 * Sum::kMostTotal;
  // Otherwise only a block of zeros can have been that low.
  if (products.lowest < kLeastSafe) is_declined |= lowest == kLeast << 23;
  const Ints none{};
  if (std::memcmp(&is_declined, &none, sizeof(none))) return false;
  for (int n = 0; n < kCount; ++n) *place(n) = running[n].value;
  return true;
}

template <int rows, int block>
bool add_tile_in_blocks(const TensorCore& core, const Tile& tile, float* sums, Index row_stride) {
  if (core.sum_bits != kFloat16Bits)
    return add_tile_in_integers<rows, block, false>(core, tile, sums, row_stride);
  return kRoundsToFloat16 && add_tile_in_integers<rows, block, true>(core, tile, sums, row_stride);
}

template <int rows>
bool add_tile_quickly(const TensorCore& core, const Tile& tile, float* sums, Index row_stride) {
  if (tile.depth < core.block) return false;
  if (core.block == 4) return add_tile_in_blocks<rows, 4>(core, tile, sums, row_stride);
  if (core.block == 8) return add_tile_in_blocks<rows, 8>(core, tile, sums, row_stride);
  if (core.block == 16) return add_tile_in_blocks<rows, 16>(core, tile, sums, row_stride);
  return core.block == 32 && add_tile_in_blocks<rows, 32>(core, tile, sums, row_stride);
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
      ++tile.a_ranges;
      sums += row_stride;
    }
  }
}

// For a strip of the second operand. It is `exponent_of`, on whole vectors.
Range pair_exponents(const float* strip, Index depth, int least, std::uint32_t* pairs) {
  Ints lowest = Ints{} + kOfInfinity, highest{};
  for (Index k = 0; k < depth; ++k) {
    Words halves[2];
    for (int j = 0; j < 2; ++j) {
      const Floats values = reinterpret_cast<const Floats*>(strip)[2 * k + j];
      const Ints exponents = larger(Ints(values) >> 23 & 0xFF, Ints{} + (least + kBias));
      halves[j] = Words(values == 0 ? kOfZero : exponents) << (16 + kShift);
      lowest = (values != 0) & (exponents < lowest) ? exponents : lowest;
      highest = larger(highest, exponents);
    }
    reinterpret_cast<Words*>(pairs)[k] = halves[0] >> 16 | halves[1];
  }
  Range range;
  for (Index j = 0; j < kLanes; ++j)
    range = {std::min(range.lowest, lowest[j]), std::max(range.highest, highest[j])};
  return range;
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
  std::vector<Range> a_ranges(rows);
  for (Index i = 0; i < rows; ++i) {
    Range range;
    for (Index at = i * depth; at < (i + 1) * depth; ++at) {
      const int exponent = exponent_of(a[at], least_of_a);
      const int unbiased = exponent == kOfZero ? kOfZero : exponent - kBias;
      a_exponents[at] = pair_of(unbiased, unbiased);
      range.add(exponent);
    }
    a_ranges[i] = range;
  }
  std::fesetround(FE_TOWARDZERO);
  for (Index column = 0; column < columns; column += kStrip) {
    for (Index k = 0; k < depth; ++k)
      std::memcpy(&strip[k * kStrip], b + k * columns + column, kStrip * sizeof(float));
    const Range b_range = pair_exponents(strip.get(), depth, least_of_b, b_exponents.get());
    const Tile tile{depth,  a, a_exponents.get(), a_ranges.data(), strip.get(), b_exponents.get(),
                    b_range};
    if (rows == 1) {
      add_strip<1>(core, tile, rows, sums + column, columns);
    } else {
      add_strip<2>(core, tile, rows, sums + column, columns);
    }
  }
  std::fesetround(FE_TONEAREST);
}
