"""Tiny models of transformers, saved as a hub would hold them."""

import tokenizers
import torch
import torch.nn.functional as F

import dragon_exp
from dragon_exp.data.build import build_dataset
from dragon_exp.launch.check_config import check_config
from tests.support import Run, merged

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
SETTINGS = {
    "llama": SIZES | {"intermediate_size": 24, "tie_word_embeddings": True},
    "gpt2": SIZES | {"n_positions": 32},
}


def save_model(folder, text, kind="llama", dtype=torch.float32):
    """A model with lively weights, a vocabulary padded to 320, a tokenizer and a template."""
    import transformers

    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train([str(text)], 300, special_tokens=["<|start|>", "<|stop|>"], show_progress=False)
    inner = tokenizers.Tokenizer.from_str(inner.to_str())
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE
    ).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=320,
        bos_token_id=0,
        eos_token_id=1,
        initializer_range=0.2,
        **SETTINGS[kind],
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def load_reference(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def overrides(lab, *more, name="run"):
    """The lab's, without the keys of its Dragon."""
    usual = [each for each in lab.overrides(name=name) if not each.startswith("model.")]
    return merged(*usual, "trainer.max_steps=4", "trainer.val_every=4", *more)


def fine_tuning(folder):
    return ["model=hf", f"model.pretrained={folder}"]


def train(lab, *more, name="run", trust_code=False):
    config = dragon_exp.compose(overrides(lab, *more, name=name), trust_code=trust_code)
    return Run(dragon_exp.train(config).dir)


def data_of(run):
    return build_dataset(check_config(dragon_exp.load(run.path).config))


def loss_of(model, batch):
    return F.cross_entropy(model(batch["inputs"]).logits.flatten(0, 1), batch["targets"].flatten())


def assert_equals_plain_loop(run, model):
    """`model` has the run's initial weights. The loop gets only its batches and learning rates."""
    config, data = dragon_exp.load(run.path).config, data_of(run)
    held_out = data.validation_batch(range(data.validation_rows))
    trained = [p for p in model.parameters() if p.requires_grad]
    node = config.optimizer
    optimizer = torch.optim.AdamW(trained, 0, tuple(node.betas), node.eps, node.weight_decay)
    losses, validations = {}, {0: loss_of(model, held_out).item()}
    for step, lr in run.series("train/lr").items():
        loss = loss_of(model, data.batch(step - 1, range(config.data.batch_size)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, node.clip_norm)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    validations[step] = loss_of(model, held_out).item()
    assert len(losses) == config.trainer.max_steps
    torch.testing.assert_close(run.series("train/loss"), losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(run.series("val/loss"), validations, rtol=1e-5, atol=0)
