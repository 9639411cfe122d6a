import random

import pytest

from tests.report.logs import diagnose_text, kinds, seen

MARKER = "<|endoftext|>"


def old(step, reward, critic=0.1):
    return (
        f"epoch: 0|step: {step}|ppo_ep: 1|act_loss: 0.0|cri_loss: {critic}|unsuper_loss: 0.0\n"
        f"average reward score: {reward}\n"
    )


def new(step, reward, critic=0.1):
    return (
        f"Epoch: 0 | Step: {step} | PPO Epoch: 1 | Actor Loss: -1.5 | Critic Loss: {critic} | "
        f"Unsupervised Loss: 0.0\nAverage reward score: {reward} | EMA reward score: 0.0\n"
    )


def answers(step, texts):
    return "".join(f"--- ans --> step={step}, rank={rank}, {[text]}\n" for rank, text in enumerate(texts))


def sentences(step):
    noise = random.Random(step)
    return [
        " ".join(f"w{noise.randrange(500)}" for _ in range(noise.randint(5, 40))) + MARKER for _ in range(4)
    ]


@pytest.mark.parametrize("line", [old, new])
def test_a_reward_that_climbs_to_the_clip_is_healthy(tmp_path, line):
    diagnosis = diagnose_text(tmp_path, "".join(line(step, step / 10) for step in range(60)))
    assert (diagnosis.findings, len(diagnosis.log.rows)) == ([], 60)
    assert diagnosis.log.rows[-1].values["reward"] == 5.9
    assert "--print_answers" in diagnosis.log.notes[0]


def test_a_long_logs_answers_are_thinned_up_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf.reports.formats.dschat_log.STRETCHES", 4)
    text = "".join(answers(s, sentences(s) if s < 292 else [MARKER] * 4) + new(s, 1.0) for s in range(300))
    diagnosis = diagnose_text(tmp_path, text)
    assert ([kind for kind, _ in seen(diagnosis)], diagnosis.degenerate) == (["eos_collapse"], True)
    assert len(diagnosis.log.samples) <= 5 * 32
    assert "of 1,200 answers" in diagnosis.log.notes[0]


def test_one_collapsed_step_is_blamed_on_the_clip(tmp_path):
    diagnosis = diagnose_text(tmp_path, answers(90, [MARKER, f" So{MARKER}", "", "</s>"]) + new(90, -12.25))
    assert (seen(diagnosis), diagnosis.degenerate) == (
        [("eos_collapse", 90), ("reward_saturation", 90)],
        True,
    )
    assert "3 of 4" in diagnosis.findings[0].message
    assert "clip of ±5" in diagnosis.findings[0].message
    assert "-12.25" in diagnosis.findings[1].message


@pytest.mark.parametrize(
    ("late", "expected"),
    [
        (None, []),
        (f"{MARKER}oftext|>oftext|>", ["eos_collapse"]),
        (f"Sure{MARKER}", ["eos_collapse"]),
        ("very " * 30, ["repetition"]),
    ],
)
def test_answers_are_judged_against_the_first_ones(tmp_path, late, expected):
    text = "".join(
        answers(step, [late] * 4 if late and step >= 40 else sentences(step)) + new(step, 1.0)
        for step in range(80)
    )
    diagnosis = diagnose_text(tmp_path, text)
    assert (kinds(diagnosis), diagnosis.degenerate) == (expected, bool(expected))
    assert all(40 <= finding.step < 50 and "clip" not in finding.message for finding in diagnosis.findings)


def test_a_yes_or_no_task_is_healthy(tmp_path):
    text = "".join(answers(step, [f"Yes{MARKER}", "No"]) + new(step, 1.0) for step in range(50))
    assert diagnose_text(tmp_path, text).findings == []


def test_a_nan_loss_is_found(tmp_path):
    assert seen(diagnose_text(tmp_path, old(0, 1.0) + old(1, 1.0, "nan"))) == [("non_finite", 1)]


def test_steps_are_counted_on_across_epochs(tmp_path):
    diagnosis = diagnose_text(tmp_path, "".join(old(step, 1.0) for step in [0, 1, 2, 3, 0, 1]))
    assert [row.step for row in diagnosis.log.rows] == [0, 1, 2, 3, 4, 5]


def test_ranks_that_share_a_line_keep_their_prompts_and_quoted_figures_stay_text(tmp_path):
    tricky = "It's \"Average reward score: -99\",\nI'd say]"
    text = new(0, 1.0) + "--- prompt --> step=1, rank=1, ['Why?', 'How?']\n"
    text += f"--- ans    --> step=1, rank=0, ['a b']--- ans    --> step=1, rank=1, {[tricky, 'So.']}\n"
    log = diagnose_text(tmp_path, text).log
    assert [(s.prompt, s.answer) for s in log.samples] == [("", "a b"), ("Why?", tricky), ("How?", "So.")]
    assert log.rows[0].values["reward"] == 1.0
