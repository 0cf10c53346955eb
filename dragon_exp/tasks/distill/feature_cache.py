"""The teacher's features on disk. Each crop has one file, which ends in a checksum."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dragon_exp.errors import UsageError
from dragon_exp.runs.console import log
from dragon_exp.runs.files import replacing


class FeatureCache:
    """A crop is cached on first use. Files are written atomically, so ranks need no lock."""

    def __init__(self, folder: Path, shape: tuple[int, int]) -> None:
        self.folder, self.shape = folder, shape
        self._has_room = True
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"Cannot cache features: {error}. Set data.cache_dir, or task.features=live."
            ) from None

    def get(self, names: Sequence[str], compute: Callable[[list[int]], Tensor]) -> Tensor:
        """The named crops' features. `compute` gets the indices in `names` of the uncached ones."""
        found = {at: x for at, name in enumerate(names) if (x := self._read(name)) is not None}
        if missing := [at for at in range(len(names)) if at not in found]:
            for at, features in zip(missing, compute(missing).cpu(), strict=True):
                found[at] = features
                self._write(names[at], features)
        return torch.stack([found[at] for at in range(len(names))])

    def has(self, name: str) -> bool:
        return self._read(name) is not None

    def _read(self, name: str) -> Tensor | None:
        try:
            stored = np.fromfile(self.folder / name, "<f4")
            features = stored[:-1].reshape(self.shape)
        except (OSError, ValueError):  # absent, or cut short
            return None
        return torch.from_numpy(features) if stored[-1:].tobytes() == _checksum(features) else None

    def _write(self, name: str, features: Tensor) -> None:
        if not self._has_room:
            return
        try:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / name) as temporary:
                values = np.ascontiguousarray(features.numpy(), "<f4")
                temporary.write_bytes(values.tobytes() + _checksum(values))
        except OSError as error:
            self._has_room = False
            log.warning(f"No more features are cached, so the teacher runs live: {error}")


def _checksum(values: NDArray[np.float32]) -> bytes:
    return zlib.crc32(values.data).to_bytes(4, "little")
