"""What torch's CUDA allocator reserves for a series of tensors, with its default settings.

The rules are those of c10/cuda/CUDACachingAllocator.cpp. Each stream and each graph has a pool of
segments, which are cut to size and never joined to each other.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

MIB = 2**20
ALIGNMENT = 512


class Piece(NamedTuple):
    size: int
    segment: int
    start: int
    pool: tuple[str, bool]  # its name, and whether it is the one for small tensors


class Allocator:
    def __init__(self) -> None:
        self.reserved = self.most = 0
        self._segments: list[int] = []  # their sizes
        self._free: dict[tuple[str, bool], list[Piece]] = defaultdict(list)  # the smallest first
        self._edges: dict[tuple[int, int], Piece] = {}  # free pieces, by their start and their end

    def allocate(self, size: int, pool: str) -> Piece:
        """`size` is a multiple of ALIGNMENT."""
        key = pool, size <= MIB
        free = self._free[key]
        if (index := bisect_left(free, (size,))) < len(free):
            piece = self._take(free[index])
        else:
            whole = 20 * MIB if MIB < size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
            piece = Piece(whole, len(self._segments), 0, key)
            self._segments.append(whole)
            self.reserved += whole
            self.most = max(self.most, self.reserved)
        if piece.size - size <= (0 if size <= MIB else MIB):
            return piece
        self.free(piece._replace(size=piece.size - size, start=piece.start + size))
        return piece._replace(size=size)

    def free(self, piece: Piece) -> None:
        for edge in (piece.start, piece.start + piece.size):
            if beside := self._edges.get((piece.segment, edge)):
                self._take(beside)
                start = min(piece.start, beside.start)
                piece = piece._replace(size=piece.size + beside.size, start=start)
        insort(self._free[piece.pool], piece)
        for edge in (piece.start, piece.start + piece.size):
            self._edges[piece.segment, edge] = piece

    def empty_cache(self) -> None:
        for piece in [piece for free in self._free.values() for piece in free]:
            if piece.size == self._segments[piece.segment]:
                self.reserved -= self._take(piece).size

    def _take(self, piece: Piece) -> Piece:
        self._free[piece.pool].remove(piece)
        for edge in (piece.start, piece.start + piece.size):
            del self._edges[piece.segment, edge]
        return piece
