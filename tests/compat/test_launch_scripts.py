"""The shell scripts, against a `deepspeed` that only records how it was called."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlhf.compat.deepspeed_chat.settings import translate

CHECKOUT = Path(__file__).resolve().parents[2]
RECORDER = """
import json, os, sys
kept = ("PATH", "PYTHONPATH", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")
with open("call.json", "w") as call:
    json.dump({"argv": sys.argv[1:], **{name: os.environ.get(name) for name in kept}}, call)
print("to stdout", flush=True)
print("to stderr", file=sys.stderr)
sys.exit(int(os.environ.get("STATUS", 0)))
"""
# Like the real one, it starts the ranks as further processes and passes no signal on to them.
LAUNCHER_WITH_A_RANK = """
import os, signal, time
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.2)
    os.write(1, b"checkpoint saved\\n")
    os._exit(0)
if os.fork():
    os.wait()
else:
    signal.signal(signal.SIGTERM, save)
    os.write(1, b"training\\n")
    time.sleep(10)
"""


class Machine:
    """A copy of `launch/` and a working folder, both with spaces in their paths."""

    def __init__(self, root):
        self.checkout, self.work, self.bin = root / "the checkout", root / "my work", root / "bin"
        shutil.copytree(CHECKOUT / "launch", self.checkout / "launch")
        self.work.mkdir()
        self.bin.mkdir()
        for tool in ("bash", "dirname", "readlink", "mkdir", "tee", "cat", "pgrep"):
            if shutil.which(tool):
                (self.bin / tool).symlink_to(shutil.which(tool))
        self.install(RECORDER, self.bin)

    def install(self, code, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "deepspeed.py").write_text(code)
        (folder / "deepspeed").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$0.py" "$@"\n')
        (folder / "deepspeed").chmod(0o755)

    def start(self, script, *arguments, **environment):
        return subprocess.Popen(
            [self.checkout / "launch" / script, *arguments],
            cwd=self.work,
            env={"PATH": str(self.bin), **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, script, *arguments, **environment):
        process = self.start(script, *arguments, **environment)
        output, _ = process.communicate(timeout=20)
        return process.returncode, output

    @property
    def call(self):
        return json.loads((self.work / "call.json").read_text())

    def config(self, *arguments):
        assert self.run("opt_1.3b.sh", *arguments)[0] == 0
        assert self.call["argv"][:3] == ["--master_port", "12346", str(self.checkout / "launch/main.py")]
        return translate(self.call["argv"][3:], world_size=4)[0]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


@pytest.mark.parametrize("arguments", [[], [""] * 5])
def test_absent_and_empty_arguments_take_their_defaults(machine, arguments):
    config = machine.config(*arguments)
    assert config.actor.model == "AdamG012/chat-opt-1.3b-sft-deepspeed"
    assert config.critic.model == config.reward.model == "AdamG012/chat-opt-350m-reward-deepspeed"
    assert (config.actor.zero_stage, config.critic.zero_stage, config.output_dir) == (3, 3, "./output")
    assert (config.actor.learning_rate, config.critic.learning_rate, config.seed) == (9.65e-6, 5e-6, 1234)
    assert (config.train.batch_size, config.train.micro_batch_tokens, config.train.data_passes) == (4, 512, 2)
    assert (config.actor.ema, config.log.tensorboard) == (True, True)
    assert config.log.tensorboard_dir == "output/step3_tensorboard_logs"


def test_paths_with_spaces_and_flags_that_override_the_script(machine):
    config = machine.config(
        "my actor", "my critic", "2", "0", "out put/1", "--data_path", "a b", "--seed", "7"
    )
    assert (config.actor.model, config.critic.model, config.output_dir) == (
        "my actor",
        "my critic",
        "out put/1",
    )
    assert (config.actor.zero_stage, config.critic.zero_stage) == (2, 0)
    assert (config.data.path, config.seed) == ("a b", 7)
    assert (machine.work / "out put/1/training.log").is_file()


@pytest.mark.parametrize("option", [["--num_warmup_steps", "5"], ["train.warmup_steps=5"]])
def test_options_may_follow_fewer_than_five_arguments(machine, option):
    config = machine.config("lr=1e-5/actor", *option)
    assert (config.actor.model, config.actor.zero_stage, config.train.warmup_steps) == ("lr=1e-5/actor", 3, 5)


def test_the_log_is_appended_to_and_the_status_is_the_trainers(machine):
    for status in (3, 0):
        assert machine.run("opt_1.3b.sh", STATUS=str(status)) == (status, "to stdout\nto stderr\n")
    assert (machine.work / "output/training.log").read_text() == "to stdout\nto stderr\n" * 2


def test_an_unusable_output_folder_is_bad_input(machine):
    (machine.work / "output").touch()
    status, output = machine.run("opt_1.3b.sh")
    assert (status, output.count("\n")) == (2, 1)
    assert "Cannot write ./output/training.log" in output


def test_a_link_to_the_script_finds_the_checkout(machine):
    (machine.work / "link.sh").symlink_to(machine.checkout / "launch/opt_1.3b.sh")
    assert machine.run(machine.work / "link.sh")[0] == 0
    assert machine.call["argv"][2] == str(machine.checkout / "launch/main.py")


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.kill, signal.SIGHUP), (os.killpg, signal.SIGTERM)]
)
def test_a_signal_reaches_the_ranks_and_their_last_words_reach_the_log(machine, send, number):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("a shell cannot trap a signal that its parent ignores")
    machine.install(LAUNCHER_WITH_A_RANK, machine.bin)
    with machine.start("opt_1.3b.sh") as script:
        assert script.stdout.readline() == "training\n"
        send(script.pid, number)
        assert script.wait(timeout=5) == 128 + signal.SIGTERM
        assert (machine.work / "output/training.log").read_text() == "training\ncheckpoint saved\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_local_ranks_even_without_pgrep(machine, number):
    if signal.getsignal(number) == signal.SIG_IGN or not list(Path("/proc/self/task").glob("*/children")):
        pytest.skip("needs a signal that is not ignored, and Linux's list of a process's children")
    (machine.bin / "pgrep").unlink(missing_ok=True)
    machine.install(LAUNCHER_WITH_A_RANK, machine.bin)
    with machine.start("local.sh") as script:
        assert script.stdout.readline() == "training\n"
        script.send_signal(number)
        assert script.stdout.read() == "checkpoint saved\n"


@pytest.mark.parametrize("script", ["opt_1.3b.sh", "local.sh"])
def test_deepspeed_comes_from_the_path_and_else_from_the_checkout(machine, script):
    (machine.bin / "deepspeed").unlink()
    status, output = machine.run(script)
    assert (status, "make setup" in output, list(machine.work.iterdir())) == (2, True, [])
    machine.install(RECORDER, machine.checkout / ".venv/bin")
    machine.run(script)
    assert machine.call["PATH"] == f"{machine.checkout}/.venv/bin:{machine.bin}"
    machine.install(RECORDER, machine.bin)
    machine.run(script)
    assert machine.call["PATH"] == str(machine.bin)


@pytest.mark.parametrize(
    ("arguments", "passed_on"),
    [
        ([], ["QUICKSTART"]),
        (["", "--resume"], ["QUICKSTART", "--resume"]),
        (["output_dir=a b"], ["QUICKSTART", "output_dir=a b"]),
        (["my run.yaml", "train.steps=2"], ["my run.yaml", "train.steps=2"]),
    ],
)
def test_local_starts_two_ranks_with_the_cpu_settings(machine, arguments, passed_on):
    assert machine.run("local.sh", *arguments, STATUS="3")[0] == 3
    quickstart = str(machine.checkout / "configs/quickstart.yaml")
    launcher = ["--master_addr", "127.0.0.1", "--num_gpus", "2", "--module", "rlhf", "train"]
    assert machine.call == {
        "argv": launcher + [word.replace("QUICKSTART", quickstart) for word in passed_on],
        "PATH": str(machine.bin),
        "PYTHONPATH": str(machine.checkout),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
