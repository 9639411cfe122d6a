"""The state machine, and the page that shows it."""

import re
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.algorithms.kl import KLController
from rlhf.guards.limits import LIMITS
from rlhf.guards.policy import TRANSITIONS, GuardState, decide
from tests.helpers import ROOT

CONDITIONS = list(TRANSITIONS["calm"])


def table(page, first_heading):
    """The rows of the table with this first heading, each by its headings."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (block,) = (block for block in text.split("\n\n") if block.startswith(f"| {first_heading} |"))
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
    return [dict(zip(headings, row, strict=True)) for row in rows]


def responses(conditions, state=None, max_rollbacks=3):
    """For one verdict a step, from step 1."""
    state, taken = state or GuardState(), []
    for step, condition in enumerate(conditions, 1):
        state, response = decide(state, condition, step, state.rollbacks < max_rollbacks)
        taken += [(step, response)] * (response != "none")
    return state, taken


def test_the_policy_does_what_the_manual_shows():
    rows = {row["Stage"]: row for row in table("guards.md", "Stage")}
    assert list(rows) == list(TRANSITIONS)
    for stage, condition in product(rows, CONDITIONS):
        wait = int(rows[stage]["Steps to wait"])
        state, response = decide(GuardState(stage), condition, wait, may_roll_back=True)
        assert rows[stage][condition.capitalize()] == f"`{response}`, then {state.stage}"
        waits = response in ("tighten", "rollback") and condition != "damaged"
        early = decide(GuardState(stage), condition, wait - 1, may_roll_back=True)
        assert early == (GuardState(stage), "none") if waits else early[1] == response


def test_the_limits_are_those_that_the_manual_shows():
    def shown(row):
        numbers = (re.match(r"[\d.]*", row[column])[0] for column in ("Sampled", "Greedy"))
        return row["Kind"].strip("`"), *(float(number) if number else None for number in numbers)

    assert {row["Measure"].strip("`"): shown(row) for row in table("judge.md", "Measure")} == {
        measure.__name__: (limit.kind, limit.sampled, limit.greedy) for measure, limit in LIMITS.items()
    }


def test_a_lasting_fault_escalates_from_a_warning_to_a_stop():
    _, taken = responses(["broken"] * 32, max_rollbacks=1)
    assert taken == [
        (1, "warn"),
        (6, "tighten"),
        (16, "rollback"),
        (17, "warn"),
        (22, "tighten"),
        (32, "stop"),
    ]


def test_a_sound_stretch_undoes_a_tightening():
    tight, _ = responses(["broken"] * 6 + ["sound"] * 24)
    loose, _ = responses(["broken"] * 6 + ["sound"] * 25)
    assert [(state.tightness, state.learning_rate_scale) for state in (tight, loose)] == [(1, 0.7), (0, 1)]


def test_tightening_has_an_end_and_doubt_lets_it_loosen():
    state, taken = responses(["flawed"] * 460)
    assert [response for _, response in taken] == ["warn", *["tighten"] * 5, "rollback", "warn"]
    loosened, _ = responses(["in doubt"] * 700, state)
    assert (loosened.tightness, loosened.learning_rate_scale) == (0, 1)


def test_only_the_first_damage_may_be_put_down_to_chance():
    first, _ = decide(GuardState(), "damaged", 1, True, may_be_chance=True)
    second, _ = decide(first, "damaged", 2, True, may_be_chance=True)
    assert [state.learning_rate_scale for state in (first, second)] == [1, 0.1]


def test_the_kl_controller_does_not_undo_a_tightening():
    controller = KLController(0.1, target=6.0)
    for _ in range(100):
        controller.observe(0.0, tightness=2)
    assert controller.coefficient(2) == 0.4
    controller.observe(0.0)
    assert controller.coefficient() < 0.1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sampled_from(CONDITIONS), max_size=60))
def test_only_a_sound_state_is_kept_and_only_a_fault_is_acted_on(conditions):
    state, taken = responses(conditions)
    for step, response in taken:
        assert (conditions[step - 1] == "sound") == (response == "snapshot")
        assert conditions[step - 1] != "in doubt"
    assert state.rollbacks <= 3 and 0 < state.learning_rate_scale <= 1
