"""`model=hf` against transformers itself, and on other layouts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import dragon_exp
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import build_model, meta_model, start_model
from dragon_exp.models.head import takes_head
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.models.hf.model import ISOLATING
from dragon_exp.parallel.fsdp import _separate_layers
from dragon_exp.tasks.lm.contexts import new_context
from dragon_exp.tasks.lm.generation import Sampling, generate
from dragon_exp.tasks.lm.task import LanguageModeling
from tests.models.hf.support import (
    SIZES,
    TEMPLATE,
    assert_equals_plain_loop,
    fine_tuning,
    load_reference,
    overrides,
    train,
)
from tests.support import assert_identical, assert_same_result

THAWING = ["groups.embed.freeze_until=2", "groups.mlp.match=*.mlp.*", "groups.mlp.freeze_from=3"]
SLOW = pytest.mark.slow


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_fine_tuning_equals_a_plain_loop_over_transformers_model(lab, kind, request):
    folder = request.getfixturevalue(kind)
    run = train(lab, *fine_tuning(folder))
    reference = load_reference(folder)
    assert_equals_plain_loop(run, reference)
    assert run.tensors().keys() == reference.state_dict().keys()
    tokenizer = dragon_exp.load(run.path).tokenizer
    assert (tokenizer.vocab_size, tokenizer.chat_template) == (300, TEMPLATE)


def test_a_run_resumes_and_opens_after_its_pretrained_model_is_gone(lab, llama, command):
    whole = train(lab, *fine_tuning(llama), name="whole")
    copy = shutil.copytree(llama, lab.folder / "copy")
    train(lab, *fine_tuning(copy), "trainer.stop_at=2")
    shutil.rmtree(copy)
    with pytest.raises(dragon_exp.UsageError, match=r"model.options.head_dim: null -> 'null'"):
        train(lab, *fine_tuning(copy), "model.options.head_dim=null")
    run = train(lab, *fine_tuning(copy))
    assert_identical(run, whole)
    file = command("export", run.path, "--out", lab.folder / "one.safetensors")["path"]
    loss = run.series("val/loss")[4]
    assert command("eval", file)["val/loss"] == pytest.approx(loss, rel=1e-5)
    assert command("generate", file, "--prompt=the", "--tokens=5", "--ignore-eos")["tokens"] == 5
    assert train(lab, f"run.init_from={file}", name="next").series("val/loss")[0] == loss


@SLOW
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=fsdp memory.recompute_every=1 data.micro_batch_size=2",
        "parallel=ddp memory.recompute_every=1",
        "parallel=hsdp parallel.devices=4 parallel.shard_size=2",
        "trainer.capture=true",
    ],
)
def test_layouts_give_the_same_result_with_tied_weights_and_freezing(lab, llama, layout):
    keys = [*fine_tuning(llama), *THAWING, "callbacks=default", "callbacks.samples.tokens=6"]
    run, reference = train(lab, *keys, *layout.split()), train(lab, *keys, name="one")
    assert_same_result(run, reference)
    assert run.read("samples.jsonl") == reference.read("samples.jsonl")
    weights = run.tensors()
    assert weights["lm_head.weight"].equal(weights["model.embed_tokens.weight"])


@SLOW
@pytest.mark.parametrize(
    "layout", ["parallel=fsdp optimizer=muon", "parallel=deepspeed_zero parallel.zero_stage=3"]
)
def test_a_model_from_scratch_is_the_same_on_other_layouts(lab, layout):
    parallel, *rest = layout.split()
    alike = ["model=llama_tiny", *(each for each in rest if each.startswith("optimizer"))]
    run, reference = train(lab, *alike, parallel, *rest), train(lab, *alike, name="one")
    assert_same_result(run, reference, muon=True)


def test_fsdp_gathers_a_layer_at_a_time_and_ranks_start_without_weights(lab, llama):
    config = check_config(dragon_exp.compose(overrides(lab, *fine_tuning(llama))))
    config.model.resolve(config)
    model, values = start_model(config.model, 300, 0)
    assert all(p.is_meta for p in model.parameters()) and values
    assert _separate_layers(model) == list(model.model.layers)


@SLOW
def test_plan_traces_the_step_and_sees_what_recomputation_saves(lab, llama, command):
    keys = overrides(lab, *fine_tuning(llama), "model.options.num_hidden_layers=4")
    plain, lean = (command("plan", *keys, f"memory.recompute_every={n}") for n in (0, 1))
    assert plain["parameters"] == 320 * 16 + 16 + 4 * (4 * 16 * 16 + 3 * 16 * 24 + 2 * 16)
    assert lean["peak_bytes"] < 0.8 * plain["peak_bytes"]


def test_plan_needs_no_weights(lab, gpt2, command):
    folder = shutil.copytree(gpt2, lab.folder / "copy")
    (folder / "model.safetensors").unlink()
    report = command("plan", *overrides(lab, *fine_tuning(folder), "model.options.n_layer=1"))
    assert report["traced"] and report["flops_per_token"] > 0


@pytest.mark.parametrize("size", ["tiny", "25m"])
def test_the_llamas_have_as_many_parameters_as_the_dragons(size):
    configs = (check_config(dragon_exp.compose([f"model={x}_{size}"])) for x in ("llama", "dragon"))
    llama, dragon = (sum(p.numel() for p in meta_model(x.model, 256).parameters()) for x in configs)
    assert llama == pytest.approx(dragon, rel=0.01)


def test_a_model_from_scratch_follows_its_seed_and_the_presets_of_groups(lab):
    run = train(lab, "model=llama_tiny", "freeze=layers", "model.options.num_hidden_layers=1")
    config, after = dragon_exp.load(run.path).config.model, run.tensors()
    before, other = (build_model(config, 256, seed).state_dict() for seed in (0, 1))
    changed = {name for name, x in before.items() if not x.equal(after[name])}
    assert changed == {"model.embed_tokens.weight", "lm_head.weight"}
    assert not before["lm_head.weight"].equal(other["lm_head.weight"])


@SLOW
def test_dropout_is_off_unless_an_option_sets_it(lab, gpt2):
    plain = train(lab, *fine_tuning(gpt2))
    keys = [*fine_tuning(gpt2), "model.options.resid_pdrop=0.3"]
    dropped = train(lab, *keys, name="dropped")
    assert dropped.series("val/loss")[0] == plain.series("val/loss")[0]
    assert dropped.series("train/loss")[1] != pytest.approx(plain.series("train/loss")[1], rel=1e-4)
    assert_same_result(train(lab, *keys, "memory.recompute_every=1", name="recomputed"), dropped)


def test_tokens_that_a_template_adds_start_from_the_mean(lab, gpt2):
    template = "".join(f"<|new{index}|>" for index in range(23)) + TEMPLATE
    keys = [f"data.chat_template={template}", "optimizer.lr=0", "trainer.max_steps=1"]
    grown = train(lab, *fine_tuning(gpt2), *keys).tensors()["transformer.wte.weight"]
    old = load_reference(gpt2).transformer.wte.weight
    torch.testing.assert_close(grown, torch.cat([old, old.mean(0).expand(3, -1)]))


@SLOW
def test_pretrained_buffers_are_loaded(lab, llama):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = shutil.copytree(llama, lab.folder / "copy")
    sizes = SIZES | {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "vocab_size": 300}
    config = AutoConfig.for_model("minimax_m2", **sizes, **experts, bos_token_id=0, eos_token_id=1)
    model = AutoModelForCausalLM.from_config(config)
    name = "model.layers.1.mlp.e_score_correction_bias"
    model.get_buffer(name).copy_(torch.tensor([0.5, -0.5]))
    model.save_pretrained(folder)
    run = train(lab, *fine_tuning(folder), "trainer.max_steps=1")
    assert run.tensors()[name].tolist() == [0.5, -0.5]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", SIZES | {"intermediate_size": 24}),
        ("gpt2", SIZES),
        (
            "mistral",
            SIZES | {"intermediate_size": 8, "num_key_value_heads": 1, "sliding_window": 5},
        ),
        ("mamba", {"num_hidden_layers": 2, "hidden_size": 16, "initializer_range": 0.5}),
        ("rwkv", {"num_hidden_layers": 2, "hidden_size": 16}),
    ],
)
def test_cached_generation_equals_whole_passes(kind, options):
    model, lengths = build_model(HfConfig(architecture=kind, options=options), 50, 0).eval(), []
    for matrix in (p for p in model.parameters() if p.ndim == 2 and p.abs().max() < 0.2):
        matrix.data *= 25
    tokens = torch.randint(50, (2, 11), generator=torch.Generator().manual_seed(0))
    embedding = model.causal_lm.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    kept = new_context(model, 2, tokens.device)
    list(generate(model, tokens[:, :4], 1, Sampling(), kept=kept))  # as an earlier turn of a chat
    written = torch.cat(list(generate(model, tokens, 12, Sampling(seed=3), kept=kept)), 1)
    assert kind == "rwkv" or sum(lengths) == 11 + 11  # each token is read once
    generator = torch.Generator().manual_seed(3)
    for _ in range(12):
        picked = Sampling().pick(model(tokens)[:, -1], torch.rand(2, 1, generator=generator))
        tokens = torch.cat([tokens, picked], 1)
    assert written.tolist() == tokens[:, 11:].tolist()


KNOWN_TYPES = ["llama", *(pytest.param(x, marks=SLOW) for x in ISOLATING if x != "llama")]


def tiny_model(kind):
    from transformers import CONFIG_MAPPING

    sizes = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 8, "sliding_window": 3}
    sizes |= {"moe_intermediate_size": 8, "num_experts": 8}
    known = vars(CONFIG_MAPPING[kind]())
    options = SIZES | {key: size for key, size in sizes.items() if known.get(key)}
    return build_model(HfConfig(architecture=kind, options=options), 50, 0)


@pytest.mark.parametrize("kind", KNOWN_TYPES)
def test_the_head_is_fused_with_the_loss_where_that_changes_nothing(kind):
    model, batch = tiny_model(kind), torch.arange(40).view(2, 2, 10)
    assert takes_head(model) == (kind not in ("gemma2", "granite", "phi"))
    fused, plain = (LanguageModeling(vocab_size=size).loss(model, batch)[0] for size in (2**20, 0))
    torch.testing.assert_close(fused, plain)
    weights = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (fused, plain)))


@pytest.mark.parametrize("kind", KNOWN_TYPES)
def test_isolated_documents_get_the_logits_that_they_would_alone(kind):
    model = tiny_model(kind)
    tokens, starts = torch.arange(20).view(2, 10), torch.zeros(2, 10, dtype=torch.bool)
    starts[0, [1, 6]] = True
    together = model(tokens, starts)
    alone = torch.cat([model(part) for part in tokens[:1].split([1, 5, 4], 1)], 1)
    torch.testing.assert_close(together, torch.cat([alone, model(tokens[1:])]))


@SLOW
def test_a_run_isolates_documents_with_recomputation_too(lab, llama):
    keys = [*fine_tuning(llama), "data.isolate_documents=true"]
    run = train(lab, *keys, "memory.recompute_every=1", "data.micro_batch_size=4")
    assert_same_result(run, train(lab, *keys, name="plain"))
    with pytest.raises(dragon_exp.UsageError, match="only these types"):
        sizes = "model.options={num_hidden_layers:1,hidden_size:8}"
        train(lab, "model=hf", "model.architecture=mamba", sizes, keys[-1], name="mamba")


def test_generation_keeps_to_the_models_tokens_and_positions(lab, gpt2):
    trained = dragon_exp.load(train(lab, *fine_tuning(gpt2), "trainer.max_steps=1").path)
    reference, prompt = trained.model.causal_lm, torch.tensor([trained.tokenizer.encode("the")])
    theirs = reference.generate(prompt, max_new_tokens=20, suppress_tokens=[*range(300, 320)])
    expected = trained.tokenizer.decode(theirs[0].tolist()).removesuffix("<|stop|>")
    assert "the" + trained.generate("the", 20, temperature=0) == expected
    assert trained.generate("", 5, seed=2) == trained.generate("<|start|>", 5, seed=2)
    head = trained.model.lm_head
    head.register_forward_hook(lambda *call: call[2] + 3 * (torch.arange(320) % 300 == 1))
    whole = trained.generate("the", 70, ignore_eos=True)  # it favours the end, and one unused token
    assert trained.generate("the", 70) == whole[: whole.index("<|stop|>")]
    with pytest.raises(dragon_exp.UsageError, match="positions for only 32"):
        trained.generate("the", window=33)


def _edit(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["transformer.ln_f.bias"]
    save_file({k: x.clone() for k, x in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.pretrained=null", "needs model.pretrained=NAME_OR_FOLDER"),
        ("model.architecture=llama", "are both set"),
        ("model.pretrained=./absent", "no such folder"),
        ("model.pretrained=null model.architecture=lama", "Did you mean llama"),
        ("model.pretrained=null model.architecture=bert", "read later tokens too"),
        (
            "model.pretrained=null model.architecture=mistral model.options.num_attention_heads=4",
            "multiple of num_key_value_heads (8)",
        ),
        ("model.options.n_layers=1", "Did you mean n_layer?"),
        ("model.options.n_layer=3", "its files lack transformer.h.2"),
        ("model.options.n_positions=64", "wpe.weight is [32, 16] in its files"),
        ("model.options.n_head=3", "Cannot build the model"),
        ("model.options.dtype=bfloat16", "trainer.precision"),
        ("model.options.vocab_size=400", "keeps its vocab_size"),
        ("model.options.attn_implementation=someone/kernel", "must be sdpa or"),
        ("model.lora.alpha=4", "needs model.lora.rank"),
        ("model.lora.rank=2 model.lora.targets=[c_attn,c_prj]", "Did you mean c_proj?"),
        ("model.lora.rank=2 model.lora.targets=[lm_head]", "are tied"),
        ("model.remote_code=true", "--trust-code"),
        ("data.seq_len=33", "positions for only 32"),
        ("memory.recompute_every=2", "one by one"),
        ("parallel=tensor", "does not split a transformers model"),
        ("task=lm_stream", "state"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a JSON object"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "Cannot load model.pre"),
        (lambda folder: _edit(folder, model_type="t5"), "no causal language model of type t5"),
        (lambda folder: _edit(folder, quantization_config={"bits": 4}), "is quantized"),
        (_drop_a_tensor, "its files lack transformer.ln_f.bias"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(lab, gpt2, change, message):
    folder, keys = shutil.copytree(gpt2, lab.folder / "copy"), []
    if callable(change):
        change(folder)
    else:
        keys = change.split()
    with pytest.raises(dragon_exp.UsageError) as refusal:
        train(lab, *fine_tuning(folder), *keys)
    assert message in str(refusal.value) and not (lab.folder / "run").exists()


OWN_CODE = """
import pathlib
from transformers import GPT2Config, GPT2LMHeadModel

pathlib.Path({mark!r}).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(lab, gpt2, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(lab.folder / "modules"))
    folder, mark = shutil.copytree(gpt2, lab.folder / "copy"), lab.folder / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    _edit(folder, auto_map=classes, attn_implementation="someone/kernel")
    builtin = train(lab, *fine_tuning(folder), name="builtin")
    _edit(folder, model_type="own")
    with pytest.raises(dragon_exp.UsageError, match="--trust-code"):
        train(lab, *fine_tuning(folder))
    assert not mark.exists()

    run = train(lab, *fine_tuning(folder), trust_code=True)
    assert mark.exists() and run.results == builtin.results
    assert type(dragon_exp.load(run.path, trust_code=True).model.causal_lm).__name__ == "OwnModel"
    for opening in (
        lambda: dragon_exp.load(run.path),
        lambda: train(lab, f"run.init_from={run.path}", name="b"),
    ):
        with pytest.raises(dragon_exp.UsageError, match="--trust-code"):
            opening()
    dragon_exp.load(train(lab, *fine_tuning(gpt2), name="plain", trust_code=True).path)


def test_a_stored_config_downloads_no_model_unasked(lab, gpt2, capsys):
    from dragon_exp.cli import main

    run = train(lab, *fine_tuning(gpt2), "trainer.max_steps=1")
    file = run.path / "config.yaml"
    file.write_text(file.read_text().replace(f"pretrained: {gpt2}", "pretrained: someone/model"))
    assert main(["--config-path", str(run.path), "run.name=again"]) == 2
    assert "would download someone/model" in capsys.readouterr().err
