"""A checkpoint's tensors: safetensors (`full`) or torch.distributed.checkpoint (`sharded`).

A key is `part/name`, where the part is `model`, `optimizer` or `extra`. If `model` has averaged
weights, the part `training` has those that train. Weights in the files that `frozen.py` writes
belong to both.
"""

import io
import json
import pickle
import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dragon_exp.config.schema import ModelConfig
from dragon_exp.errors import UsageError
from dragon_exp.models.build import Weights
from dragon_exp.models.dragon.bdh import read_state_dict
from dragon_exp.models.dragon.lowbit.packing import unpack_weights
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.runs.checkpoints import FROZEN
from dragon_exp.runs.stored import HF_PREFIX, HF_WEIGHTS, StoredModel

PARTS = ("model", "training", "optimizer", "extra")
TIED = "tied"  # in the header of a file of frozen weights: the other names that some of them have
_METADATA = ".metadata"

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


def save_tensors(
    tensors: dict[str, Tensor], path: Path, header: dict[str, str] | None = None
) -> None:
    """Save with a new file's usual permissions. safetensors would let only the owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, header)
    path.chmod(mode)


def write_full(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for part in PARTS:
        if chosen := {name: tensors[f"{part}/{name}"] for name in _names(tensors, part)}:
            save_tensors(chosen, folder / f"{part}.safetensors")


def write_sharded(folder: Path, tensors: Mapping[str, Tensor], group: Any) -> None:
    """Collective over `group`. When it returns on rank 0, every rank's file is complete."""
    # The tensors are on the host already, and copying ahead would open cuda:0 on every rank.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    chosen = {key: x for key, x in tensors.items() if key.partition("/")[0] in PARTS}
    dcp.save(chosen, storage_writer=writer, process_group=group, no_dist=group is None)


class Reader:
    """Reads whole tensors from either format, in one process, without running pickled code."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards = _ShardReader(folder) if (folder / _METADATA).exists() else None

    def shapes(self, part: str) -> dict[str, torch.Size]:
        """Each tensor's shape by its name, without reading the tensor."""
        own = self._own_shapes(part)
        if not own or part not in ("model", "training"):
            return own
        return {name: shape for name, (*_, shape) in self._frozen.items()} | own

    @cached_property
    def _frozen(self) -> dict[str, tuple[Path, str, torch.Size]]:
        """Each frozen weight's file, its key in that file, and its shape."""
        found = {}
        for path in self.folder.glob(FROZEN):
            with safe_open(path, "pt") as file:
                keys = file.keys()
                names = {key: key for key in keys} | json.loads(file.metadata()[TIED])
                for name, key in names.items():
                    found[name] = path, key, torch.Size(file.get_slice(key).get_shape())
        return found

    @cached_property
    def _averaged(self) -> set[str]:
        """Frozen weights that `model` has too, since their average differs from them."""
        return self._frozen.keys() & self._own_shapes("model").keys()

    def _own_shapes(self, part: str) -> dict[str, torch.Size]:
        if self.shards:
            index: Any = self.shards.metadata.state_dict_metadata
            return {name: index[f"{part}/{name}"].size for name in _names(index, part)}
        if not (self.folder / f"{part}.safetensors").exists():
            return {}
        with safe_open(self.folder / f"{part}.safetensors", "pt") as file:
            names = file.keys()
            return {name: torch.Size(file.get_slice(name).get_shape()) for name in names}

    def read(self, part: str, name: str) -> Tensor:
        is_frozen = part in ("model", "training") and name in self._frozen
        if is_frozen and not (part == "model" and name in self._averaged):
            return _read_tensor(*self._frozen[name][:2])
        if not self.shards:
            return _read_tensor(self.folder / f"{part}.safetensors", name)
        about: Any = self.shards.metadata.state_dict_metadata[f"{part}/{name}"]
        tensor = torch.empty(about.size, dtype=about.properties.dtype)
        dcp.load({f"{part}/{name}": tensor}, storage_reader=self.shards, no_dist=True)
        return tensor

    def read_all(self, part: str) -> dict[str, Tensor]:
        return {name: self.read(part, name) for name in self.shapes(part)}


def _read_tensor(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()  # a clone outlives the file


def read_weights(
    stored: StoredModel, into: ModelConfig | None = None, resuming: bool = False
) -> Weights:
    """The state dict, unpacked for the model `into`, which by default is the stored one.

    A run that is `resuming` gets the weights that it trained, and not their average.
    """
    path = stored.path
    if stored.weights is not None:
        return Weights.of(path, stored.weights)
    if stored.kind == "checkpoint":
        reader = Reader(path)
        part = "training" if resuming and reader.shapes("training") else "model"
        return Weights(path, reader.shapes(part), partial(reader.read, part))
    if stored.kind == "bdh":
        return Weights.of(path, read_state_dict(path))
    if stored.kind == "hf":
        return Weights.of(path, _read_hf_folder(stored))
    if stored.kind == "onnx":
        raise UsageError(
            f"{path} is an ONNX file, which only `generate --backend onnx` or `webgpu` can use. "
            "Pass one of those, or name the run or another export."
        )
    return Weights.of(path, unpack_weights(stored.config.model, load_file(path), path, into))


def _read_hf_folder(stored: StoredModel) -> dict[str, Tensor]:
    if isinstance(keys := stored.config.model, HfConfig):
        keys.require_extra()
        from dragon_exp.models.hf.pretrained import read_exported

        return read_exported(keys, stored.path, stored.vocab_size)
    try:
        tensors = load_file(stored.path / HF_WEIGHTS)
    except (OSError, SafetensorError):
        raise UsageError(f"{stored.path / HF_WEIGHTS} is missing or damaged. Restore it.") from None
    return {name.removeprefix(HF_PREFIX): x for name, x in tensors.items()}


def _names(keys: Mapping[str, Any], part: str) -> list[str]:
    return sorted(key.removeprefix(f"{part}/") for key in keys if key.startswith(f"{part}/"))


class _MetadataUnpickler(pickle.Unpickler):
    """torch pickles its index of shards. This builds the index's records and nothing else."""

    RECORDS = frozenset(
        [
            *(
                ("torch.distributed.checkpoint.metadata", name)
                for name in (
                    "ChunkStorageMetadata",
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
            ("torch", "Size"),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return lambda *_: None  # the folder that it was written to, which we do not need
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in self.RECORDS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


class _ShardReader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    @cached_property
    def metadata(self) -> dcp.Metadata:
        file = Path(self.path) / _METADATA
        try:
            return _MetadataUnpickler(io.BytesIO(file.read_bytes())).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise UsageError(f"{file} is not a plain index of tensors: {error}.") from None
