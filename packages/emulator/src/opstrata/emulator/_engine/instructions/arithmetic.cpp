// Integer arithmetic, comparisons and selection.
#include <limits>

#include "core/launch.h"
#include "instructions/lanewise.h"

namespace {

using Int32 = std::int32_t;
using Int64 = std::int64_t;

// Sums and products are worked out in a type that cannot overflow into undefined behaviour.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;

// A lane that is a defined `constant` in either input decides the result, whatever the other holds.
template <class T>
void unmark_where_decided(Program& program, const Instruction& instruction, T constant) {
  if (!program.marks(instruction.out)) return;
  Mark* own = program.edit_marks(instruction.out);
  for (const Register& input : {instruction.in[0], instruction.in[1]}) {
    const T* values = program.lanes<T>(input);
    const Mark* theirs = program.marks(input);
    for (Index lane = 0, lanes = input.lanes; lane < lanes; ++lane) {
      if (values[lane] == constant && !(theirs && theirs[lane])) own[lane] = 0;
    }
  }
  program.settle_marks(instruction.out);
}

template <class T, T constant, class Function>
void define_decided_by(const std::string& name, Function) {
  define(name, [](Program& program, const Instruction& instruction) {
    Lanewise<Function>::template run<Overflow::kEnds>(program, instruction);
    unmark_where_decided(program, instruction, constant);
  });
}

// `Exact` is the same operation in 64 bits, which shows the lanes where 32 were too few.
template <class T, class Function, class Exact>
void run_offset_arithmetic(Program& program, const Instruction& instruction) {
  Lanewise<Function>::template run<Overflow::kCarries>(program, instruction);
  if (sizeof(T) != 4 || !program.launch.settings.tracks_overflow) return;
  const Int32* a = program.lanes<Int32>(instruction.in[0]);
  const Int32* b = program.lanes<Int32>(instruction.in[1]);
  const Int32* out = program.lanes<Int32>(instruction.out);
  for (Index lane = 0; lane < instruction.out.lanes; ++lane) {
    if (Exact{}(a[lane], b[lane]) == out[lane]) continue;
    Mark& mark = program.edit_marks(instruction.out)[lane];
    mark = std::max(mark, kOverflowed);
  }
}

template <class T, class Function, class Exact>
void define_offset_arithmetic(const std::string& name, Function, Exact) {
  define(name, run_offset_arithmetic<T, Function, Exact>);
}

template <class T>
void multiply(Program& program, const Instruction& instruction) {
  auto product = [](T a, T b) -> T { return Wrapping<T>{a} * b; };
  auto exact = [](Int64 a, Int64 b) { return a * b; };
  run_offset_arithmetic<T, decltype(product), decltype(exact)>(program, instruction);
  unmark_where_decided(program, instruction, T{0});
}

// The CPU divides doubles in vectors, and their quotient truncates to the right one of 32 bits.
template <class T, bool wants_remainder>
bool divide_as_doubles(const T* a, const T* b, T* out, Index lanes) {
  if constexpr (!std::is_same_v<T, std::int32_t>) return false;
  T least = 1;
  for (Index lane = 0; lane < lanes; ++lane) least = std::min(least, b[lane]);
  if (least < 1) return false;
  for (Index lane = 0; lane < lanes; ++lane) {
    const T quotient = static_cast<T>(static_cast<double>(a[lane]) / b[lane]);
    out[lane] = wants_remainder ? a[lane] - quotient * b[lane] : quotient;
  }
  return true;
}

// A lane that divides by zero is a fault only if it is used, since masked lanes often do.
template <class T, bool wants_remainder>
void divide(Program& program, const Instruction& instruction) {
  const T* a = program.lanes<T>(instruction.in[0]);
  const T* b = program.lanes<T>(instruction.in[1]);
  T* out = program.lanes<T>(instruction.out);
  inherit_marks(program, instruction, Overflow::kEnds);
  if (divide_as_doubles<T, wants_remainder>(a, b, out, instruction.out.lanes)) return;
  Mark by_zero = 0;
  for (Index lane = 0, lanes = instruction.out.lanes; lane < lanes; ++lane) {
    if (b[lane] == 0) {
      Finding origin{"division_by_zero", instruction.number};
      origin.is_fault = true;
      if (!by_zero) by_zero = program.launch.mark_for(origin);
      Mark& mark = program.edit_marks(instruction.out)[lane];
      if (mark < kFirstHazard) mark = by_zero;
      out[lane] = -1;
    } else if (std::is_signed_v<T> && b[lane] == T(-1)) {  // The CPU traps on the least value.
      out[lane] = wants_remainder ? 0 : -static_cast<Wrapping<T>>(a[lane]);
    } else {
      out[lane] = wants_remainder ? a[lane] % b[lane] : a[lane] / b[lane];
    }
  }
}

template <class T>
void select(Program& program, const Instruction& instruction) {
  auto choose = [](Byte condition, T a, T b) { return condition ? a : b; };
  Lanewise<decltype(choose)>::compute(program, instruction);
  const Mark* of_condition = program.marks(instruction.in[0]);
  const Mark* if_true = program.marks(instruction.in[1]);
  const Mark* if_false = program.marks(instruction.in[2]);
  program.clear_marks(instruction.out);
  if (!of_condition && !if_true && !if_false) return;
  const Index lanes = instruction.out.lanes;
  const Byte* condition = program.lanes<Byte>(instruction.in[0]);
  Mark* own = program.edit_marks(instruction.out);
  for (Index lane = 0; if_true && lane < lanes; ++lane) own[lane] = if_true[lane] * condition[lane];
  for (Index lane = 0; if_false && lane < lanes; ++lane) {
    own[lane] |= if_false[lane] * (1 - condition[lane]);
  }
  for (Index lane = 0; of_condition && lane < lanes; ++lane) {
    own[lane] = std::max(own[lane], of_condition[lane]);
  }
  program.settle_marks(instruction.out);
}

// `T` is unsigned. A shift by the width or more shifts every bit out, as on a GPU.
template <class T>
void define_for_width(const std::string& type) {
  using S = std::make_signed_t<T>;
  using W = Wrapping<T>;
  static constexpr T kBits = 8 * sizeof(T);
  define_offset_arithmetic<T>(
      "add" + type, [](T a, T b) -> T { return a + b; }, [](Int64 a, Int64 b) { return a + b; });
  define_offset_arithmetic<T>(
      "sub" + type, [](T a, T b) -> T { return a - b; }, [](Int64 a, Int64 b) { return a - b; });
  define_offset_arithmetic<T>(
      "shl" + type, [](T a, T b) -> T { return b < kBits ? W{a} << b : 0; },
      [](Int64 a, Int64 b) { return a << (b & 31); });
  define("mul" + type, multiply<T>);
  define("div" + type, divide<S, false>);
  define("udiv" + type, divide<T, false>);
  define("rem" + type, divide<S, true>);
  define("urem" + type, divide<T, true>);
  define("select" + type, select<T>);
  define_decided_by<T, 0>("and" + type, [](T a, T b) -> T { return a & b; });
  define_lanewise("or" + type, [](T a, T b) -> T { return a | b; });
  define_lanewise("xor" + type, [](T a, T b) -> T { return a ^ b; });
  define_lanewise("ushr" + type, [](T a, T b) -> T { return b < kBits ? a >> b : 0; });
  define_lanewise("shr" + type, [](S a, T b) -> S { return a >> std::min<T>(b, kBits - 1); });
  define_lanewise("abs" + type, [](S a) -> T { return a < 0 ? -static_cast<W>(a) : a; });
  define_lanewise("min" + type, [](S a, S b) { return std::min(a, b); });
  define_lanewise("max" + type, [](S a, S b) { return std::max(a, b); });
  define_lanewise("umin" + type, [](T a, T b) { return std::min(a, b); });
  define_lanewise("umax" + type, [](T a, T b) { return std::max(a, b); });
  define_lanewise("eq" + type, [](T a, T b) -> Byte { return a == b; });
  define_lanewise("ne" + type, [](T a, T b) -> Byte { return a != b; });
  define_lanewise("lt" + type, [](S a, S b) -> Byte { return a < b; });
  define_lanewise("le" + type, [](S a, S b) -> Byte { return a <= b; });
  define_lanewise("ult" + type, [](T a, T b) -> Byte { return a < b; });
  define_lanewise("ule" + type, [](T a, T b) -> Byte { return a <= b; });
}

// What libdevice and PTX have for words of 32 and 64 bits. `Twice` is twice as wide, and signed.
template <class T, class Twice, class UnsignedTwice>
void define_for_word(const std::string& type) {
  using S = std::make_signed_t<T>;
  static constexpr int kBits = 8 * sizeof(T);
  define_lanewise("umulhi" + type, [](T a, T b) -> T { return UnsignedTwice{a} * b >> kBits; });
  define_lanewise("mulhi" + type, [](S a, S b) -> T { return Twice{a} * b >> kBits; });
  define_lanewise("popc" + type, [](T a) -> T { return __builtin_popcountll(a); });
  define_lanewise("ffs" + type, [](T a) -> T { return __builtin_ffsll(a); });
  define_lanewise("clz" + type,
                  [](T a) -> T { return a ? __builtin_clzll(a) - (64 - kBits) : kBits; });
  define_lanewise("brev" + type, [](T a) {
    T reversed = 0;
    for (int bit = 0; bit < kBits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
    return reversed;
  });
}

// PTX's prmt: each four bits of `selector` choose a byte of the two words, or its sign.
std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  const std::uint64_t both = std::uint64_t{high} << 32 | low;
  std::uint32_t result = 0;
  for (int place = 0; place < 4; ++place, selector >>= 4) {
    std::uint32_t chosen = both >> 8 * (selector & 7) & 0xFF;
    if (selector & 8) chosen = chosen & 0x80 ? 0xFF : 0;
    result |= chosen << 8 * place;
  }
  return result;
}

}  // namespace

void define_arithmetic() {
  using Word = std::uint32_t;
  define_for_width<std::uint8_t>(".i8");
  define_for_width<std::uint16_t>(".i16");
  define_for_width<std::uint32_t>(".i32");
  define_for_width<std::uint64_t>(".i64");
  define_for_word<std::uint32_t, std::int64_t, std::uint64_t>(".i32");
  define_for_word<std::uint64_t, __int128, unsigned __int128>(".i64");
  define_decided_by<Byte, 0>("and.i1", [](Byte a, Byte b) -> Byte { return a & b; });
  define_decided_by<Byte, 1>("or.i1", [](Byte a, Byte b) -> Byte { return a | b; });
  define_lanewise("xor.i1", [](Byte a, Byte b) -> Byte { return a ^ b; });
  define_lanewise("prmt.i32", [](Word a, Word b, Word c) { return permute_bytes(a, b, c); });
}
