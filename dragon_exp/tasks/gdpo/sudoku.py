"""Sudoku as text. `1.3.34.221..43.1=` is a prompt, and `1234341221434321` its completion.

A solved grid is held out or not by its hash, and each puzzle has one solution. So no held-out
puzzle, and no held-out solution, is ever trained on, whatever the seed.
"""

import math
import random
from functools import cache, lru_cache
from typing import cast

from dragon_exp.config.schema import Config
from dragon_exp.data.reading.tokenizers import ByteTokenizer
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import derive_seed
from dragon_exp.tasks.gdpo.config import SudokuConfig
from dragon_exp.tasks.gdpo.examples import Example, ExampleDataset, Examples, as_dataset

BLANK, END = ".", "="
HELD_OUT_ONE_IN = 8


@cache
def units_of_cells(size: int) -> list[tuple[int, int, int]]:
    """Each cell's row, column and box, as indices into one list of 3 × size units."""
    side = math.isqrt(size)
    return [
        (row, size + column, 2 * size + row // side * side + column // side)
        for row in range(size)
        for column in range(size)
    ]


class _Board:
    """Digit d is the bit 1 << d, and each row, column and box has a mask of its unused digits."""

    def __init__(self, size: int) -> None:
        self.units = units_of_cells(size)
        self.cells = [0] * size**2
        self.free = [2 ** (size + 1) - 2] * (3 * size)

    def toggle(self, cell: int, bit: int) -> None:
        """Write a digit, or erase it."""
        self.cells[cell] ^= bit
        for unit in self.units[cell]:
            self.free[unit] ^= bit

    def options(self, cell: int) -> int:
        row, column, box = self.units[cell]
        return self.free[row] & self.free[column] & self.free[box]

    def fill(self, rng: random.Random, cell: int = 0) -> bool:
        """Complete the grid from `cell` on, at random."""
        if cell == len(self.cells):
            return True
        bits = list(_bits(self.options(cell)))
        while bits:
            bit = bits.pop(int(rng.random() * len(bits)))
            self.toggle(cell, bit)
            if self.fill(rng, cell + 1):
                return True
            self.toggle(cell, bit)
        return False

    def is_solvable(self, cell: int, options: int, others: list[int]) -> bool:
        """Whether one of these digits in `cell` leaves the other empty cells a solution."""
        for bit in _bits(options):
            if not others:
                return True
            self.toggle(cell, bit)
            tightest = min(others, key=lambda other: self.options(other).bit_count())
            rest = [other for other in others if other != tightest]
            found = self.is_solvable(tightest, self.options(tightest), rest)
            self.toggle(cell, bit)
            if found:
                return True
        return False

    def erase(self, blanks: int, rng: random.Random) -> bool:
        """Erase `blanks` cells at random while the solution stays unique. False if that fails."""
        emptied: list[int] = []
        for cell in sorted(range(len(self.cells)), key=lambda _: rng.random()):
            bit = self.cells[cell]
            self.toggle(cell, bit)
            if self.is_solvable(cell, self.options(cell) ^ bit, emptied):
                self.toggle(cell, bit)
            else:
                emptied.append(cell)
            if len(emptied) == blanks:
                return True
        return False

    def __str__(self) -> str:
        return "".join([str(bit.bit_length() - 1) if bit else BLANK for bit in self.cells])


@cache
def _bits(mask: int) -> tuple[int, ...]:
    return tuple(1 << digit for digit in range(mask.bit_length()) if mask >> digit & 1)


def is_held_out(solution: str) -> bool:
    return derive_seed("sudoku", solution) % HELD_OUT_ONE_IN == 0


def make_puzzle(size: int, blanks: int, held_out: bool, seed: int) -> tuple[str, str]:
    """A puzzle and its only solution."""
    rng = random.Random(seed)  # of its methods, only random() is the same in every Python
    while True:
        board = _Board(size)
        board.fill(rng)
        solution = str(board)
        if is_held_out(solution) == held_out and board.erase(blanks, rng):
            return str(board), solution


class Sudoku(Examples):
    """Each draw is a new puzzle. The held-out ones are the same for every seed."""

    def __init__(self, config: SudokuConfig, seed: int) -> None:
        self.size, self.blanks, self.seed = config.size, config.blanks or config.size**2 // 2, seed
        self.tokenizer, self.stop = ByteTokenizer(), config.stop_text
        self.longest_prompt = self.longest_completion = self.size**2 + 1
        self.longest_pair = 2 * self.longest_prompt
        self.validation_rows = config.validation_rows(self.longest_prompt)
        # Two of its puzzles, which change if the generator does.
        puzzles = self.val_example(0).prompt, self.val_example(1).prompt
        self.fingerprint = f"{derive_seed(*puzzles):016x}"

    def train_example(self, draw: int) -> Example:
        return _example(self.size, self.blanks, False, derive_seed("puzzle", self.seed, draw))

    def val_example(self, index: int) -> Example:
        return _cached_example(self.size, self.blanks, True, derive_seed("held-out puzzle", index))


def _example(size: int, blanks: int, held_out: bool, seed: int) -> Example:
    puzzle, solution = make_puzzle(size, blanks, held_out, seed)
    record = {"prompt": puzzle + END, "completion": solution}
    tokens = ByteTokenizer().encode([puzzle + END, solution + "\n"])
    return Example(puzzle + END, solution, record, *tokens)


_cached_example = lru_cache(2**16)(_example)


def size_of(prompt: str) -> int | None:
    """4 or 9, if `prompt` starts with such a puzzle and an `=`."""
    puzzle, end, _ = prompt.partition(END)
    size = {16: 4, 81: 9}.get(len(puzzle))
    return size if size and end and set(puzzle) <= set(BLANK + "123456789"[:size]) else None


def rules_kept(prompt: str, answer: str) -> float:
    """The share of the rules that `answer` keeps. It is 1 for a solution and for nothing else.

    The rules: each row, column and box has each digit, each clue is kept, and the length is right.
    """
    size = size_of(prompt)
    assert size is not None
    answer, digits = answer.strip(), "123456789"[:size]
    cells = zip(units_of_cells(size), answer, strict=False)
    present = {(unit, digit) for units, digit in cells if digit in digits for unit in units}
    clues = [(at, clue) for at, clue in enumerate(prompt[: size**2]) if clue != BLANK]
    stay = sum(answer[at : at + 1] == clue for at, clue in clues)
    return (len(present) + stay + (len(answer) == size**2)) / (3 * size**2 + len(clues) + 1)


def build_sudoku(config: Config, source: StoredModel | None) -> ExampleDataset:
    return as_dataset(Sudoku(cast(SudokuConfig, config.data), config.seed), config)
