import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

from dragon_exp.config.layout import Layout
from dragon_exp.parallel.pipeline.timeline import bubble, stage_order, timeline


def layout(name, stages, virtual=1):
    return Layout(name, "cpu", "gloo", "fp32", stages, 1, 1, stages, virtual, 1, 1)


@pytest.mark.parametrize(
    ("name", "theirs", "virtual"),
    [
        ("gpipe", "GPipe", 1),
        ("deepspeed_pipeline", "1F1B", 1),
        ("interleaved", "Interleaved1F1B", 3),
    ],
)
def test_the_order_is_torchs(name, theirs, virtual):
    for stage, actions in enumerate(get_schedule_ops(theirs, 3, 6, virtual)):
        passes = [each for each in actions if each and each.computation_type.value in ("F", "B")]
        ours = stage_order(layout(name, 3, virtual), stage, 6)
        assert [a[:2] for a in ours] == [
            (a.computation_type.value == "B", a.stage_index) for a in passes
        ]
        if theirs != "1F1B":  # whose chart, unlike its schedule, starts the last stage at 1
            assert [a.micro_batch for a in ours] == [a.microbatch_index for a in passes]


@given(
    st.sampled_from(
        [("gpipe", 1), ("deepspeed_pipeline", 1), ("interleaved", 2), ("interleaved", 3)]
    ),
    st.integers(2, 5),
    st.integers(1, 4),
)
def test_an_even_pipelines_bubble_is_the_textbooks(kind, stages, rounds):
    (name, virtual), micro_batches = kind, stages * rounds
    rows = timeline(layout(name, stages, virtual), [2] * stages * virtual, micro_batches)
    assert bubble(rows) == pytest.approx((stages - 1) / (micro_batches * virtual + stages - 1))


def test_a_longer_span_keeps_the_other_waiting():
    first, second = timeline(layout("gpipe", 2), [2, 1], 2)
    assert [slot[:2] for slot in first] == [(0, 2), (2, 4), (7, 11), (11, 15)]
    assert [slot[:2] for slot in second] == [(2, 3), (4, 5), (5, 7), (7, 9)]
    assert bubble([first, second]) == pytest.approx(1 - 18 / 30)
