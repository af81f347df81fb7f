// Checks tl.multiple_of, tl.max_contiguous and tl.max_constancy.
//
// A hint passes its value on, with a mark on each lane for which it is false. The compiler uses
// hints to join up to 16 lanes into one access. One that is false on that scale makes the access
// misaligned or wrong, and is a fault; one that is false only on a larger scale is a hazard.
#include "core/launch.h"

namespace {

constexpr Index kWidestAccess = 16;

// The options. After them come the size of each axis, and then the hint for each axis.
struct Hint {
  Index step;  // Between contiguous values: 1, or the size of what a pointer points to.
  Index rank;
};

class Checker {
 public:
  Checker(Program& program, const Instruction& instruction)
      : program_(program),
        instruction_(instruction),
        hint_(*reinterpret_cast<const Hint*>(instruction.options)),
        sizes_(instruction.options + 2),
        claims_(sizes_ + hint_.rank),
        values_(program.lanes<Index>(instruction.in[1])) {
    const Register &in = instruction.in[0], &out = instruction.out;
    std::memcpy(program.lanes<Byte>(out), program.lanes<Byte>(in), out.lanes * out.width);
    program.clear_marks(out);
    if (const Mark* theirs = program.marks(in)) {
      std::memcpy(program.edit_marks(out), theirs, out.lanes);
    }
  }

  // Only the first value of each contiguous stretch has to be a multiple.
  void check_divisibility() {
    const Index claim = *std::max_element(claims_, claims_ + hint_.rank);
    for (Index lane = 0; claim > 1 && lane < instruction_.out.lanes; ++lane) {
      if (continues_any_axis(lane) || values_[lane] % claim == 0) continue;
      Finding origin{"multiple_of", instruction_.number};
      origin.is_fault = values_[lane] % std::min(claim & -claim, kWidestAccess) != 0;
      mark(lane, origin);
    }
  }

  // Within each group of the claimed length, every value is `step` more than the one before.
  void check_groups(const char* code, Index step) {
    Index stride = 1;
    for (Index axis = hint_.rank - 1; axis >= 0; stride *= sizes_[axis--]) {
      for (Index lane = 0; claims_[axis] > 1 && lane < instruction_.out.lanes; ++lane) {
        if (lane >= stride && difference(lane, stride) == step) continue;
        const Index place = lane / stride % sizes_[axis] % claims_[axis];
        if (place == 0) continue;
        Finding origin{code, instruction_.number};
        origin.is_fault = origin.only_spoils_lanes = place % kWidestAccess != 0;
        mark(lane, origin);
      }
    }
  }

  Index step() const { return hint_.step; }

 private:
  Index difference(Index lane, Index stride) const {
    return static_cast<std::uint64_t>(values_[lane]) - values_[lane - stride];
  }

  bool continues_any_axis(Index lane) const {
    Index stride = 1;
    for (Index axis = hint_.rank - 1; axis >= 0; stride *= sizes_[axis--]) {
      const bool has_previous = (lane & (stride * sizes_[axis] - 1)) >= stride;
      if (has_previous && difference(lane, stride) == hint_.step) return true;
    }
    return false;
  }

  void mark(Index lane, const Finding& origin) {
    Mark& own = program_.edit_marks(instruction_.out)[lane];
    if (own >= kFirstHazard) return;  // Its value was already in doubt, for a reason of its own.
    own = program_.launch.mark_for(origin);
  }

  Program& program_;
  const Instruction& instruction_;
  const Hint hint_;
  const Index* sizes_;
  const Index* claims_;
  const Index* values_;  // The hinted value, widened to 64 bits.
};

}  // namespace

void define_hints() {
  define("multiple_of", [](Program& program, const Instruction& instruction) {
    Checker(program, instruction).check_divisibility();
  });
  define("max_contiguous", [](Program& program, const Instruction& instruction) {
    Checker checker(program, instruction);
    checker.check_groups("max_contiguous", checker.step());
  });
  define("max_constancy", [](Program& program, const Instruction& instruction) {
    Checker(program, instruction).check_groups("max_constancy", 0);
  });
}
