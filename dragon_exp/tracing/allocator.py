"""What torch's CUDA allocator reserves for a series of tensors, with its default settings.

The rules are those of c10/cuda/CUDACachingAllocator.cpp. Each stream and each graph has a pool of
segments, which are split into blocks. Free blocks merge, but only within a segment.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

MIB = 2**20
ALIGNMENT = 512


class Block(NamedTuple):
    size: int
    segment: int
    start: int
    pool: tuple[str, bool]  # its name, and whether it is the one for small tensors


class Allocator:
    def __init__(self) -> None:
        self.reserved = self.most = 0
        self._segments: list[int] = []  # their sizes
        self._free: dict[tuple[str, bool], list[Block]] = defaultdict(list)  # the smallest first
        self._edges: dict[tuple[int, int], Block] = {}  # free blocks, by their start and their end

    def allocate(self, size: int, pool: str) -> Block:
        """`size` is a multiple of ALIGNMENT."""
        key = pool, size <= MIB
        free = self._free[key]
        if (index := bisect_left(free, (size,))) < len(free):
            block = self._take(free[index])
        else:
            whole = 20 * MIB if MIB < size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
            block = Block(whole, len(self._segments), 0, key)
            self._segments.append(whole)
            self.reserved += whole
            self.most = max(self.most, self.reserved)
        if block.size - size <= (0 if size <= MIB else MIB):
            return block
        self.free(block._replace(size=block.size - size, start=block.start + size))
        return block._replace(size=size)

    def free(self, block: Block) -> None:
        for edge in (block.start, block.start + block.size):
            if neighbour := self._edges.get((block.segment, edge)):
                self._take(neighbour)
                start = min(block.start, neighbour.start)
                block = block._replace(size=block.size + neighbour.size, start=start)
        insort(self._free[block.pool], block)
        for edge in (block.start, block.start + block.size):
            self._edges[block.segment, edge] = block

    def empty_cache(self) -> None:
        for block in [block for free in self._free.values() for block in free]:
            if block.size == self._segments[block.segment]:
                self.reserved -= self._take(block).size

    def _take(self, block: Block) -> Block:
        self._free[block.pool].remove(block)
        for edge in (block.start, block.start + block.size):
            del self._edges[block.segment, edge]
        return block
