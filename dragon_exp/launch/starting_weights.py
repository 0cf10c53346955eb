"""Find the weights that a run starts from. Imports torch only to read a BDH state dict."""

from dragon_exp.config.paths import user_path
from dragon_exp.config.schema import Config
from dragon_exp.errors import errors_prefixed
from dragon_exp.launch.fork import find_parent
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.runs.checkpoints import Checkpoint, newest_intact
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.stored import StoredModel, find_stored, is_torch_file


def find_start(config: Config, folder: RunFolder) -> tuple[Checkpoint | None, StoredModel | None]:
    """The checkpoint to continue from and its weights. Without one, `find_source`."""
    if checkpoint := newest_intact(folder.checkpoints):
        return checkpoint, StoredModel.of(checkpoint)
    return None, find_source(config)


def find_source(config: Config) -> StoredModel | None:
    """The run, checkpoint, export or BDH file that run.init_from or fork_from names, if any."""
    if config.run.fork_from is not None:
        return find_parent(config)
    if config.run.init_from is None:
        return None
    path = user_path(config.run.init_from, "run.init_from").resolve()
    if not is_torch_file(path):
        with errors_prefixed("run.init_from"):
            return find_stored(config.run.init_from)
    from dragon_exp.models.dragon import bdh

    weights = bdh.read_state_dict(path)
    described = Config(model=DragonConfig(**bdh.sizes(weights), dropout=bdh.DROPOUT))
    return StoredModel(path, "bdh", described, 0, len(weights["embed.weight"]), None, None)
