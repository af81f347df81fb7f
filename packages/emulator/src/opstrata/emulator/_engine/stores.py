"""Which instruction wrote which bytes in one launch."""

import array
import ctypes

_FIELDS = 3  # Of `Store` in launch.h: the instruction, the first address and the end.


class StoreLog:
    """A copy of the machine's log, which is empty unless the launch was told to keep one."""

    def __init__(self, address: int | None, count: int) -> None:
        self._numbers = array.array("q")
        if address is not None:
            size = count * _FIELDS * self._numbers.itemsize
            self._numbers.frombytes(ctypes.string_at(address, size))

    def last_to_write(self, address: int) -> int | None:
        """The number of the instruction, or None if none wrote there."""
        for start in reversed(range(0, len(self._numbers), _FIELDS)):
            instruction, begin, end = self._numbers[start : start + _FIELDS]
            if begin <= address < end:
                return instruction
        return None
