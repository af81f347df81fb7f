// Floating-point arithmetic and functions. Narrower types are widened by the lowering.
#include <cmath>
#include <numbers>

#include "instructions/floats.h"
#include "instructions/lanewise.h"

namespace {

constexpr double kPi = std::numbers::pi;
constexpr double kRootTwo = std::numbers::sqrt2;

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

// As on a GPU, -0 counts as less than +0, which joining the bits of two equal numbers sees to.
template <class T>
T smaller(T a, T b) {
  const T if_equal = bits_as<T>(bits_as<BitsOf<T>>(a) | bits_as<BitsOf<T>>(b));
  return a == b ? if_equal : (a < b ? a : b);
}

template <class T>
T larger(T a, T b) {
  const T if_equal = bits_as<T>(bits_as<BitsOf<T>>(a) & bits_as<BitsOf<T>>(b));
  return a == b ? if_equal : (a > b ? a : b);
}

template <class T>
void define_arithmetic_for(const std::string& type) {
  define_lanewise("add" + type, [](T a, T b) { return a + b; });
  define_lanewise("sub" + type, [](T a, T b) { return a - b; });
  define_lanewise("mul" + type, [](T a, T b) { return a * b; });
  define_lanewise("div" + type, [](T a, T b) { return a / b; });
  define_lanewise("fma" + type, [](T a, T b, T c) { return std::fma(a, b, c); });
  define_lanewise("fmod" + type, [](T a, T b) { return std::fmod(a, b); });
  define_lanewise("sqrt" + type, [](T a) { return std::sqrt(a); });
  define_lanewise("floor" + type, [](T a) { return std::floor(a); });
  define_lanewise("ceil" + type, [](T a) { return std::ceil(a); });
  define_lanewise("trunc" + type, [](T a) { return std::trunc(a); });
  define_lanewise("rint" + type, [](T a) { return std::nearbyint(a); });
  define_lanewise("nextafter" + type, [](T a, T b) { return std::nextafter(a, b); });
  define_lanewise("minnum" + type, [](T a, T b) { return b != b ? a : smaller(a, b); });
  define_lanewise("maxnum" + type, [](T a, T b) { return b != b ? a : larger(a, b); });
  define_lanewise("minimum" + type, [](T a, T b) { return a != a ? a : smaller(a, b); });
  define_lanewise("maximum" + type, [](T a, T b) { return a != a ? a : larger(a, b); });
  define_lanewise("eq" + type, [](T a, T b) -> Byte { return a == b; });
  define_lanewise("lt" + type, [](T a, T b) -> Byte { return a < b; });
  define_lanewise("le" + type, [](T a, T b) -> Byte { return a <= b; });
  define_lanewise("unordered" + type, [](T a, T b) -> Byte { return (a != a) | (b != b); });
}

// The coefficients start with the constant.
template <class... Higher>
inline double polynomial(double x, double lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return lowest;
  } else {
    return std::fma(polynomial(x, higher...), x, lowest);
  }
}

// Right to 1e-11, which is ample for float32, and free of calls so that it vectorises.
inline double power_of_two(double x) {
  const double clamped = x < -200 ? -200 : (x > 200 ? 200 : x);
  constexpr double kShifter = 0x1.8p52;  // Adding it leaves the nearest integer in the low bits.
  const double shifted = clamped + kShifter;
  const double r = (clamped - (shifted - kShifter)) * std::numbers::ln2;
  const double series = polynomial(r, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720,
                                   1.0 / 5040, 1.0 / 40320, 1.0 / 362880);
  return series * bits_as<double>((bits_as<std::uint64_t>(shifted) + 1023) << 52);
}

inline double hyperbolic_tangent(double x) {
  const double square = x * x, falling = power_of_two(-2 * std::numbers::log2e * std::fabs(x));
  const double series = x * polynomial(square, 1.0, -1.0 / 3, 2.0 / 15, -17.0 / 315);
  return square < 0.003 ? series : std::copysign((1 - falling) / (1 + falling), x);
}

// Likewise right to 1e-11, for any float32.
inline double base_two_logarithm(double x) {
  // x is 2^exponent times a fraction between the root of a half and the root of two.
  const std::uint64_t bits = bits_as<std::uint64_t>(x), bias = std::uint64_t{1023} << 52;
  const std::uint64_t field = (bits + bias - bits_as<std::uint64_t>(kRootTwo / 2)) >> 52;
  const double fraction = bits_as<double>(bits + bias - (field << 52));
  const double exponent = bits_as<double>(bits_as<std::uint64_t>(0x1p52) | field) - (0x1p52 + 1023);
  const double s = (fraction - 1) / (fraction + 1);
  const double series =
      polynomial(s * s, 1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11, 1.0 / 13);
  const double result = exponent + 2 * std::numbers::log2e * s * series;
  const double special = x == 0 ? -INFINITY : (x > 0 ? INFINITY : NAN);
  return (x > 0) & (x < INFINITY) ? result : special;
}

double scaled_erfc(double x) {
  if (x < 25) return std::exp(x * x) * std::erfc(x);
  double sum = 1, term = 1;
  for (int n = 1; n < 10; ++n) sum += term *= -(2 * n - 1) / (2 * x * x);
  return sum / (x * std::sqrt(kPi));
}

// Newton's method on log(erfc(x)), which is concave and so converges from any start.
double inverse_erfc(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : (y == 2 ? -INFINITY : NAN);
  if (y > 1) return -inverse_erfc(2 - y);
  double x = std::sqrt(-std::log(y));
  for (int step = 0; step < 8; ++step) {
    const double scaled = scaled_erfc(x);
    x += (std::log(scaled) - x * x - std::log(y)) * scaled * std::sqrt(kPi) / 2;
  }
  return x;
}

double inverse_erf(double y) {
  if (!(std::fabs(y) < 0.5)) return std::copysign(inverse_erfc(1 - std::fabs(y)), y);
  double x = y * std::sqrt(kPi) / 2;
  for (int step = 0; step < 6; ++step)
    x -= (std::erf(x) - y) * std::exp(x * x) * std::sqrt(kPi) / 2;
  return x;
}

// The modified Bessel function of the first kind, of order 0 or 1, from its power series.
double bessel_i(int order, double x) {
  double term = order ? x / 2 : 1, sum = term;
  for (int k = 1; std::fabs(term) > 1e-18 * std::fabs(sum) && std::isfinite(sum); ++k) {
    sum += term *= x * x / (4.0 * k * (k + order));
  }
  return x != x ? x : sum;
}

double sine_of_pi_times(double x) {
  const double nearest = std::nearbyint(x);
  const double sine = std::sin(kPi * (x - nearest));
  return std::fmod(nearest, 2) == 0 ? sine : -sine;
}

int clamped_int(double x) { return x != x ? 0 : std::clamp(x, -1e5, 1e5); }

// These are worked out in float64, so a float32 result is the nearest one.
void define_functions() {
#define FUNCTION(name, result) \
  define_lanewise(#name ".f64", [](double x) -> double { return result; })
#define STANDARD(name) FUNCTION(name, ::name(x))
  STANDARD(acos);
  STANDARD(acosh);
  STANDARD(asin);
  STANDARD(asinh);
  STANDARD(atan);
  STANDARD(atanh);
  STANDARD(cbrt);
  STANDARD(cos);
  STANDARD(cosh);
  STANDARD(erf);
  STANDARD(erfc);
  STANDARD(exp);
  STANDARD(exp2);
  STANDARD(expm1);
  STANDARD(j0);
  STANDARD(j1);
  STANDARD(lgamma);
  STANDARD(log);
  STANDARD(log10);
  STANDARD(log1p);
  STANDARD(log2);
  STANDARD(logb);
  STANDARD(round);
  STANDARD(sin);
  STANDARD(sinh);
  STANDARD(tan);
  STANDARD(tanh);
  STANDARD(tgamma);
  STANDARD(y0);
  STANDARD(y1);
  FUNCTION(rsqrt, 1 / std::sqrt(x));
  FUNCTION(rcbrt, 1 / std::cbrt(x));
  FUNCTION(exp10, std::pow(10.0, x));
  FUNCTION(sinpi, sine_of_pi_times(x));
  FUNCTION(cospi, sine_of_pi_times(0.5 - std::fabs(std::remainder(x, 2))));
  FUNCTION(erfcx, scaled_erfc(x));
  FUNCTION(erfinv, inverse_erf(x));
  FUNCTION(erfcinv, inverse_erfc(x));
  FUNCTION(normcdf, std::erfc(-x / kRootTwo) / 2);
  FUNCTION(normcdfinv, -kRootTwo * inverse_erfc(2 * x));
  FUNCTION(cyl_bessel_i0, bessel_i(0, x));
  FUNCTION(cyl_bessel_i1, bessel_i(1, x));
#undef STANDARD
#undef FUNCTION
  define_lanewise("atan2.f64", [](double y, double x) { return std::atan2(y, x); });
  define_lanewise("copysign.f64", [](double x, double y) { return std::copysign(x, y); });
  define_lanewise("fdim.f64", [](double x, double y) { return std::fdim(x, y); });
  define_lanewise("hypot.f64", [](double x, double y) { return std::hypot(x, y); });
  define_lanewise("pow.f64", [](double x, double y) { return std::pow(x, y); });
  define_lanewise("remainder.f64", [](double x, double y) { return std::remainder(x, y); });
  define_lanewise("ldexp.f64", [](double x, double n) { return std::ldexp(x, clamped_int(n)); });
  define_lanewise("jn.f64", [](double n, double x) { return ::jn(clamped_int(n), x); });
  define_lanewise("yn.f64", [](double n, double x) { return ::yn(clamped_int(n), x); });
}

}  // namespace

void define_math() {
  define_arithmetic_for<float>(".f32");
  define_arithmetic_for<double>(".f64");
  define_functions();
  using std::numbers::ln2, std::numbers::log2e;
  define_lanewise("flush.f32", [](float x) { return flushed(x); });
  define_lanewise("exp2.f32", [](float x) -> float { return power_of_two(x); });
  define_lanewise("exp.f32", [](float x) -> float { return power_of_two(x * log2e); });
  define_lanewise("log2.f32", [](float x) -> float { return base_two_logarithm(x); });
  define_lanewise("log.f32", [](float x) -> float { return base_two_logarithm(x) * ln2; });
  define_lanewise("tanh.f32", [](float x) -> float { return hyperbolic_tangent(x); });
}
