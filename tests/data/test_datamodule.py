"""A LightningDataModule's data sets and collate_fn, in the run's order."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader

import dragon_exp
from dragon_exp import RunError, UsageError
from dragon_exp.data.build import build_dataset
from dragon_exp.launch.check_config import check_config
from tests.data.test_own_data import Stream
from tests.own_code import fault
from tests.parallel.nodes import train_on_nodes
from tests.support import Run, assert_same_result

TEN, THREE = list(range(10)), [100, 101, 102]
CURRENT = None  # the DataModule that `current` returns


def current():
    return CURRENT


def dataset_of(datamodule, *overrides):
    globals()["CURRENT"] = datamodule
    own = ["data=custom", f"data._target_={__name__}.current", "data.batch_size=5", *overrides]
    return build_dataset(check_config(dragon_exp.compose(own)))


def with_loaders(train, val=None, base=lightning.LightningDataModule, **methods):
    methods["train_dataloader"] = lambda self: train
    methods |= {"val_dataloader": lambda self: val} if val else {}
    return type("Own", (base,), methods)()


def epoch(dataset, number=0):
    steps = dataset.training_rows // 5
    batches = (dataset.batch(number * steps + step, range(5)) for step in range(steps))
    return [int(item) for batch in batches for item in batch]


@pytest.mark.parametrize("package", [lightning, pytorch_lightning], ids=lambda each: each.__name__)
def test_each_set_is_read_whole_with_its_own_collate_fn(package):
    train = DataLoader(TEN, 3, shuffle=True, collate_fn=lambda items: [-x for x in items])
    val = DataLoader(THREE, 2, drop_last=True, collate_fn=tuple)
    dataset = dataset_of(with_loaders(train, [val], package.LightningDataModule))
    assert sorted(epoch(dataset)) == sorted(epoch(dataset, 1)) == list(range(-9, 1))
    assert epoch(dataset) != epoch(dataset, 1)
    assert dataset.validation_batch(range(dataset.validation_rows)) == (100, 101, 102)
    assert "data.batch_size=5 rows, not the DataLoader's 3" in dataset.summary_line()


def test_from_datasets_without_a_validation_set_holds_out_the_end():
    datamodule = lightning.LightningDataModule.from_datasets(data.Subset(TEN, TEN))
    dataset = dataset_of(datamodule, "data.val_fraction=0.5")
    assert sorted(epoch(dataset)) == TEN[:5]
    assert dataset.validation_batch(range(5)).tolist() == TEN[5:]


def test_samplers_that_split_one_data_set_are_followed():
    train, val = (
        DataLoader(TEN, sampler=data.SubsetRandomSampler(np.arange(start, 10, 2)))
        for start in (0, 1)
    )
    dataset = dataset_of(with_loaders(train, val))
    assert sorted(epoch(dataset)) == TEN[::2]
    assert dataset.validation_batch(range(5)).tolist() == TEN[1::2]


@dataclass
class Record:
    value: object


@pytest.mark.parametrize(
    "item",
    [
        lambda x: torch.full((3,), x, dtype=torch.bfloat16),
        lambda x: np.where(np.arange(5000) == 2500, x, 0),  # its repr leaves the middle out
        lambda x: Image.new("L", (2, 2), x),
        lambda x: {"text": str(x), "handle": object()},
        lambda x: Record([torch.tensor(x), np.array([None, "a"])]),
    ],
)
def test_the_fingerprint_follows_the_values_in_an_item(item):
    def fingerprint(x, y):
        loaders = (DataLoader([item(0), item(each)], collate_fn=list) for each in (x, y))
        return dataset_of(with_loaders(*loaders)).fingerprint

    assert fingerprint(1, 1) == fingerprint(1, 1)
    assert len({fingerprint(1, 1), fingerprint(2, 1), fingerprint(1, 2)}) == 3


@pytest.mark.parametrize(
    ("train", "more", "message"),
    [
        (DataLoader(Stream()), {}, "iterable data set"),
        ([DataLoader(TEN)] * 2, {}, "one torch DataLoader, not a list"),
        (DataLoader(TEN), {"val": {"a": DataLoader(TEN)}}, "val_dataloader .* not a dict"),
        (DataLoader(TEN), {"val": [DataLoader([])]}, "val_dataloader .* has no items"),
        (DataLoader(TEN, batch_size=None), {}, "makes its own batches"),
        (DataLoader(TEN, batch_sampler=[[0, 1]]), {}, "makes its own batches"),
        (DataLoader(TEN, sampler=data.WeightedRandomSampler(TEN, 9)), {}, "WeightedRandomSampler"),
        (DataLoader(TEN, sampler=data.RandomSampler(TEN, num_samples=4)), {}, "a RandomSampler"),
        (DataLoader(TEN), {"state_dict": lambda self: {"at": 3}}, "has a state_dict"),
        (DataLoader(TEN), {"on_after_batch_transfer": lambda *_: 0}, "only task=module calls"),
    ],
)
def test_what_the_order_cannot_follow_is_refused(train, more, message):
    with pytest.raises(UsageError, match=message):
        dataset_of(with_loaders(train, **more))


def test_a_fraction_beside_a_validation_set_is_refused():
    with pytest.raises(UsageError, match=r"Remove data\.val_fraction"):
        dataset_of(with_loaders(DataLoader(TEN), DataLoader(THREE)), "data.val_fraction=0.5")


def pad(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return tokens[:, :-1].clamp(min=0), tokens[:, 1:]


class Sequences(lightning.LightningDataModule):
    """Rows of unequal length, which `prepare_data` writes. It notes each hook in a file."""

    vocab_size = 12

    def __init__(self, folder, batch_size, num_workers=0):
        super().__init__()
        self.save_hyperparameters()
        self.file = Path(folder) / "rows.pt"

    def note(self, hook):
        with self.file.with_name("hooks").open("a") as file:
            print(hook, os.getpid(), file=file)

    def prepare_data(self):
        self.note("prepare_data")
        if not self.file.exists():
            torch.save([torch.randint(12, (3 + row % 5,)) for row in range(45)], self.file)

    def setup(self, stage):
        self.note(f"setup-{stage}")
        self.sets = data.random_split(torch.load(self.file), [40, 5])

    def train_dataloader(self):
        workers = {"num_workers": self.hparams.num_workers, "worker_init_fn": self.start_worker}
        return DataLoader(self.sets[0], self.hparams.batch_size, True, collate_fn=pad, **workers)

    def start_worker(self, index):
        self.note("worker")

    def val_dataloader(self):
        return DataLoader(self.sets[1], collate_fn=pad)

    def teardown(self, stage):
        self.note(f"teardown-{stage}")

    def on_exception(self, exception):
        self.note(type(exception).__name__)


def sequences(lab, *more):
    return [
        "data=custom",
        f"data._target_={__name__}.Sequences",
        f"+data.folder={lab.folder}",
        *more,
    ]


def hooks(lab):
    """How often each hook was called since the last look."""
    lines = (lab.folder / "hooks").read_text().splitlines()
    (lab.folder / "hooks").unlink()
    return Counter(line.split()[0] for line in lines)


def test_a_dragon_trains_on_one_under_any_layout(lab):
    own = sequences(lab, "+data.num_workers=1", "trainer.max_steps=6", "trainer.val_every=0")
    whole = lab.train(*own, "data.workers=0", name="whole")
    assert hooks(lab) == {"prepare_data": 2, "setup-fit": 2, "teardown-fit": 1}
    lab.train(*own, "parallel=fsdp", "data.micro_batch_size=2", "trainer.stop_at=3")
    assert hooks(lab) == {"prepare_data": 1, "setup-fit": 3, "teardown-fit": 2, "worker": 4}
    assert_same_result(lab.train(*own), whole)


def test_it_hears_of_a_failure(lab):
    with pytest.raises(RunError):
        lab.train(*sequences(lab, *fault("raise", 1)))
    assert hooks(lab) == {"prepare_data": 2, "setup-fit": 2, "ZeroDivisionError": 1}


@pytest.mark.slow
def test_each_node_prepares_the_data_once(lab):
    own = sequences(lab, "trainer.max_steps=4")
    train_on_nodes(lab.folder, 2, [lab.overrides(*own, "parallel=ddp")])
    assert hooks(lab)["prepare_data"] == 2
    assert_same_result(Run(lab.folder / "run"), lab.train(*own, name="whole"))
