"""One made-up run, told in each trainer's words, gets one verdict."""

import json
import math
import random

import pytest

from tests.report.logs import diagnose_text, kinds

SOUND = {"reward": 0.8, "entropy": 0.2, "tokens": 200.0, "cutoff": 0.05}


def run(steps=60, since=30, **changed):
    rng = random.Random(0)
    for step in range(1, steps + 1):
        levels = SOUND | (changed if step > since else {})
        row = {name: level * rng.uniform(0.92, 1.08) for name, level in levels.items()}
        reward = min(1.0, row["reward"]) if levels["reward"] < 1 else 1.0
        spread = math.sqrt(reward * (1 - reward))
        row |= {"reward": reward, "std": spread, "cutoff": min(1.0, row["cutoff"])}
        yield 5 * step, row | {"norm": rng.random() * spread, "flat": 0.4 if spread else 1.0}


def grpo(row):
    return {
        "loss": 0.0,
        "grad_norm": row["norm"],
        "completions/mean_length": row["tokens"],
        "completions/clipped_ratio": row["cutoff"],
        "rewards/right/mean": row["reward"],
        "reward": row["reward"],
        "reward_std": row["std"],
        "frac_reward_zero_std": row["flat"],
        "kl": 0.01,
        "entropy": row["entropy"],
    }


def old_grpo(row):
    names = ("loss", "grad_norm", "reward", "reward_std", "kl")
    return {name: grpo(row)[name] for name in names} | {"completion_length": row["tokens"]}


def ppo(row):
    return {
        "objective/kl": 4.0,
        "objective/entropy": row["entropy"] * row["tokens"],
        "objective/scores": 3 * row["reward"] - 11.5,
        "loss/policy_avg": 0.0,
        "loss/value_avg": 0.3,
        "policy/entropy_avg": row["entropy"],
    }


def old_ppo(row):
    return {
        "objective/kl": 4.0,
        "objective/entropy": row["entropy"] * row["tokens"],
        "ppo/loss/policy": 0.01,
        "tokens/responses_len_mean": row["tokens"],
        "env/reward_mean": row["reward"],
        "env/reward_std": row["std"],
    }


def printed(record):
    return lambda rows: "".join(f"{record(row)}\n" for _, row in rows)


def quoted(rows):
    return printed(lambda row: {name: f"{value:.4g}" for name, value in grpo(row).items()})(rows)


def wrapped(rows):
    return printed(grpo)(rows).replace(", 'reward'", ",\n 'reward'")


def state(record):
    return lambda rows: json.dumps({"log_history": [record(row) | {"step": step} for step, row in rows]})


def table(separator, edge=""):
    def write(rows):
        rows = list(rows)
        names = [name.replace("/", " / ") for name in list(grpo(rows[0][1]))[1:]]
        lines = [["Step", "Training Loss", *names, "sampling / ratio"]]
        lines += [
            [str(step), *(f"{value:.6f}" for value in grpo(row).values()), "No Log"] for step, row in rows
        ]
        return " [60/60 05:11, Epoch 0/1]\n" + "".join(f"{edge}{separator.join(c)}{edge}\n" for c in lines)

    return write


def verl(rows):
    return "step:0 - val-core/gsm8k/reward/mean@1:0.5\n" + "".join(
        f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - actor/entropy:{row['entropy']} - "
        f"actor/pg_loss:np.float64(0.0) - actor/grad_norm:np.float64({row['norm']}) - "
        f"critic/score/mean:{row['reward']} - critic/score/max:{math.ceil(row['reward'])} - "
        f"critic/score/min:{math.floor(row['reward'])} - response_length/mean:{row['tokens']} - "
        f"response_length/clip_ratio:{row['cutoff']}\n"
        for step, row in rows
    )


def openrlhf(rows):
    names = {"reward": "reward", "group_reward_std": "std", "entropy_loss": "entropy"}
    names |= {"response_length": "tokens", "truncated": "cutoff"}
    return "".join(
        f"(PPOTrainer pid=7) ✨ Global step {step}: "
        f"{ {'policy_loss': 0.0} | {theirs: row[name] for theirs, name in names.items()} }\n"
        for step, row in rows
    )


def openrlhf_bars(rows):
    return "".join(
        f"\rTrain epoch [1/1]: {50 * done}%|███| {done}/2 [00:03<00:00, 1.2it/s, pg=0.01, "
        f"rm={row['reward']:.3g}, ret=0.1, glen={row['tokens']:.3g}, tlen=1.2e+3, kl=0.002]"
        for _, row in rows
        for done in (0, 1, 2, 2)
    )


COMPLETE = {
    "grpo": printed(grpo),
    "quoted": quoted,
    "wrapped": wrapped,
    "state": state(grpo),
    "tabs": table("\t"),
    "markdown": table(" | ", "|"),
    "spaces": table("  "),
    "verl": verl,
    "openrlhf": openrlhf,
}
PARTIAL = {
    "old grpo": printed(old_grpo),
    "ppo": printed(ppo),
    "ppo state": state(ppo),
    "old ppo": printed(old_ppo),
    "openrlhf bars": openrlhf_bars,
}


@pytest.mark.parametrize("write", (COMPLETE | PARTIAL).values(), ids=COMPLETE | PARTIAL)
def test_every_format_tells_a_collapse_from_a_sound_run(tmp_path, write):
    sound = diagnose_text(tmp_path, write(run(entropy=0.02, reward=0.7)))
    assert (sound.verdict, len(sound.log.rows)) == ("healthy", 60)
    fallen = diagnose_text(tmp_path, write(run(reward=0.0)))
    assert (fallen.verdict, kinds(fallen)) == ("degenerate", ["reward_collapse"])
    assert fallen.findings[0].step == (170 if fallen.log.step_name == "step" else 34)


@pytest.mark.parametrize("write", COMPLETE.values(), ids=COMPLETE)
@pytest.mark.parametrize(
    ("changed", "kind", "verdict"),
    [
        ({"entropy": 4.0}, "entropy_explosion", "degenerate"),
        ({"cutoff": 1.1}, "no_stop", "degenerate"),
        ({"cutoff": 1.1, "since": 0}, "no_stop", "degenerate"),
        ({"tokens": 2.0}, "eos_collapse", "degenerate"),
        ({"reward": 0.0, "since": 0, "steps": 10}, "no_signal", "degenerate"),
        ({"reward": 1.0, "since": 10}, "no_signal", "healthy, with findings"),
    ],
)
def test_each_kind_of_fault_is_named(tmp_path, write, changed, kind, verdict):
    diagnosis = diagnose_text(tmp_path, write(run(**changed)))
    assert (kinds(diagnosis), diagnosis.verdict) == ([kind], verdict)


def test_a_collapse_that_passed_is_no_longer_fatal(tmp_path):
    diagnosis = diagnose_text(tmp_path, printed(grpo)([*run(reward=0.0), *run()]))
    assert (kinds(diagnosis), diagnosis.verdict) == (["reward_collapse"], "healthy, with findings")


@pytest.mark.parametrize(("norm", "kind"), [(0.0, "zero_loss"), (math.nan, "non_finite")])
def test_dead_gradients_under_unequal_rewards_are_still_found(tmp_path, norm, kind):
    diagnosis = diagnose_text(tmp_path, printed(lambda row: grpo(row) | {"grad_norm": norm})(run()))
    assert (kinds(diagnosis), diagnosis.degenerate) == ([kind], True)


@pytest.mark.parametrize(
    ("record", "steps", "said"),
    [
        (lambda row: {"loss": 0.0, "mean_return": row["reward"]}, 60, "mean_return"),
        (lambda row: old_grpo(row) | {"policy_entropy": 1.0}, 60, "policy_entropy"),
        (lambda row: {"loss": 0.0, "completion_length": row["tokens"]}, 60, "no reward"),
        (grpo, 3, "8 log entries"),
    ],
)
def test_a_log_that_cannot_be_judged_is_not_healthy(tmp_path, record, steps, said):
    diagnosis = diagnose_text(tmp_path, printed(record)(run(steps)))
    assert (diagnosis.verdict, diagnosis.findings) == ("not fully judged", [])
    assert said in diagnosis.summary


def test_a_fine_tuning_log_with_an_entropy_is_judged_by_its_loss(tmp_path):
    diagnosis = diagnose_text(tmp_path, printed(lambda row: {"loss": 2.0, "entropy": 2.1})(run()))
    assert (diagnosis.verdict, diagnosis.log.source) == ("healthy", "transformers.Trainer output")


def test_what_was_left_out_is_said(tmp_path):
    assert "1 row(s)" in diagnose_text(tmp_path, table("\t")(run()) + "305\t0.1\t0.").log.notes[0]
    assert "cut short" in diagnose_text(tmp_path, state(grpo)(run())[:-50]).log.notes[0]
    assert "no entropy" in diagnose_text(tmp_path, printed(old_grpo)(run())).log.notes[0]


def test_a_long_state_is_read_whole_and_judged_to_its_end(tmp_path):
    diagnosis = diagnose_text(tmp_path, state(grpo)(run(5000, since=4990, reward=0.0)))
    assert (len(diagnosis.log.rows), diagnosis.log.notes) == (5000, [])
    assert (kinds(diagnosis), diagnosis.degenerate) == (["reward_collapse"], True)


@pytest.mark.parametrize("since", [2, 3])
@pytest.mark.parametrize(
    ("changed", "kind"),
    [
        ({"reward": 0.01}, "reward_collapse"),
        ({"entropy": 4.0}, "entropy_explosion"),
        ({"tokens": 2.0}, "eos_collapse"),
    ],
)
def test_a_collapse_in_the_first_entries_is_found(tmp_path, since, changed, kind):
    diagnosis = diagnose_text(tmp_path, printed(grpo)(run(since=since, **changed)))
    assert (kinds(diagnosis), diagnosis.degenerate) == ([kind], True)


@pytest.mark.parametrize("figure", ["entropy", "tokens"])
def test_any_figure_that_is_not_finite_is_found(tmp_path, figure):
    assert kinds(diagnose_text(tmp_path, printed(grpo)(run(**{figure: math.nan})))) == ["non_finite"]
    # With no KL in the log, a length cannot be caught through the KL an answer that is derived from it.
    assert kinds(diagnose_text(tmp_path, verl(run(**{figure: math.nan})))) == ["non_finite"]


def test_a_loss_under_another_name_is_watched_too(tmp_path):
    stalled = verl((step, row | {"norm": 0.0}) for step, row in run())
    assert kinds(diagnose_text(tmp_path, stalled)) == ["zero_loss"]
    before, after = (verl(list(run())[part]) for part in (slice(50), slice(50, None)))
    spiking = before.replace("(0.0)", "(0.01)") + after.replace("(0.0)", "(1e6)")
    assert kinds(diagnose_text(tmp_path, spiking)) == ["loss_spike"]


@pytest.mark.parametrize(("overflows", "found"), [(1, []), (9, ["non_finite"])])
def test_overflows_are_ordinary_only_while_they_are_rare(tmp_path, overflows, found):
    rows = [
        (step, row | {"norm": math.nan} if at % 10 < overflows else row)
        for at, (step, row) in enumerate(run())
    ]
    assert kinds(diagnose_text(tmp_path, verl(rows))) == found
