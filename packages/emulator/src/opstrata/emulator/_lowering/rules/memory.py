"""Rules for pointers, loads, stores, atomics and barriers."""

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import POINTER, WIDTHS, Type
from opstrata.emulator._lowering.builder import Builder
from opstrata.emulator._lowering.program import AccessOptions, Effect, Order, Value
from opstrata.emulator._lowering.rules.reductions import reduce
from opstrata.emulator._lowering.translator import Translator, rule

# By their numbers in Triton's RMWOp and MemSemantic.
_UPDATES = {
    **{1: "and", 2: "or", 3: "xor", 4: "add", 5: "add"},
    **{6: "max", 7: "min", 8: "umax", 9: "umin", 10: "exchange"},
}
_ACQUIRING, _RELEASING = (2, 4), (3, 4)
_PROGRAM_SCOPE = 2  # In MemSyncScope. It orders nothing between programs.


def load(
    to: Builder,
    type_: Type,
    pointers: Value,
    mask: Value | None = None,
    other: Value | None = None,
    polls: Order = Order.NONE,
) -> Value:
    """`polls` is the order of a volatile or atomic load, which may watch another program's flag."""
    options = AccessOptions(acquires=polls, is_volatile=bool(polls), is_float=type_.is_float)
    if type_.is_float:
        sign = 1 << (8 * type_.width - 1)
        options.nan_bits = sign if type_.element.endswith("FNUZ") else sign - 1
    result = to.variable(type_)
    opcode = f"load.i{8 * type_.width}"
    to.execute(
        opcode,
        result,
        pointers,
        mask,
        other,
        effect=Effect.LOAD,
        access=options,
        element=type_.element,
    )
    return to.compute("make_pointer", type_, result) if type_.element == POINTER else result


def store(
    to: Builder,
    pointers: Value,
    value: Value,
    mask: Value | None = None,
    releases: Order = Order.WEAK,
) -> None:
    if value.element == POINTER:
        value = to.compute("address_of", value.type.of("i64"), value)
    options = AccessOptions(releases=releases)
    opcode = f"store.i{8 * value.type.width}"
    to.execute(
        opcode,
        None,
        pointers,
        mask,
        value,
        effect=Effect.STORE,
        access=options,
        element=value.element,
    )


@rule("tt.addptr", lanewise=True)
def _add_to_pointer(to: Translator, operation: Operation, pointers: Value, offsets: Value) -> Value:
    if offsets.type.width < 4:
        offsets = to.convert(offsets, "i32")
    shift = WIDTHS[pointers.type.pointee or "i8"].bit_length() - 1
    opcode = f"add_to_pointer.{offsets.element}"
    return to.compute(opcode, pointers.type, pointers, offsets, options=[shift])


@rule("tt.int_to_ptr", lanewise=True)
def _make_pointer(to: Translator, operation: Operation, addresses: Value) -> Value:
    return to.compute("make_pointer", operation.type, addresses)


@rule("tt.ptr_to_int", lanewise=True)
def _address_of(to: Translator, operation: Operation, pointers: Value) -> Value:
    return to.compute("address_of", operation.type, pointers)


@rule("tt.load")
def _load(
    to: Translator,
    operation: Operation,
    pointers: Value,
    mask: Value | None = None,
    other: Value | None = None,
) -> Value:
    polls = Order.WEAK if operation.flag("isVolatile") else Order.NONE
    return load(to, operation.type, pointers, mask, other, polls)


@rule("tt.store")
def _store(
    to: Translator, operation: Operation, pointers: Value, value: Value, mask: Value | None = None
) -> None:
    store(to, pointers, value, mask)


@rule("tt.atomic_rmw")
def _update(
    to: Translator, operation: Operation, pointers: Value, value: Value, mask: Value | None = None
) -> Value:
    update = _UPDATES[operation.integer("atomic_rmw_op")]
    if value.type.is_float and update not in ("add", "exchange"):
        raise Unsupported(f"the emulator has no atomic {update} of {value.element} by descriptor")
    return _atomic(to, operation, update, pointers, mask, value)


@rule("tt.atomic_cas")
def _compare_and_swap(
    to: Translator, operation: Operation, pointers: Value, expected: Value, value: Value
) -> Value:
    return _atomic(to, operation, "cas", pointers, None, value, expected)


@rule("tt.atomic_store")
def _atomic_store(
    to: Translator, operation: Operation, pointers: Value, value: Value, mask: Value | None = None
) -> None:
    _atomic(to, operation, "exchange", pointers, mask, value)


@rule("tt.atomic_load")
def _atomic_load(
    to: Translator, operation: Operation, pointers: Value, mask: Value | None = None
) -> Value:
    return load(to, operation.type, pointers, mask, polls=_order(operation, _ACQUIRING))


@rule("tt.atomic_poll")
def _poll(
    to: Translator,
    operation: Operation,
    pointers: Value,
    expected: Value,
    timeout: Value | None = None,
) -> Value:
    """Wait until each lane has been seen to hold what is expected, or the time is up."""
    started = to.observe("clock", Type("i64")) if timeout else None

    def look(state: list[Value]) -> list[Value]:
        found = load(to, expected.type, pointers, polls=_order(operation, _ACQUIRING))
        return [to.apply("or", state[0], to.apply("eq", found, expected))]

    def must_wait(state: list[Value]) -> Value:
        missing = to.apply("xor", state[0], 1).reshaped([expected.type.lanes])
        (waits,) = reduce(to, [missing], 0, lambda pair: [to.apply("or", *pair)])
        if started is None or timeout is None:
            return waits
        elapsed = to.apply("sub", to.observe("clock", started.type), started)
        return to.apply("and", waits, to.apply("ult", elapsed, timeout))

    first_look = look([to.bits(operation.type, 0)])
    return to.loop(first_look, must_wait, look, is_counted=False)[0]


def _atomic(
    to: Translator,
    operation: Operation,
    update: str,
    pointers: Value,
    mask: Value | None,
    value: Value,
    expected: Value | None = None,
) -> Value:
    adds_floats = update == "add" and value.type.is_float
    opcode = f"atomic_{update}.{value.element if adds_floats else f'i{8 * value.type.width}'}"
    if opcode == "atomic_add.f32" and not to.target.is_amd:
        opcode = "atomic_add.ftz.f32"  # PTX's atom.add.f32 always flushes in global memory.
    releases = _order(operation, _RELEASING)
    # Since that release the compiler itself puts a barrier before a releasing atomic.
    is_fenced = to.target.release >= (3, 9) and releases == Order.STRONG
    options = AccessOptions(
        acquires=_order(operation, _ACQUIRING),
        releases=releases,
        # Only a scalar is one thread's signal for the work of all.
        waits_for_threads=is_fenced or to.target.warps == 1 or value.type.lanes > 1,
        is_float=value.type.is_float,
    )
    old = to.variable(value.type)
    to.execute(
        opcode,
        old,
        pointers,
        mask,
        value,
        expected,
        effect=Effect.ATOMIC,
        access=options,
        element=value.element,
    )
    return old


def _order(operation: Operation, semantics: tuple[int, ...]) -> Order:
    if operation.integer("sem") in semantics and operation.integer("scope") != _PROGRAM_SCOPE:
        return Order.STRONG
    return Order.WEAK


@rule("gpu.barrier", "ttg.barrier", "ttg.local_barrier")
def _barrier(to: Translator, operation: Operation) -> None:
    to.execute("barrier")
