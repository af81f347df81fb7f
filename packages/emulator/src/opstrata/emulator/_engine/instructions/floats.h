// The floating-point formats that C++ has no type for, converted exactly.
#pragma once

#include <cmath>
#include <limits>

#include "core/machine.h"

// As `.ftz` has it: a subnormal is a zero of the same sign.
inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

enum class Specials {
  kIeee,      // The top exponent holds the infinities and NaN.
  kFinite,    // No infinity; all ones is NaN.
  kUnsigned,  // No infinity and no negative zero, whose bits are NaN ("fnuz").
  kNone,      // Every pattern is a number.
};

template <class Storage, int exponent_bits, int fraction_bits, int bias, Specials specials>
struct Format {
  using Bits = Storage;
  static constexpr unsigned kSign = 1u << (exponent_bits + fraction_bits);
  static constexpr unsigned kTopExponent = kSign - (1u << fraction_bits);
  static constexpr unsigned kNan = specials == Specials::kUnsigned ? kSign : kSign - 1;

  static constexpr unsigned largest() {
    if (specials == Specials::kIeee) return kTopExponent - 1;
    return specials == Specials::kFinite ? kSign - 2 : kSign - 1;
  }

  static float decode(Bits bits) {
    const unsigned magnitude = bits & (kSign - 1);
    // Read as a float32's fields, the value is off by only the difference between the biases.
    const float rescale = bits_as<float>((127 + 127 - bias) << 23);
    float value = bits_as<float>(magnitude << (23 - fraction_bits)) * rescale;
    if (magnitude > largest()) {
      const bool is_infinite = specials == Specials::kIeee && magnitude == kTopExponent;
      value = is_infinite ? INFINITY : NAN;
    }
    if (specials == Specials::kUnsigned && bits == kSign) value = NAN;
    return bits & kSign ? -value : value;
  }

  // Formats of one byte saturate, as the GPUs' conversions do.
  static Bits encode(double value, bool toward_zero) {
    const double magnitude = std::fabs(value);
    const int own_exponent = static_cast<int>(bits_as<std::uint64_t>(magnitude) >> 52) - 1023;
    const int exponent = std::clamp(own_exponent, 1 - bias, 200);
    const auto per_step = static_cast<std::uint64_t>(1023 + fraction_bits - exponent) << 52;
    const double steps = std::fmin(magnitude * bits_as<double>(per_step), 1 << 20);
    const int whole_steps = static_cast<int>(toward_zero ? steps : std::nearbyint(steps));
    unsigned bits = ((exponent + bias - 1) << fraction_bits) + whole_steps;
    if (bits > largest()) {
      const bool saturates = sizeof(Bits) == 1 || (toward_zero && !std::isinf(value));
      bits = saturates ? largest() : kTopExponent;
    }
    if (std::isnan(value)) return kNan;
    if (specials == Specials::kUnsigned && bits == 0) return 0;
    return std::signbit(value) ? bits | kSign : bits;
  }
};

using Float16 = Format<std::uint16_t, 5, 10, 15, Specials::kIeee>;
using BFloat16 = Format<std::uint16_t, 8, 7, 127, Specials::kIeee>;
using E4M3 = Format<std::uint8_t, 4, 3, 7, Specials::kFinite>;
using E5M2 = Format<std::uint8_t, 5, 2, 15, Specials::kIeee>;
using E4M3Fnuz = Format<std::uint8_t, 4, 3, 8, Specials::kUnsigned>;
using E5M2Fnuz = Format<std::uint8_t, 5, 2, 16, Specials::kUnsigned>;
using E2M1 = Format<std::uint8_t, 2, 1, 1, Specials::kNone>;
