"""Estimates how long a run has left."""

from collections import deque

_LEAST_SECONDS = 1  # a rate from less time is too noisy to show, until half of the run is done


class TimeLeft:
    """Counts steps and validations apart, so that the estimate does not jump at a validation."""

    def __init__(self, first_step: int, last_step: int, val_every: int | None) -> None:
        self._first_step, self._last_step, self._val_every = first_step, last_step, val_every
        self._marks = deque[tuple[int, float]]()  # steps, and their times without validations
        self._validating, self._last_validation = 0.0, 0.0

    def validated(self, seconds: float) -> None:
        self._validating += seconds
        self._last_validation = seconds

    def seconds(self, step: int, now: float) -> float | None:
        """From the later half of this launch, since early steps compile and fill caches."""
        marks, now = self._marks, now - self._validating
        marks.append((step, now))
        while len(marks) > 2 and marks[1][0] <= (self._first_step + step) / 2:
            marks.popleft()
        since, then = marks[0]
        left = self._last_step - step
        is_early = now - then < _LEAST_SECONDS and left > step - self._first_step
        if step == since or left <= 0 or is_early:
            return None
        every = self._val_every or self._last_step
        validations = (self._last_step - 1) // every - step // every + 1
        return (now - then) / (step - since) * left + validations * self._last_validation
