"""Servers that do not fit, lose an update, answer wrongly or die; and weights that are undone."""

import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import rlhf
from rlhf.config import with_overrides
from tests.helpers import ROOT, config_file, configure, decisions, rows, ruin_a_weight, tiny_model, train_with
from tests.processes import Command
from tests.serving.server import SMALL, Server, servers_of

pytestmark = pytest.mark.xdist_group("serving")
LORA = "actor.lora_rank=4"


def refusal(config, **options):
    with pytest.raises(rlhf.InputError) as raised:
        rlhf.train(config, **options)
    return str(raised.value)


def after_step(number, act):
    return [lambda row: act() and None if row["step"] == number else None]


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (["generation.engine=vllm", "generation.top_p=0.9"], "top_p: 1"),
        (["train.steps_ahead=1"], "generation.engine: vllm"),
        (["generation.engine=builtin", "generation.url=http://127.0.0.1:1"], "set engine: vllm"),
        (["vllm.arguments=[--host=0.0.0.0]"], "remove --host"),
        (["vllm.arguments=[--hf-token, secret]"], "HF_TOKEN"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, fix):
    with pytest.raises(rlhf.InputError, match=fix):
        with_overrides({"actor": {"model": "a"}, "reward": {"model": "r"}, "data": {"path": "d"}}, settings)


def test_every_missing_flag_is_named_at_once(world, server, tmp_path):
    flags, environment = ("--max-model-len", "16", "--data-parallel-size", "2"), {"VLLM_SERVER_DEV_MODE": "1"}
    server.restart(world / "actor", *flags, usual=[], environment=environment)
    message = refusal(server.config(world, tmp_path, "actor.lora_rank=12", "vllm.sleep=true"))
    for flag in (
        "--logprobs-mode processed_logprobs",
        "--generation-config vllm",
        "--max-model-len",
        "--enable-lora --max-lora-rank 16",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
        "--data-parallel-size 1",
        "--enable-sleep-mode",
    ):
        assert flag in message


def test_a_server_that_cannot_do_is_refused_before_step_1(world, server, tmp_path):
    def message(*settings):
        return refusal(server.config(world, tmp_path / "run", LORA, *settings))

    server.set(wrong=["misreport"])
    assert "--logprobs-mode processed_logprobs" in message()
    server.set(version="0.9.2")
    assert "Install vLLM 0.16" in message()
    server.restart(world / "actor", environment={})
    assert "VLLM_SERVER_DEV_MODE=1" in message()
    tiny_model(world, tmp_path / "other", "llama")
    server.restart(tmp_path / "other")
    assert f"afresh as `vllm serve {world / 'actor'}`" in message()
    assert "no program 'no-vllm'" in message(
        "generation.url=null", "generation.engine=vllm", "vllm.command=no-vllm"
    )
    assert "status 1" in message("generation.url=null", "generation.engine=vllm", "vllm.command='false'")


@pytest.mark.parametrize("settings", [(), (LORA,)], ids=["whole", "adapter"])
def test_a_dropped_update_is_found_far_below_the_noise(world, server, tmp_path, settings):
    server.restart(world / "actor", "--dtype", "bfloat16")
    rate = f"actor.learning_rate={1e-4 if settings else 5e-6}"
    config = server.config(world, tmp_path / "once", rate, *settings)
    assert rlhf.train(config, callbacks=after_step(1, lambda: server.set(dropped_updates=1))).steps == 3
    assert len(server.asked("/v1/load_lora_adapter" if settings else "/collective_rpc")) == 4

    server.restart(world / "actor", "--dtype", "bfloat16")
    config = server.config(world, tmp_path / "always", rate, *settings)
    message = refusal(config, callbacks=after_step(1, lambda: server.set(dropped_updates=9)))
    assert "still answers with earlier ones" in message and "Step 1 is saved" in message


@pytest.mark.parametrize("ahead", [0, 1])
def test_wrong_replies_are_tried_again(world, server, tmp_path, ahead):
    settings = "train.batch_size=4", "vllm.timeout=3", "vllm.retries=5", f"train.steps_ahead={ahead}"
    # Only a batch from the present weights can show misreported log-probabilities by itself.
    wrong = ["error", "garble", "cut", "error" if ahead else "misreport", "error" if ahead else "hang"]
    rlhf.train(
        server.config(world, tmp_path, *settings), callbacks=after_step(1, lambda: server.set(wrong=wrong))
    )
    assert len(server.asked("/version")) > 4
    assert ahead or server.asked("/abort_requests")  # the request that hangs would keep the prefix cache
    assert all(row["applied"] and row["importance_weight"] > 0.8 for row in rows(tmp_path))


def test_a_rollback_reaches_the_server_and_undone_answers_are_thrown_away(world, server, tmp_path):
    def ruin(trainer, step):
        if step == 3:
            ruin_a_weight(trainer.task.learners["critic"])

    settings = (
        "algorithm=ppo",
        "train.batch_size=2",
        "train.steps=7",
        "train.steps_ahead=1",
        "actor.learning_rate=1e-3",
    )
    assert train_with(server.config(world, tmp_path, *settings), ruin).status == "completed"
    assert ("non_finite", "rollback") in decisions(tmp_path)
    back = next(event["step"] for event in rows(tmp_path, "events") if event["action"] == "rollback")
    after, later = rows(tmp_path)[back], rows(tmp_path)[back + 1]
    assert (after["updates_behind"], later["updates_behind"]) == (0, 1)
    assert after["sampler_gap"] < 1e-4 and abs(after["kl"]) < 1e-3


def test_a_dead_server_saves_the_run_and_a_resume_reaches_the_next(world, server, tmp_path):
    doomed, log = Server(world / "actor"), tmp_path / "log"
    settings = *SMALL, LORA, "actor.learning_rate=3e-3", "train.steps=500", "vllm.start_timeout=1"
    config = config_file(world, tmp_path / "run", *settings, f"generation.url={doomed.url}")
    with Command(log, "train", config, "log.print_answers_every=2") as command:
        command.wait_until_it_says("Assistant:")
        doomed.kill()
        assert command.status() == 2
    assert "is saved" in " ".join(command.output.split()) and "Traceback" not in command.output
    done = len(rows(tmp_path / "run"))
    rlhf.train(config, overrides=[f"generation.url={server.url}", f"train.steps={done + 1}"], resume=True)
    resumed = rows(tmp_path / "run")[done]
    assert resumed["sampler_gap"] < 1e-4 and resumed["kl"] != 0
    without = ["generation.url=null", "generation.engine=builtin", f"train.steps={done + 2}"]
    assert rlhf.train(config, overrides=without, resume=True).steps == done + 2


STARTED = "generation.engine=vllm", f"vllm.command={sys.executable} -m benchmarks.serving.stand_in"


def test_a_server_of_the_runs_own_is_started_again_if_it_is_killed(world, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    seen = []

    def kill():
        (server,) = (process for process in servers_of(tmp_path) if process.name() != "sh")
        seen.extend(
            connection.laddr.ip for connection in server.net_connections() if connection.status == "LISTEN"
        )
        server.kill()

    # The actor's trunk is not what its folder holds, so the server is started on a copy of it.
    config = configure(
        world, tmp_path, *SMALL, *STARTED, LORA, "actor.quantize=nf4", "actor.learning_rate=3e-3"
    )
    assert rlhf.train(config, callbacks=after_step(1, kill)).steps == 3
    assert seen == ["127.0.0.1"] and (tmp_path / "vllm.log").read_text().count("--port") == 2
    assert all(row["sampler_gap"] < 1e-3 for row in rows(tmp_path)) and not servers_of(tmp_path)


def test_a_run_that_is_killed_takes_its_server_with_it(world, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(world / "actor")
    get_peft_model(base, LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    config = config_file(world, tmp_path / "run", *SMALL, *STARTED, f"actor.model={tmp_path / 'adapter'}")
    with Command(tmp_path / "log", "train", config, PYTHONPATH=ROOT) as command:
        command.wait_until_it_says("is not up yet")
        started = servers_of(tmp_path / "run")
        command.send(signal.SIGKILL)
    psutil.wait_procs(started, timeout=5)
    assert started and not servers_of(tmp_path / "run")
    # vLLM cannot serve an adapter's folder, so it was given the merged model.
    assert Path(shlex.split((tmp_path / "run" / "vllm.log").read_text())[4], "config.json").is_file()
