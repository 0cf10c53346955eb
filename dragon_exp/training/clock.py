"""The time that training steps take, without validation, checkpoints and samples."""

import time

import torch

from dragon_exp.hardware.devices import wait_for


class StepClock:
    """Pausing waits for the device, so the clock keeps running from one step to the next."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds = 0.0  # over the whole run
        self._since: float | None = None

    def start(self) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    def pause(self) -> None:
        """Stop until the next step starts."""
        if self._since is not None:
            wait_for(self.device)
            self.seconds += time.perf_counter() - self._since
            self._since = None
