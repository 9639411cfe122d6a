import base64
import datetime
import logging
import time
import traceback

import pytest

from rlhf.config.reward import RewardSource
from rlhf.core.errors import InputError, RewardError
from rlhf.data.prompt import Prompt
from rlhf.rewards.service import ServiceReward
from rlhf.rewards.source import Context, Failure
from tests.data.helpers import CHAT
from tests.rewards.servers import reply, serving, slow

BATCH = ([Prompt("2+2=", [1], columns={"answer": 4}), Prompt("Hi", [2])], ["4", " café"], [[3], [4]])
SCORES = [5.0, 7.0]  # the lengths of the two queries


def by_length(handler):
    reply({"rewards": [len(query) for query in handler.body["query"]], "scores": [0, 0]})(handler)


def first_query_only(handler):
    reply({"rewards": len(handler.body["query"][0])})(handler)


def trickle(handler):
    reply("", headers={"Content-Length": 1000})(handler)
    for _ in range(100):
        handler.wfile.write(b" ")
        time.sleep(0.02)


def hang_up(handler):
    pass


@pytest.fixture
def server():
    with serving("/get_reward", by_length) as server:
        yield server


def connect(url, **settings):
    return ServiceReward(RewardSource(url=url, **settings))


def test_the_request_follows_the_protocol(server):
    reward = connect(server.url)
    assert reward.score([], [], []) == []
    assert reward.score(*BATCH) == SCORES
    (request,) = server.seen
    assert request.body == {"query": ["2+2=4", "Hi café"], "prompts": ["2+2=", "Hi"], "labels": [4, ""]}
    assert (request.path, request.headers["Content-Type"]) == ("/get_reward", "application/json")


def test_a_label_that_json_lacks_is_sent_as_text(server):
    prompt = Prompt("When?", [1], columns={"answer": "no", "label": datetime.date(2020, 1, 2)})
    connect(server.url).score([prompt], ["Then"], [[2]])
    assert server.seen[0].body["labels"] == ["2020-01-02"]


def test_a_service_that_gives_scalars_gets_one_query_a_request(server):
    server.script = [first_query_only] * 5
    reward = connect(server.url, retries=0)
    assert reward.score(*BATCH) == reward.score(*BATCH) == SCORES
    assert [len(request.body["query"]) for request in server.seen] == [2, 1, 1, 1, 1]


def test_a_redirect_is_followed(server):
    server.script = [reply("", 307, {"Location": "/moved"})]
    assert connect(server.url, retries=0).score(*BATCH) == SCORES


def test_a_local_service_is_not_asked_through_a_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    connect(server.url).score(*BATCH)
    assert server.seen[0].path == "/get_reward"  # a proxy would get the whole address


def test_transient_failures_are_retried_with_longer_pauses(server, pauses):
    server.script = [reply("busy", 503), hang_up, reply({"rewards": [1]}), reply("", 408)]
    assert connect(server.url).score(*BATCH) == SCORES
    assert pauses == [1, 2, 4, 8]


def test_retry_after_is_honoured_up_to_a_limit(server, pauses):
    server.script = [reply("", 429, {"Retry-After": wait}) for wait in (7, 3600, "Fri, 01 Jan 2027")]
    assert connect(server.url).score(*BATCH) == SCORES
    assert pauses == [7, 30, 4]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (reply("out of memory", 500), "HTTP 500: 'out of memory'"),
        (reply({"rewards": [1, 2, 3]}), r"3 score\(s\) for 2 answer"),
        (reply({"rewards": [1, "high"]}), "'high' for answer 2"),
        (reply({"rewards": [None, 1]}), "null for answer 1"),
        (reply('{"rewards": [1, NaN]}'), "NaN for answer 2"),
        (reply({"rewards": None}), "not a list"),
        (reply({"scores": [1, 2]}), 'not JSON that holds "rewards"'),
        (reply([1, 2]), 'not JSON that holds "rewards"'),
        (reply("<html>Sign in</html>"), "Sign in"),
        (reply('{"rew', headers={"Content-Length": 99}), "could not be reached"),
        (hang_up, "could not be reached"),
    ],
)
def test_a_lasting_fault_is_an_error_and_never_a_score(server, pauses, fault, message):
    server.script = [fault] * 3
    with pytest.raises(RewardError, match=f"{server.url} .*{message}.*after 3 attempt"):
        connect(server.url, retries=2).score(*BATCH)
    assert (len(server.seen), pauses) == (3, [1, 2])


@pytest.mark.parametrize("fault", [slow, trickle])
def test_a_slow_service_times_out(server, fault):
    server.script = [fault]
    with pytest.raises(RewardError, match=r"did not reply within 0\.2 s"):
        connect(server.url, timeout=0.2, retries=0).score(*BATCH)


@pytest.mark.parametrize("status", [400, 401, 404, 422])
def test_a_refused_request_is_not_repeated(server, status):
    server.script = [reply("no", status)]
    with pytest.raises(RewardError, match=f"HTTP {status}: 'no'"):
        connect(server.url).score(*BATCH)
    assert len(server.seen) == 1


def test_the_answer_that_a_service_fails_on_can_be_skipped_but_an_outage_cannot(server):
    server.usual = lambda h: (reply("boom", 500) if "Hi café" in h.body["query"] else by_length)(h)
    with pytest.raises(RewardError, match=r"reward\.on_error: skip"):
        connect(server.url).score(*BATCH)
    reward = ServiceReward(RewardSource(url=server.url), Context(skips=True))
    first, second = reward.score(*BATCH)
    assert first == 5 and isinstance(second, Failure) and "' café'" in second.message
    server.usual = reply("down", 503)
    with pytest.raises(RewardError, match="HTTP 503"):
        reward.score(*BATCH)


def test_a_service_that_goes_away(server, pauses):
    reward = connect(server.url, retries=1)
    assert reward.score(*BATCH) == SCORES
    server.shutdown()
    server.server_close()
    with pytest.raises(RewardError, match=r"could not be reached.*refused"):
        reward.score(*BATCH)
    assert pauses == [1]


@pytest.mark.parametrize("status", [200, 403, 500])
def test_credentials_are_sent_and_never_shown(server, caplog, status):
    caplog.set_level(logging.INFO)
    server.script = [reply("hunter2 is wrong for /get_reward?key=sesame", status)]
    reward = connect(server.url.replace("//", "//me:hunter2@") + "?key=sesame", retries=0)
    with pytest.raises(RewardError, match=server.url) as failure:
        reward.score(*BATCH)
    shown = "".join(traceback.format_exception(failure.value))
    assert "hunter2" not in shown + caplog.text
    assert "sesame" not in shown
    assert server.seen[0].path == "/get_reward?key=sesame"
    assert server.seen[0].headers["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()


@pytest.mark.parametrize("url", ["http://", "http://me:hunter2/x@127.0.0.1/", "http://127.0.0.1:99999/"])
def test_a_malformed_address_is_refused_at_once(url):
    with pytest.raises(InputError, match="not a valid address") as failure:
        connect(url)
    assert "hunter2" not in str(failure.value)


def test_a_service_of_openrlhfs_gets_the_sequence_as_the_actor_saw_it(server):
    asked = Prompt("Hi", CHAT.encode("[user]Hi[assistant]"), [{"role": "user", "content": "Hi"}])
    batch = [asked], ["Yo"], [CHAT.encode("Yo</s>", add_special_tokens=False)]
    settings = RewardSource(url=server.url, convention="openrlhf")
    ServiceReward(settings, Context(actor_tokenizer=lambda: CHAT)).score(*batch)
    sent = server.seen[0].body
    assert (sent["query"], sent["prompts"]) == (["<s>[user]Hi[assistant]Yo</s>"], ["<s>[user]Hi[assistant]"])
    server.script.append(reply("no assistant turn", 400))
    with pytest.raises(RewardError, match=r"reward\.convention: openrlhf"):
        connect(server.url).score(*batch)
    assert server.seen[1].body["query"] == ["HiYo"]
