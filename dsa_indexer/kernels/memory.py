"""Arrays in shared, cluster and global memory, with vector and predicated access."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Boolean, Int32, Int64

from dsa_indexer.kernels import ptx

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Array:
    """Items of 2, 4 or 8 bytes, handled as raw bits. An access under a false `when` touches nothing and gives 0."""

    address: Int32 | Int64
    item_bytes: int = 4
    space: str = "shared"

    def at(self, index: Int32 | Int64 | int) -> "Array":
        """The array that starts at item `index`."""
        return replace(self, address=self.address + self.address.dtype(index) * self.item_bytes)

    def viewed(self, item_bytes: int) -> "Array":
        return replace(self, item_bytes=item_bytes)

    def in_block(self, rank: Int32) -> "Array":
        """The same shared array in another block of the cluster."""
        return replace(self, address=ptx.op("mapa.shared::cluster.u32", self.address, rank), space="shared::cluster")

    def load(self, index: Int32 | int = 0, when: Boolean | None = None) -> Any:
        return self._access("ld", f"u{8 * self.item_bytes} $0, [$1]", [self._kind], index, [], when)[0]

    def store(self, index: Int32 | int, value: Any, when: Boolean | None = None) -> None:
        self._access("st", f"u{8 * self.item_bytes} [$0], $1", [], index, [self._kind(value)], when)

    def load_words(self, index: Int32 | int, count: int, when: Boolean | None = None) -> list[Int32]:
        """`count` 32-bit words from item `index` on, which must be aligned to them or to a vector."""
        if count > 4:
            return self.load_words(index, 4, when) + self.at(index).viewed(4).load_words(4, count - 4, when)
        return self._access("ld", f"{_words(count, 0)}, [${count}]", [Int32] * count, index, [], when)

    def store_words(self, index: Int32 | int, words: list[Any], when: Boolean | None = None) -> None:
        """The reverse of `load_words`."""
        kind, registers = _words(min(4, len(words)), 1).split(" ", 1)
        self._access("st", f"{kind} [$0], {registers}", [], index, words[:4], when)
        if words[4:]:
            self.at(index).viewed(4).store_words(4, words[4:], when)

    def increment(self, index: Int32 | int) -> None:
        self._access("red", "add.u32 [$0], 1", [], index, [], None)

    def fetch_increment(self) -> Int32:
        """For a few lanes at a time: the compiler wraps an `add` in code that merges the lanes' atomics."""
        return self._access("atom", "inc.u32 $0, [$1], 0x7FFFFFFF", [Int32], 0, [], None)[0]

    def set_bits(self, index: Int32, bits: Int32, when: Boolean | None = None) -> None:
        self._access("red", "or.b32 [$0], $1", [], index, [bits], when)

    def fetch_add(self, amount: Int32 | int, when: Boolean | None = None) -> Int32:
        return self._access("atom", "add.u32 $0, [$1], $2", [Int32], 0, [amount], when)[0]

    def fetch_vector(
        self, source: "Array", when: Boolean = True, *, scattered: bool = False, last_use: bool = False
    ) -> None:
        """Start copying one aligned vector here from global memory, past the registers and L1.

        L2 reads half a line for a `scattered` vector, and drops the line of a `last_use` before any other.
        """
        hints, policy, operands = ".L2::64B" * scattered, "", [self.address, source.address, Boolean(when)]
        if last_use:
            hints, policy = ".L2::cache_hint" + hints, ", $3"
            operands += ptx.asm("createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", [Int64])
        ptx.do(f"@$2 cp.async.cg.shared.global{hints} [$0], [$1], 16{policy};", *operands)

    @property
    def _kind(self) -> type:
        return Int64 if self.item_bytes == 8 else Int32

    def _access(
        self, verb: str, rest: str, results: list[type], index: Int32 | int, values: list[Any], when: Boolean | None
    ) -> list[Any]:
        text, operands = f"{verb}.{self.space}.{rest};", [self.at(index).address, *values]
        if when is not None:
            zeros = "".join(f"mov.b{64 if kind is Int64 else 32} ${i}, 0; " for i, kind in enumerate(results))
            text = f"{zeros}@${len(results) + len(operands)} {text}"
            operands.append(when)
        return ptx.asm(text, results, *operands, volatile=True)


def _words(count: int, first: int) -> str:
    registers = ", ".join(f"${first + i}" for i in range(count))
    return f"v{count}.u32 {{{registers}}}" if count > 1 else f"u32 {registers}"
