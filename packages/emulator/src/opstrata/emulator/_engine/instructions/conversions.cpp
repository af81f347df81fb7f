// Conversions between number types, named "convert.<from>.<to>".
#if defined(__F16C__)
#include <immintrin.h>
#endif

#include "core/launch.h"
#include "instructions/floats.h"
#include "instructions/lanewise.h"

namespace {

using std::int16_t, std::int32_t, std::int64_t, std::int8_t;
using std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t;

template <class From, class To, Overflow overflow = Overflow::kEnds>
void define_cast(const std::string& from, const std::string& to) {
  define_lanewise<overflow>("convert." + from + "." + to,
                            [](From x) { return static_cast<To>(x); });
}

// As PTX's cvt. Whatever is out of range becomes the nearest end of it. NaN becomes zero, or the
// top bit alone if either type has 64 bits.
template <class From, class To>
void define_saturating_cast(const std::string& from, const std::string& to) {
  define_lanewise("convert." + from + "." + to, [](From x) -> To {
    using Limits = std::numeric_limits<To>;
    if (x != x) return sizeof(From) == 8 || sizeof(To) == 8 ? To(To{1} << (8 * sizeof(To) - 1)) : 0;
    if (x <= static_cast<From>(Limits::min())) return Limits::min();
    if (x >= static_cast<From>(Limits::max())) return Limits::max();
    return static_cast<To>(x);
  });
}

template <class Float>
void define_for_float(const std::string& type) {
  define_cast<int32_t, Float>("i32", type);
  define_cast<uint32_t, Float>("u32", type);
  define_cast<int64_t, Float>("i64", type);
  define_cast<uint64_t, Float>("u64", type);
  define_saturating_cast<Float, int16_t>(type, "i16");
  define_saturating_cast<Float, uint16_t>(type, "u16");
  define_saturating_cast<Float, int32_t>(type, "i32");
  define_saturating_cast<Float, uint32_t>(type, "u32");
  define_saturating_cast<Float, int64_t>(type, "i64");
  define_saturating_cast<Float, uint64_t>(type, "u64");
}

template <class Narrow, class Wide>
void define_between_integers(const std::string& narrow, const std::string& wide) {
  define_cast<Narrow, Wide, Overflow::kCarries>("i" + narrow, "i" + wide);
  define_cast<std::make_unsigned_t<Narrow>, Wide>("u" + narrow, "i" + wide);
  define_cast<Wide, Narrow>("i" + wide, "i" + narrow);
}

// Cutting an offset to 32 bits loses as much as overflowing them does.
void cut_to_32_bits(Program& program, const Instruction& instruction) {
  auto cut = [](int64_t x) { return static_cast<int32_t>(x); };
  Lanewise<decltype(cut)>::run<Overflow::kCarries>(program, instruction);
  if (!program.launch.settings.tracks_overflow) return;
  const int64_t* wide = program.lanes<int64_t>(instruction.in[0]);
  for (Index lane = 0; lane < instruction.out.lanes; ++lane) {
    if (wide[lane] == cut(wide[lane])) continue;
    Mark& mark = program.edit_marks(instruction.out)[lane];
    mark = std::max(mark, kOverflowed);
  }
}

template <class F>
void define_for_format(const std::string& type) {
  using Bits = typename F::Bits;
  define_lanewise("convert.f64." + type, [](double x) { return F::encode(x, false); });
  define_lanewise("convert.f32." + type, [](float x) { return F::encode(x, false); });
  define_lanewise("convert_toward_zero.f64." + type, [](double x) { return F::encode(x, true); });
  if constexpr (sizeof(Bits) == 1) {
    static float table[256];
    for (unsigned bits = 0; bits < 256; ++bits) table[bits] = F::decode(bits);
    define_lanewise("convert." + type + ".f32", [](Bits x) { return table[x]; });
  } else {
    define_lanewise("convert." + type + ".f32", [](Bits x) { return F::decode(x); });
  }
}

// The same results as the general code gives, for the conversions that nearly every kernel makes.
void define_fast_halves() {
  define_lanewise("convert.bf16.f32", [](uint16_t x) { return bits_as<float>(uint32_t{x} << 16); });
  define_lanewise("convert.f32.bf16", [](uint32_t x) -> uint16_t {
    const bool is_nan = (x & 0x7FFFFFFF) > 0x7F800000;
    return is_nan ? BFloat16::kNan : (x + 0x7FFF + (x >> 16 & 1)) >> 16;
  });
#if defined(__F16C__)
  define("convert.f16.f32", [](Program& program, const Instruction& instruction) {
    const uint16_t* in = program.lanes<uint16_t>(instruction.in[0]);
    float* out = program.lanes<float>(instruction.out);
    const Index lanes = instruction.out.lanes;
    Index lane = 0;
    for (; lane + 8 <= lanes; lane += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + lane));
      _mm256_storeu_ps(out + lane, _mm256_cvtph_ps(halves));
    }
    for (; lane < lanes; ++lane) out[lane] = _cvtsh_ss(in[lane]);
    inherit_marks(program, instruction, Overflow::kEnds);
  });
  define("convert.f32.f16", [](Program& program, const Instruction& instruction) {
    const float* in = program.lanes<float>(instruction.in[0]);
    uint16_t* out = program.lanes<uint16_t>(instruction.out);
    const Index lanes = instruction.out.lanes;
    Index lane = 0;
    for (; lane + 8 <= lanes; lane += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + lane), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + lane), halves);
    }
    for (; lane < lanes; ++lane) out[lane] = _cvtss_sh(in[lane], _MM_FROUND_TO_NEAREST_INT);
    inherit_marks(program, instruction, Overflow::kEnds);
  });
#endif
}

}  // namespace

void define_conversions() {
  define_between_integers<int8_t, int16_t>("8", "16");
  define_between_integers<int8_t, int32_t>("8", "32");
  define_between_integers<int8_t, int64_t>("8", "64");
  define_between_integers<int16_t, int32_t>("16", "32");
  define_between_integers<int16_t, int64_t>("16", "64");
  define_between_integers<int32_t, int64_t>("32", "64");
  define("convert.i64.i32", cut_to_32_bits);
  define_for_float<float>("f32");
  define_for_float<double>("f64");
  define_cast<float, double>("f32", "f64");
  define_cast<double, float>("f64", "f32");
  define_for_format<Float16>("f16");
  define_for_format<BFloat16>("bf16");
  define_for_format<E4M3>("f8E4M3FN");
  define_for_format<E5M2>("f8E5M2");
  define_for_format<E4M3Fnuz>("f8E4M3FNUZ");
  define_for_format<E5M2Fnuz>("f8E5M2FNUZ");
  define_for_format<E2M1>("f4E2M1FN");
  define_fast_halves();
}
