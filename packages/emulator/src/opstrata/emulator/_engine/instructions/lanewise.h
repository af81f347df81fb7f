// Makes an instruction out of a function of one lane.
#pragma once

#include "core/machine.h"

// Whether a wrapped 32-bit offset is still one after this instruction. It is after a sum or a
// product, and is not after a mask or a remainder, which is how a hash wraps on purpose.
enum class Overflow { kEnds, kCarries };

// Gives each lane of the result the worst mark among the same lane of the inputs.
void inherit_marks(Program& program, const Instruction& instruction, Overflow overflow);

template <class Function, class Signature = decltype(&Function::operator())>
struct Lanewise;

template <class Function, class Out, class... In>
struct Lanewise<Function, Out (Function::*)(In...) const> {
  static void compute(Program& program, const Instruction& instruction) {
    unpack(program, instruction, std::index_sequence_for<In...>{});
  }

  template <Overflow overflow>
  static void run(Program& program, const Instruction& instruction) {
    compute(program, instruction);
    inherit_marks(program, instruction, overflow);
  }

 private:
  template <std::size_t... input>
  static void unpack(Program& program, const Instruction& instruction,
                     std::index_sequence<input...>) {
    loop(instruction.out.lanes, program.lanes<Out>(instruction.out),
         program.lanes<In>(instruction.in[input])...);
  }

  [[gnu::flatten]] static void loop(Index lanes, Out* __restrict out, const In*... in) {
    for (Index lane = 0; lane < lanes; ++lane) out[lane] = Function{}(in[lane]...);
  }
};

template <Overflow overflow = Overflow::kEnds, class Function>
void define_lanewise(const std::string& name, Function) {
  define(name, Lanewise<Function>::template run<overflow>);
}
