import json
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

import dragon_exp
from dragon_exp.models.build import build_model
from dragon_exp.models.config import GptConfig
from dragon_exp.models.dragon.config import DragonConfig
from dragon_exp.runs.rows import read_rows


def test_tensorboard_has_each_row_once_after_a_resume(lab):
    more = ["logger=tensorboard", "callbacks=default", "callbacks.samples.tokens=3"]
    lab.train(*more, "trainer.stop_at=5", "parallel=ddp")
    run = lab.train(*more)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert losses == [(s, pytest.approx(x)) for s, x in run.series("train/loss").items()]
    assert [event.step for event in events.Tensors("sample/text_summary")] == [5, 12]


def test_the_profile_preset_writes_a_trace(lab):
    run = lab.train("debug=profile")
    names = [
        event.get("name", "")
        for event in json.loads((run.path / "trace-rank0.json").read_text())["traceEvents"]
    ]
    assert names.count("Optimizer.step#AdamW.step") == 5


def test_rates_agree_with_each_other(shared_lab):
    row = shared_lab.reference().rows[-1]
    assert row["perf/tokens_per_second"] * row["perf/step_seconds"] == pytest.approx(8 * 16)
    assert row["train/tokens"] == 12 * 8 * 16 and row["perf/peak_memory_mb"] > 100


def test_flops_of_the_authors_model_are_twenty_tera_a_step():
    model = DragonConfig(n_layer=6, n_embd=256, n_head=4, n_neurons=32768)
    assert model.flops_per_token(256, 512) * 32 * 512 == pytest.approx(20e12, rel=0.01)


@pytest.mark.parametrize("config", [DragonConfig(executor="dense"), GptConfig()])
def test_flops_agree_with_torchs_count_where_attention_is_small(config):
    with FlopCounterMode(display=False) as counter:
        build_model(config, 256, 0)(torch.zeros(1, 2, dtype=torch.long)).sum().backward()
    assert config.flops_per_token(256, 2) * 2 == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_samples_follow_their_prompt_and_temperature(lab):
    cold = {"prompt": "dragon", "temperature": 0}
    kinds = {"cold": cold, "hot": cold | {"temperature": 5}, "other": cold | {"prompt": "é"}}
    run = lab.train(
        *(
            f"callbacks.{name}.{key}={value}"
            for name, keys in kinds.items()
            for key, value in {"name": "samples", "tokens": 12, **keys}.items()
        )
    )
    cold, hot, other = (row["text"] for row in read_rows(run.path / "samples.jsonl"))
    greedy = partial(dragon_exp.load(run.path).generate, tokens=12, temperature=0, window=16)
    assert (cold, other) == (greedy("dragon"), greedy("é")) and hot != cold
