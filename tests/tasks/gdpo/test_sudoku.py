from itertools import permutations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragon_exp.tasks.gdpo.config import MOST_BLANKS, SudokuConfig
from dragon_exp.tasks.gdpo.sudoku import Sudoku, is_held_out, rules_kept


def units(size):
    side = int(size**0.5)
    rows = [[row * size + column for column in range(size)] for row in range(size)]
    corners = product(range(0, size, side), repeat=2)
    boxes = [[rows[r + i][c + j] for i in range(side) for j in range(side)] for r, c in corners]
    return [*rows, *zip(*rows, strict=True), *boxes]


def is_valid(grid, size):
    return all(
        sorted(grid[cell] for cell in unit) == list("123456789"[:size]) for unit in UNITS[size]
    )


UNITS = {4: units(4), 9: units(9)}
_ROWS = ["".join(row) for row in permutations("1234")]
_BANDS = [a + b for a in _ROWS for b in _ROWS if len({*a[:2], *b[:2]}) == 4]
GRIDS = [a + b for a in _BANDS for b in _BANDS if is_valid(a + b, 4)]


def fits(prompt, grid):
    return all(clue in (".", digit) for clue, digit in zip(prompt[:-1], grid, strict=True))


def count_solutions(puzzle):
    """Of a 9×9 puzzle, by a plain search."""
    options = {
        cell: set("123456789") - {puzzle[at] for unit in UNITS[9] if cell in unit for at in unit}
        for cell in range(81)
        if puzzle[cell] == "."
    }
    if not options:
        return 1
    cell = min(options, key=lambda cell: len(options[cell]))
    return sum(count_solutions(puzzle[:cell] + d + puzzle[cell + 1 :]) for d in options[cell])


@given(st.integers(1, MOST_BLANKS[4]), st.integers(0, 99), st.integers(0, 2**40))
def test_a_small_puzzle_has_its_blanks_and_one_solution(blanks, seed, draw):
    sudoku = Sudoku(SudokuConfig(blanks=blanks), seed)
    for example in (sudoku.train_example(draw), sudoku.val_example(draw)):
        assert example.prompt.count(".") == blanks
        assert [grid for grid in GRIDS if fits(example.prompt, grid)] == [example.completion]


@pytest.mark.parametrize(("blanks", "count"), [(None, 40), (MOST_BLANKS[9],) * 2])
def test_a_large_puzzle_has_its_blanks_and_one_solution(blanks, count):
    example = Sudoku(SudokuConfig(size=9, blanks=blanks), 0).train_example(5)
    assert example.prompt.count(".") == count
    assert is_valid(example.completion, 9) and fits(example.prompt, example.completion)
    assert count_solutions(example.prompt[:-1]) == 1
    assert rules_kept(example.prompt, example.completion) == 1


def test_the_288_grids_are_split_between_training_and_validation():
    held_out = {grid for grid in GRIDS if is_held_out(grid)}
    assert (len(GRIDS), len(held_out)) == (288, 33)
    sudokus = [Sudoku(SudokuConfig(blanks=1), seed) for seed in (0, 1)]
    trained = {sudoku.train_example(draw).completion for sudoku in sudokus for draw in range(1200)}
    assert trained == set(GRIDS) - held_out
    assert {sudokus[0].val_example(index).completion for index in range(256)} == held_out


def test_the_seed_changes_the_training_puzzles_alone():
    first, second = (Sudoku(SudokuConfig(), seed) for seed in (0, 1))
    assert first.fingerprint == second.fingerprint
    assert first.train_example(0).prompt != second.train_example(0).prompt
    # The documented figures, and the runs that users have stored, were made with these.
    assert first.train_example(0).prompt == "4...3.411..3.3.4="
    assert first.val_example(0).prompt == "...121...342.2.3="


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ("1234341221434321", 48 + 10 + 1),
        (" 1234341221434321\r", 48 + 10 + 1),
        ("1134341221434321", 45 + 10 + 1),  # a 2 is missing from a row, a column and a box
        ("2134342112434312", 48 + 5 + 1),  # a valid grid that drops the clues of 1 and 2
        ("12343412214343211", 48 + 10),
        ("1234", 12 + 2),
        ("5678é", 0),
        ("", 0),
    ],
)
def test_rules_are_counted(answer, kept):
    assert rules_kept("1.3.34.221..43.1=", answer) == kept / 59
