"""Users' datasets that are not map-style."""

import pytest
import torch

from dragon_exp import UsageError
from tests.support import assert_same_result


class Counting:
    """The `Dataset` contract itself: every row counts up from its own start."""

    vocab_size, validation_rows, fingerprint = 20, 5, "counting"

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def batch(self, step, rows):
        return self.validation_batch([step * self.batch_size + row for row in rows])

    def validation_batch(self, rows):
        tokens = (torch.tensor(rows)[:, None] + torch.arange(9)) % self.vocab_size
        return tokens[:, :-1], tokens[:, 1:]


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 100

    def __iter__(self):
        return iter(range(100))


def own(name):
    return ["data=custom", f"data._target_={__name__}.{name}"]


def test_batches_by_address_resume_in_other_micro_batches(lab):
    whole = lab.train(*own("Counting"), name="whole")
    lab.train(*own("Counting"), "trainer.stop_at=5")
    assert_same_result(lab.train(*own("Counting"), "data.micro_batch_size=2"), whole)
    assert whole.series("val/loss")[12] < whole.series("val/loss")[0]
    assert whole.read("spec.json")["data"]["fingerprint"] == "counting"


def test_a_stream_is_refused(lab):
    with pytest.raises(UsageError, match=r"neither a dragon_exp\.Dataset nor a map-style"):
        lab.train(*own("Stream"))
