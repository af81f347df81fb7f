// Instructions that make lanes or move them about.
#include "core/launch.h"

namespace {

// One axis of a strided copy, in lanes. The options of `copy` end with these, outermost first.
struct Axis {
  Index size;
  Index from_stride;
  Index to_stride;
};

template <class T>
void copy_axes(const T* from, T* __restrict to, const Axis* axes, Index rank) {
  const auto [size, from_stride, to_stride] = *axes;
  if (rank > 2) {
    for (Index i = 0; i < size; ++i) {
      copy_axes(from + i * from_stride, to + i * to_stride, axes + 1, rank - 1);
    }
    return;
  }
  const Axis inner = axes[1];
  for (Index i = 0; i < size; ++i, from += from_stride, to += to_stride) {
    if (inner.to_stride == 1 && inner.from_stride == 0) {
      std::fill_n(to, inner.size, *from);
    } else if (inner.to_stride == 1 && inner.from_stride == 1) {
      std::copy_n(from, inner.size, to);
    } else {
      for (Index j = 0; j < inner.size; ++j) to[j * inner.to_stride] = from[j * inner.from_stride];
    }
  }
}

// Options: whether it fills only a part of its result, both offsets, the rank (2 or more), the
// axes.
void copy(Program& program, const Instruction& instruction) {
  const Index* options = instruction.options;
  const bool is_partial = options[0];
  const Index from = options[1], to = options[2], rank = options[3];
  const Axis* axes = reinterpret_cast<const Axis*>(options + 4);
  const Register &in = instruction.in[0], &out = instruction.out;
  with_width(out.width, [&]<class T>(T) {
    copy_axes(program.lanes<T>(in) + from, program.lanes<T>(out) + to, axes, rank);
  });
  if (!is_partial) program.clear_marks(out);
  if (program.marks(in) || program.marks(out)) {
    copy_axes(program.edit_marks(in) + from, program.edit_marks(out) + to, axes, rank);
    program.settle_marks(out);
    program.settle_marks(in);
  }
}

// The same bytes as lanes of another width, or of the same.
void move(Program& program, const Instruction& instruction) {
  const Register &in = instruction.in[0], &out = instruction.out;
  std::memcpy(program.lanes<Byte>(out), program.lanes<Byte>(in), out.lanes * out.width);
  program.clear_marks(out);
  const Mark* theirs = program.marks(in);
  if (!theirs) return;
  Mark* own = program.edit_marks(out);
  if (in.lanes == out.lanes) {
    std::memcpy(own, theirs, out.lanes);
    return;
  }
  for (Index byte = 0; byte < out.lanes * out.width; ++byte) {
    own[byte / out.width] = std::max(own[byte / out.width], theirs[byte / in.width]);
  }
}

// Moves a value on which a loop's end depends into its next iteration.
void carry(Program& program, const Instruction& instruction) {
  const Register &in = instruction.in[0], &out = instruction.out;
  program.loop_advanced |=
      std::memcmp(program.lanes<Byte>(out), program.lanes<Byte>(in), out.lanes * out.width) != 0;
  move(program, instruction);
}

void fill(Program& program, const Register& out, Index bits) {
  with_width(out.width, [&]<class T>(T) { std::fill_n(program.lanes<T>(out), out.lanes, bits); });
  program.clear_marks(out);
}

void range(Program& program, const Instruction& instruction) {
  std::int32_t* out = program.lanes<std::int32_t>(instruction.out);
  for (Index lane = 0; lane < instruction.out.lanes; ++lane)
    out[lane] = instruction.options[0] + lane;
  program.clear_marks(instruction.out);
}

void copy_lane(Program& program, const Register& from, Index from_lane, const Register& to,
               Index to_lane) {
  std::memcpy(program.lanes<Byte>(to) + to_lane * to.width,
              program.lanes<Byte>(from) + from_lane * to.width, to.width);
  const Mark* theirs = program.marks(from);
  if (theirs || program.marks(to)) program.edit_marks(to)[to_lane] = theirs ? theirs[from_lane] : 0;
}

// Options: the length of the axis in the source and in the result, and the lanes after it.
void gather(Program& program, const Instruction& instruction) {
  const Index source_length = instruction.options[0], length = instruction.options[1];
  const Index inner = instruction.options[2];
  const Register& out = instruction.out;
  const Index* indices = program.lanes<Index>(instruction.in[1]);
  const Mark* index_marks = program.marks(instruction.in[1]);
  fill(program, out, 0);
  for (Index lane = 0; lane < out.lanes; ++lane) {
    const Index index = indices[lane], outer = lane / inner / length;
    if (index >= 0 && index < source_length) {
      const Index from = (outer * source_length + index) * inner + lane % inner;
      copy_lane(program, instruction.in[0], from, out, lane);
    } else {
      program.edit_marks(out)[lane] = program.launch.mark_for({"gather_index", instruction.number});
    }
    if (index_marks && index_marks[lane]) program.edit_marks(out)[lane] = index_marks[lane];
  }
}

void histogram(Program& program, const Instruction& instruction) {
  const Register& out = instruction.out;
  const Index* values = program.lanes<Index>(instruction.in[0]);
  const Byte* mask = program.lanes<Byte>(instruction.in[1]);
  const Mark* marks = program.marks(instruction.in[0]);
  const Mark* mask_marks = program.marks(instruction.in[1]);
  fill(program, out, 0);
  Mark worst = 0;
  for (Index lane = 0; lane < instruction.in[0].lanes; ++lane) {
    if (mask_marks) worst = std::max(worst, mask_marks[lane]);
    if (!mask[lane]) continue;
    if (marks) worst = std::max(worst, marks[lane]);
    if (values[lane] >= 0 && values[lane] < out.lanes)
      ++program.lanes<std::int32_t>(out)[values[lane]];
  }
  if (worst >= kFirstHazard) std::memset(program.edit_marks(out), worst, out.lanes);
}

}  // namespace

void define_shapes() {
  define("copy", copy);
  define("move", move);
  define("carry", carry);
  define("range", range);
  define("gather", gather);
  define("histogram", histogram);
  define("constant",
         [](Program& program, const Instruction& i) { fill(program, i.out, *i.options); });
  define("undefined", [](Program& program, const Instruction& i) {
    fill(program, i.out, 0);
    const Mark mark = program.launch.mark_for({"some_undefined_value", i.number});
    std::memset(program.edit_marks(i.out), mark, i.out.lanes);
  });
  define("argument", [](Program& program, const Instruction& i) {
    fill(program, i.out, program.launch.arguments[*i.options]);
  });
  define("program_id", [](Program& program, const Instruction& i) {
    fill(program, i.out, program.launch.program_id(program, *i.options));
  });
  define("grid_size", [](Program& program, const Instruction& i) {
    fill(program, i.out, program.launch.settings.full_grid[*i.options]);
  });
  define("multiprocessor_id", [](Program& program, const Instruction& i) {
    fill(program, i.out, program.number % program.launch.settings.multiprocessors);
  });
  // A clock that only ever goes forward. Reading it is a change, so a timed wait is no hang.
  define("clock", [](Program& program, const Instruction& i) {
    ++program.launch.memory_version;
    fill(program, i.out, program.launch.work);
  });
  // For a function that runs on one lane at a time. The lowering keeps the index in range.
  define("get_lane", [](Program& program, const Instruction& i) {
    program.clear_marks(i.out);
    copy_lane(program, i.in[0], *program.lanes<std::int32_t>(i.in[1]), i.out, 0);
  });
  define("set_lane", [](Program& program, const Instruction& i) {
    copy_lane(program, i.in[0], 0, i.out, *program.lanes<std::int32_t>(i.in[1]));
  });
}
