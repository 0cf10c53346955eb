"""The buckets of a captured DDP step, against torch's DDP."""

import pytest

from dragon_exp import RunError
from tests.support import assert_same_result

OWN = ["model=custom", "model._target_=tests.own_code.Normalized"]
DDP = [*OWN, "parallel=ddp", "data.micro_batch_size=2", "parallel.bucket_cap_mb=0.0001"]


def test_buffers_and_gradients_of_earlier_passes_are_treated_as_torch_does(lab):
    run, torchs = lab.train(*DDP, "trainer.capture=true"), lab.train(*DDP, name="torch")
    assert_same_result(run, torchs)
    assert run.tensors()["late"].allclose(torchs.tensors()["late"], rtol=1e-4)


def test_a_gradient_that_arrives_twice_is_refused(lab):
    with pytest.raises(RunError, match="use_reentrant=False"):
        lab.train(*DDP, "+model.reentrant=true", "trainer.capture=true")
