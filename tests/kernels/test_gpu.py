"""What only a GPU shows: CUDA graphs, and tensors too large for 32-bit offsets."""

import pytest
import torch

from dragon_exp.kernels import dropout
from dragon_exp.kernels.executors import choose_executor
from dragon_exp.models.dragon.model import Dragon

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def build(*sizes, **options):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return Dragon(50, *sizes, **options).cuda()


def bf16():
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


def capture(function):
    """A graph of `function`, after a warm-up call, and the tensors that its replays fill."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()
    return graph, outputs


def need_memory(gib):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of GPU memory")


def distance(actual, expected):
    return (actual - expected).norm() / expected.norm()


def test_auto_is_fused():
    assert choose_executor("auto", torch.device("cuda")) == "fused"


@pytest.mark.parametrize("executor", ["chunked", "fused"])
@pytest.mark.parametrize("lean", [False, True])
def test_a_captured_pass_follows_new_tokens_keys_and_weights(executor, lean):
    model = build(2, 64, 2, 256, dropout=0.2, executor=executor, decay="learned")
    model.lean, model.row_keys = lean, dropout.row_keys(0, 0, range(2)).cuda()
    tokens = torch.randint(50, (2, 300), device="cuda")

    def gradients():
        with bf16():
            loss = model(tokens).float().square().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    graph, captured = capture(gradients)
    tokens.random_(50)
    model.row_keys.add_(1)
    model.encoder.detach().neg_()
    graph.replay()
    for actual, expected in zip(captured, gradients(), strict=True):
        assert distance(actual, expected) < 1e-5


@pytest.mark.parametrize("executor", ["chunked", "fused"])
@torch.no_grad()
def test_a_captured_token_step_continues_the_text(executor):
    model = build(2, 64, 2, 256, executor=executor, decay="alibi").eval()
    text = torch.randint(50, (3, 20), device="cuda")
    state = model.initial_state(3)._replace(position=torch.tensor(0, device="cuda"))
    token, steps = text[:, :1].clone(), []
    with bf16(), model.constant_weights():
        graph, logits = capture(lambda: model.advance_(token, state))  # the warm-up reads a token
        for column in text[:, 1:].split(1, dim=1):
            token.copy_(column)
            graph.replay()
            steps.append(logits.float())
    assert state.position == 20
    assert distance(torch.cat(steps, dim=1), model(text)[:, 1:]) < 2e-2


def test_activations_past_two_to_the_31_elements():
    need_memory(40)
    model = build(1, 64, 2, 2**15, dropout=0.1, executor="fused")
    rows, length = 192, 384  # the last head's last rows lie past 2^31
    tokens = torch.randint(50, (rows, length), device="cuda")

    def last_row(count):
        model.row_keys = dropout.row_keys(0, 0, range(rows - count, rows)).cuda()
        with bf16():
            logits = model(tokens[-count:])[-1].float()
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    for actual, expected in zip(last_row(rows), last_row(1), strict=True):
        assert distance(actual, expected) < 3e-2


@pytest.mark.parametrize("length", [1, 8])
@torch.no_grad()
def test_a_state_past_two_to_the_31_elements(length):
    need_memory(40)
    model, rows = build(1, 256, 2, 2**15, executor="fused").eval(), 260
    tokens = torch.randint(50, (rows, length), device="cuda")
    many, one = model.initial_state(rows), model.initial_state(1)
    many.layers[0][-1:] = one.layers[0].normal_()
    with bf16():
        (logits, many), (expected, one) = (
            model.advance(tokens, many),
            model.advance(tokens[-1:], one),
        )
    assert distance(logits[-1:].float(), expected.float()) < 2e-2
    assert distance(many.layers[0][-1:], one.layers[0]) < 1e-3


@pytest.mark.parametrize("length", [128, 600])
def test_the_tiles_of_small_and_of_large_activations_agree(monkeypatch, length):
    model = build(1, 128, 4, 2048, executor="fused")
    tokens = torch.randint(50, (4, length), device="cuda")

    def results():
        with bf16():
            logits = model(tokens).float()
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    small = results()
    monkeypatch.setattr("dragon_exp.kernels.triton.tiles.SMALL_ELEMENTS", 0)
    for actual, expected in zip(small, results(), strict=True):
        assert distance(actual, expected) < 1e-2
