import json

import pytest
import torch

import dragon_exp
from dragon_exp.models.build import build_model
from tests.models.hf.support import (
    TEMPLATE,
    assert_equals_plain_loop,
    fine_tuning,
    load_reference,
    train,
)
from tests.support import assert_identical, assert_same_result


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", ["q_proj", "up_proj"]), pytest.param("gpt2", [], marks=pytest.mark.slow)],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_equals_a_plain_loop_over_pefts_model(lab, kind, targets, request):
    import peft

    folder = request.getfixturevalue(kind)
    keys = ["model.lora.rank=2", "model.lora.alpha=6", f"model.lora.targets={','.join(targets)}"]
    run = train(lab, *fine_tuning(folder), *keys)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets or None)
    reference = peft.get_peft_model(load_reference(folder), config).eval()
    start = build_model(dragon_exp.load(run.path).config.model, 300, 0).state_dict()
    factors = {name: x for name, x in start.items() if "lora_A" in name}
    assert not reference.base_model.model.load_state_dict(factors, strict=False).unexpected_keys
    assert_equals_plain_loop(run, reference)


def test_a_run_adds_keeps_or_merges_the_adapters_of_its_source(lab, llama):
    run = train(lab, *fine_tuning(llama), name="0")
    stages = [
        (["model.lora.rank=2", "model.lora.targets=all-linear", "optimizer=muon"], 2 * 7),
        ([], 2 * 7),
        (["model.lora.rank=3", "model.lora.targets=v_proj"], 2),
        (["model.lora.rank=null", "model.lora.targets=[]"], 0),
    ]
    for index, (keys, adapters) in enumerate(stages, start=1):
        before = run.series("val/loss")
        assert before[4] != pytest.approx(before[0], rel=1e-4)
        run = train(lab, f"run.init_from={run.path}", *keys, name=str(index))
        assert run.series("val/loss")[0] == pytest.approx(before[4], rel=1e-6)
        assert sum("lora_A" in name for name in run.tensors()) == adapters


@pytest.mark.slow
def test_only_adapters_and_the_named_modules_train(lab, llama, capsys):
    keys = [*fine_tuning(llama), "model.lora.rank=2", f"data.chat_template=<|new|>{TEMPLATE}"]
    run = train(lab, *keys, "model.lora.also_train=[embed,lm_head,norm]")
    assert "freezes their embeddings" not in str(capsys.readouterr())
    before = load_reference(llama).state_dict()
    after = {k.replace(".base_layer", ""): x for k, x in run.tensors().items()}
    changed = {name for name, x in before.items() if not x.float().equal(after[name])}
    assert changed == {"model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"}
    train(lab, *keys, "trainer.max_steps=1", name="frozen")
    assert "freezes their embeddings" in str(capsys.readouterr())


def test_checkpoints_share_the_base_model_across_a_resume(lab, llama):
    keys = [
        *fine_tuning(llama),
        "model.lora.rank=1",
        "checkpoint.every=1",
        "checkpoint.keep_last=9",
    ]
    train(lab, *keys, "trainer.stop_at=2")
    run = train(lab, *keys)
    assert_identical(run, train(lab, *keys, name="whole"))
    files = [path.stat() for path in run.path.glob("checkpoints/step-*/frozen.safetensors")]
    assert len(files) == 4 and len({each.st_ino for each in files}) == 1
    values = sum(p.numel() for p in load_reference(llama).parameters())  # the tied ones count once
    assert 4 * values < files[0].st_size < 4 * values + 4096
    assert (run.path / "checkpoints/last/model.safetensors").stat().st_size < 2048


def test_lora_on_conversations_under_fsdp_with_sharded_checkpoints(lab, llama):
    chats = lab.folder / "chats.jsonl"
    turns = [{"role": "user", "content": "the dragon"}, {"role": "assistant", "content": "fires"}]
    chats.write_text(f"{json.dumps({'messages': turns})}\n" * 40)
    keys = [*fine_tuning(llama), "model.lora.rank=2", f"data.path={chats}", "checkpoint.every=2"]
    keys += ["model.lora.also_train=embed", "groups.embed.freeze_until=1"]  # it is tied to the head
    sharded = ["parallel=fsdp", "checkpoint.format=sharded", "memory.recompute_every=1"]
    first = train(lab, *keys, *sharded, "trainer.stop_at=3")
    files = [path.stat() for path in first.path.glob("checkpoints/step-*/frozen-*")]
    assert len(files) == 4 and len({each.st_ino for each in files}) == 2
    run, reference = train(lab, *keys), train(lab, *keys, name="one")
    assert run.series("train/loss") == pytest.approx(reference.series("train/loss"), rel=1e-4)
    torch.testing.assert_close(run.tensors(), reference.tensors(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["parallel=ddp", "parallel=deepspeed_zero parallel.zero_stage=3"]
)
def test_lora_is_the_same_on_other_layouts(lab, llama, layout):
    keys = [*fine_tuning(llama), "model.lora.rank=2"]
    run, reference = train(lab, *keys, *layout.split()), train(lab, *keys, name="one")
    assert_same_result(run, reference)
    torch.testing.assert_close(run.tensors(), reference.tensors(), rtol=1e-3, atol=1e-4)
