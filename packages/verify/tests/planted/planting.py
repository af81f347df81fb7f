"""Register an op as a stranger would, with one plain generator, and plant bugs in its kernel."""

import functools

from opstrata.platforms import Requirement
from opstrata.signatures import InputGenerator, set_input_generator, set_standard_shapes

GPU = Requirement("cuda")
# For each op and kernel: the kinds of fault that are the right reason, and a dtype that shows it.
BUGS = {}
CORRECT = []
EXAMPLES = {}


def inputs(op, *shapes):
    def decorate(generate):
        family, mode = op.name.split("::")
        set_input_generator(family, mode, type("Inputs", (InputGenerator,), {"generate": generate}))
        set_standard_shapes(family, mode, shapes)

    return decorate


def variants(op, *, correct=(), platform=GPU, when=None, **bugs):
    """Register `launcher(variant, *arguments)` under each name. A bug's value is "kind[@dtype]"."""

    def decorate(launcher):
        for name in (*correct, *bugs):
            op.kernel(name, platform=platform, when=when)(functools.partial(launcher, name))
        CORRECT.extend((op.name, name) for name in correct)
        for name, expected in bugs.items():
            kinds, _, dtype = expected.partition("@")
            BUGS[op.name, name] = (
                kinds.split("|"),
                dtype or (None if op.name in EXAMPLES else "bfloat16"),
            )
        return launcher

    return decorate
