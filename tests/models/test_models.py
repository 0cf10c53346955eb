import pytest
import torch
import torch.nn.functional as F

import dragon_exp
from dragon_exp.kernels.dropout import row_keys
from dragon_exp.launch.check_config import check_config
from dragon_exp.models.build import build_model, meta_model
from dragon_exp.models.config import GptConfig
from dragon_exp.models.dragon.config import DragonConfig

SMALL = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_neurons": 32}
CONFIGS = [DragonConfig(**SMALL, dropout=0.3), GptConfig(**SMALL, dropout=0.3)]
TOKENS = torch.randint(50, (4, 9), generator=torch.Generator().manual_seed(0))


def size(preset):
    model = meta_model(check_config(dragon_exp.compose([f"model={preset}"])).model, 256)
    return sum(p.numel() for p in model.parameters())


def test_presets_have_their_sizes():
    assert size("dragon_25m") == 3 * 256 * 32768 + 2 * 256 * 256
    assert size("dragon_100m") == pytest.approx(100e6, rel=0.01)
    assert size("dragon_800m") == pytest.approx(800e6, rel=0.01)
    assert size("gpt_25m") == pytest.approx(size("dragon_25m"), rel=0.01)
    assert size("gpt_tiny") == pytest.approx(size("dragon_tiny"), rel=0.01)


@pytest.mark.parametrize("config", CONFIGS)
def test_logits_do_not_see_later_tokens_or_other_rows(config):
    model, changed = build_model(config, 50, 0).eval(), TOKENS.clone()
    changed[0, 5:], changed[1] = 0, 1
    torch.testing.assert_close(model(changed)[0, :5], model(TOKENS)[0, :5])
    assert not torch.allclose(model(changed)[0, 5], model(TOKENS)[0, 5])


@pytest.mark.parametrize("config", CONFIGS)
def test_dropout_belongs_to_the_global_row(config):
    model = build_model(config, 50, 0)

    def logits(step, rows):
        model.row_keys = row_keys(0, step, rows)
        return model(TOKENS[rows.start : rows.stop])

    torch.testing.assert_close(logits(3, range(2, 4)), logits(3, range(4))[2:])
    assert not torch.allclose(logits(3, range(4)), logits(4, range(4)))


def test_initial_weights_depend_on_the_seed_and_the_parameter_alone():
    small, wide = (DragonConfig(**SMALL | {"n_neurons": n}) for n in (32, 4096))
    assert build_model(small, 50, 0).lm_head.equal(build_model(wide, 50, 0).lm_head)
    assert not build_model(small, 50, 0).lm_head.equal(build_model(small, 50, 1).lm_head)
    model = build_model(wide, 50, 0)
    assert not model.encoder.equal(model.encoder_v)
    assert model.encoder.std().item() == pytest.approx(0.02, rel=0.02)


@pytest.mark.parametrize("shifted", [0, 1, 2])
def test_gpt_equals_attention_written_out(shifted):
    model = build_model(GptConfig(**SMALL, shifted_heads=shifted), 50, 0).double()
    for parameter in model.parameters():
        parameter.data *= 10
    angles = torch.arange(9.0).double()[:, None] * 10000 ** (-torch.arange(0, 8, 2).double() / 8)
    turn = torch.polar(torch.ones_like(angles), angles)[:, None]
    x = model.embed.weight[TOKENS]
    for block in model.blocks:
        h = F.layer_norm(x, [16])
        q, k = (
            torch.view_as_complex(f(h).view(4, 9, 2, 4, 2)) * turn for f in (block.query, block.key)
        )
        for head in range(2 - shifted, 2):
            k[:, 1:, head], k[:, 0, head] = k[:, :-1, head].clone(), 0
        scores = torch.einsum("bthi,bshi->bhts", q, k.conj()).real / 8**0.5
        weights = scores.masked_fill(torch.ones(9, 9).triu(1).bool(), -torch.inf).softmax(-1)
        mixed = torch.einsum("bhts,bshi->bthi", weights, block.value(h).view(4, 9, 2, 8))
        x = x + block.attention_out(mixed.flatten(2))
        x = x + block.mlp_out(F.gelu(block.mlp_in(F.layer_norm(x, [16]))))
    torch.testing.assert_close(model(TOKENS), model.lm_head(F.layer_norm(x, [16])))


def test_a_gpts_shifted_keys_stop_at_the_start_of_a_document():
    model = build_model(GptConfig(**SMALL, shifted_heads=1), 50, 0).double()
    for parameter in model.parameters():
        parameter.data *= 10
    starts = (torch.arange(9) % 5 == 0).expand(4, 9)
    torch.testing.assert_close(model(TOKENS, starts)[:, 5:], model(TOKENS[:, 5:]))


def test_a_gpt_has_no_more_shifted_heads_than_heads():
    with pytest.raises(dragon_exp.UsageError, match=r"at most model\.n_head, which is 4"):
        check_config(dragon_exp.compose(["model=gpt_tiny", "model.shifted_heads=5"]))


@pytest.mark.parametrize("key", ["activation", "norm", "decay", "residual"])
def test_a_dragon_that_is_built_by_hand_refuses_a_misspelt_option(key):
    with pytest.raises(dragon_exp.UsageError, match=f"model.{key} must be one of .*, not 'typo'"):
        dragon_exp.Dragon(50, **SMALL, **{key: "typo"})
