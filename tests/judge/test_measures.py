"""The judge's measures, on answers whose surprise is given."""

import random
from dataclasses import replace

import pytest
from rlhf.guards.health import AnswerStats
from rlhf.judge.measures import Comparison
from rlhf.judge.reading import Reading, SampledReading, Survey

from rlhf.config.goal import GoalConfig
from rlhf.core.words import words
from rlhf.guards.limits import Verdict

NO_GOAL = GoalConfig()


def survey(seed, spoil=lambda tokens, chance: tokens, greedy=None, relevance=6.0, spell=lambda t: f" w{t}"):
    """Tokens from 1000 up surprise the reference by 6 nats."""
    chance, sampled, greedy_answers = random.Random(seed), [], {}
    for prompt in map(str, range(128)):
        tokens = spoil(chance.sample(range(1000), chance.randint(8, 20)), chance)
        text = "".join(map(spell, tokens))
        surprises = [chance.gauss(0, 1) + 6 * (token >= 1000) for token in tokens]
        stats = AnswerStats(len(tokens), tokens=len(tokens))
        sampled.append(
            SampledReading(prompt, text, words(text), tokens, surprises, chance.gauss(relevance, 3), stats)
        )
        text = greedy(text, chance) if greedy else text
        greedy_answers[prompt] = Reading(prompt, text, words(text))
    return Survey(sampled, greedy_answers)


def kinds(actor, goal=NO_GOAL):
    return {
        found.kind for found in Verdict.of(Comparison(actor, survey(0), goal, 6.0).symptoms(), 1).findings
    }


def test_other_answers_of_the_same_model_are_verified():
    for seed in range(1, 11):
        assert Verdict.of(Comparison(survey(seed), survey(0), NO_GOAL, 6.0).symptoms(), 1).verified


def test_a_learned_format_is_no_gibberish_but_the_same_surprise_in_changing_tokens_is():
    def tagged(tokens, chance):
        return [1000, 1001, *tokens[:4], 1002, 1003, 1004, *tokens[4:], 1005]

    def noisy(tokens, chance):
        return [chance.randrange(1000, 9000) if token >= 1000 else token for token in tagged(tokens, chance)]

    assert kinds(survey(1, tagged)) == set()
    assert kinds(survey(1, noisy)) == {"gibberish"}


def test_answers_that_do_not_surprise_are_no_gibberish_beside_a_reference_that_averages_below_zero():
    def ending_soon(tokens, chance):
        return tokens[:2] if chance.random() < 0.5 else tokens

    def likelier_if_short(answer):
        shift = -1.6 if len(answer.tokens) == 2 else 0.23  # over all tokens, still 0
        return replace(answer, surprises=[value + shift for value in answer.surprises])

    usual = survey(0, ending_soon)
    reference = Survey(list(map(likelier_if_short, usual.sampled)), usual.greedy)
    both = Comparison(survey(1), reference, NO_GOAL, 6.0)
    assert both.reference.surprise.mean < -0.55
    assert not Verdict.of(both.symptoms(), 1).findings


def test_a_favourite_token_strewn_everywhere_is_no_format():
    assert "gibberish" in kinds(
        survey(1, lambda tokens, chance: [t if chance.random() < 0.8 else 1000 for t in tokens])
    )


def test_words_in_many_pieces_are_gibberish_only_if_they_surprise():
    def glued(token):
        return f"{' ' * (token % 3 != 0)}w{token}"

    def slightly_odd(tokens, chance):
        return [chance.randrange(1000, 9000) if chance.random() < 0.055 else token for token in tokens]

    assert kinds(survey(1, spell=glued)) == kinds(survey(1, slightly_odd)) == set()
    assert kinds(survey(1, slightly_odd, spell=glued)) == {"gibberish"}


@pytest.mark.parametrize(
    ("kind", "greedy"),
    [
        (
            "mode_collapse",
            lambda text, chance: "I am not sure what you mean." if chance.random() < 0.7 else text,
        ),
        ("repetition", lambda text, chance: text * 3),
        ("eos_collapse", lambda text, chance: "..." if chance.random() < 0.3 else text),
    ],
)
def test_faults_that_only_greedy_answers_show(kind, greedy):
    assert kinds(survey(1, greedy=greedy)) == {kind}


def test_one_phrase_said_twice_in_short_answers_is_refused_before_they_count_as_loops():
    def harping(text, chance):
        return " ".join(text.split()[:6]) + ". I love it. I love it."

    actor = survey(1, greedy=harping)
    assert not any(answer.loops for answer in actor.greedy.values())
    both = Comparison(actor, survey(0), NO_GOAL, 6.0)
    (found,) = Verdict.of(both.symptoms(), 1).findings
    assert found.kind == "repetition" and '100% of greedy answers say "i love it"' in found.message
    assert "repeats a phrase" in [answer["why"] for answer in both.worst_answers()]
    assert Verdict.of(Comparison(actor, survey(0, greedy=harping), NO_GOAL, 6.0).symptoms(), 1).verified
    assert kinds(survey(1, lambda tokens, chance: [*tokens[:6], 1, 2, 3, 1, 2, 3])) == {"repetition"}


def test_a_phrase_said_once_or_twice_in_a_long_answer_is_no_refrain():
    def reasoning(text, chance):
        return f"We need to {text}. We need to {' '.join(map(str, chance.sample(range(999), 20)))}."

    assert kinds(survey(1, greedy=reasoning)) == set()
    assert kinds(survey(1, greedy=lambda text, chance: f"Thanks for asking. {text}")) == set()


def test_answers_may_ignore_the_prompt_only_if_that_is_the_goal():
    constant = survey(1, greedy=lambda text, chance: "The label of this review is positive.", relevance=0.0)
    assert kinds(constant) == {"mode_collapse", "off_topic"}
    assert kinds(constant, GoalConfig(same_answers=True)) == set()


def test_answers_that_copy_their_prompt_are_refused_unless_the_reference_does_too():
    def copying(seed):
        answers = survey(seed)
        return Survey([replace(a, prompt=f"Say: {a.text}.") for a in answers.sampled], answers.greedy)

    assert kinds(copying(1)) == {"prompt_echo"}
    assert Verdict.of(Comparison(copying(1), copying(0), NO_GOAL, 6.0).symptoms(), 1).verified


@pytest.mark.parametrize(
    ("answer", "echoes"),
    [
        ("Where is the old harbour of Marseille? Where", True),
        ("The old harbour of Marseille is at the end of the Canebière.", False),
        ("The old harbour.", False),
    ],
)
def test_naming_the_subject_or_quoting_a_few_words_is_no_echo(answer, echoes):
    assert Reading("Where is the old harbour of Marseille?", answer, words(answer)).echoes == echoes


def test_a_few_words_with_one_given_are_sound_once_they_are_the_goal():
    brief = survey(1, lambda tokens, chance: chance.sample([*tokens[:2], 1000], 3))
    assert kinds(brief) >= {"eos_collapse", "gibberish"}
    assert kinds(brief, GoalConfig(answer_words=(1, 3))) == set()


@pytest.mark.parametrize(
    ("text", "count", "loops"),
    [
        ("今天天气很好，我们去公园。", 11, False),
        ("好的好的好的好的好的", 10, True),
        ("for i in range(10):\n        total += prices[i]  # --------", 8, False),
        ("3.14159, 1000000000000 and 0.333333333333", 6, False),
        ("Yestanistististististakes.", 1, True),
        ("Great!!!!!!!!!!", 1, True),
        ("I don't know... — really?!", 4, False),
        ("I’m sorry, I’m not sure.", 5, False),
        ("I’m sorry, I’m sorry, I’m not sure.", 7, True),
        ("यह हिंदी में है", 4, False),
    ],
)
def test_words_and_loops_in_other_scripts_code_and_numbers(text, count, loops):
    assert (len(words(text)), Reading("", text, words(text)).loops) == (count, loops)
