"""Each scenario returns its figures, and raises AssertionError where the trainer has failed it."""

import json
import shutil
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from safetensors.torch import load_file

from benchmarks.two_nodes.cluster import Cluster, Node, wait_until
from rlhf.reports.diagnose import diagnose

STEPS, SAVE_EVERY, FAULT_AFTER, RANK_TIMEOUT = 6, 2, 3, 10
_RL = (f"train.steps={STEPS}", f"checkpoint.every={SAVE_EVERY}", "checkpoint.keep=9", "eval.answers=0")
_PIPELINE = (
    "pipeline.sft.train.steps=6",
    "pipeline.reward.train.steps=12",
    "pipeline.rl.train.steps=2",
    "pipeline.rl.actor.learning_rate=1e-5",
    "pipeline.rl.eval.answers=0",
    "actor.learning_rate=1e-3",
    "reward.learning_rate=1e-3",
    "eval.answers=8",
    "guards.enabled=false",
)


@dataclass
class Scenarios:
    cluster: Cluster
    world: Path
    folder: Path
    ranks: tuple[int, int]

    def pipeline(self) -> str:
        self._finish(self._start("pipeline", self._pipeline("pipeline")))
        stages = [self._run("pipeline") / stage for stage in ("1-sft", "2-reward", ".")]
        return ", ".join(f"{result['steps']} steps {result['status']}" for result in map(_result, stages))

    def no_shared_disk(self) -> str:
        nodes = self._start("unshared", self._pipeline("unshared"), hidden=self.folder / "runs")
        assert all(node.status() and "cannot see" in "".join(node.errors) for node in nodes), nodes[0].output
        assert "Stage 1" not in nodes[0].output and not self._run("unshared").exists()
        return nodes[0].errors[0]

    def undisturbed(self) -> str:
        nodes = self._start("undisturbed", self._rl("undisturbed"))

        def written_by(step: int) -> dict[int, int]:
            """The kernel's count for each rank, of all that it has written to disk."""
            wait_until(lambda: self._steps("undisturbed") >= step, *nodes)
            ranks = [process for node in nodes for process in node.ranks()]
            return {int(rank.environ()["RANK"]): rank.io_counters().write_bytes for rank in ranks}

        before, after = written_by(2 * SAVE_EVERY - 1), written_by(2 * SAVE_EVERY + 1)
        self._finish(nodes)
        megabytes = [(after[rank] - before[rank]) / 1e6 for rank in sorted(after)]
        over = max(megabytes) / (sum(megabytes) / len(megabytes))
        figures = f"MB written by each rank over one checkpoint: {', '.join(f'{mb:.2f}' for mb in megabytes)}"
        assert over < 1.5, figures
        return f"{figures}; the most is {over:.2f} times an even share"

    def killed(self) -> str:
        """The second node dies, launcher and all, and comes back. Nobody passes --resume."""
        arguments = self._rl("killed")
        first, second = self._start("killed", arguments, restarts=1)
        wait_until(lambda: self._steps("killed") >= FAULT_AFTER, first, second)
        second.kill()
        named = wait_until(lambda: first.errors, first)
        again = self.cluster.start("killed-again", 1, arguments, self.ranks, restarts=1)
        self._finish([first, again])
        assert len(first.errors) == 1 and "on node1" in first.errors[0], first.errors
        assert "Traceback" not in first.output and "Resuming" in first.output, first.output
        gap = self._gap("killed")
        assert gap == 0, f"The weights differ by {gap:.1e}."
        return f"the same weights as undisturbed, to the bit; after {named:.0f} s, {first.errors[0]}"

    def frozen(self) -> str:
        first, second = self._start("frozen", self._rl("frozen", f"train.rank_timeout={RANK_TIMEOUT}"))
        wait_until(lambda: self._steps("frozen") >= FAULT_AFTER, first, second)
        second.signal_all(signal.SIGSTOP)
        named = wait_until(lambda: first.errors, first)
        assert first.status() and len(first.errors) == 1 and "on node1: silent" in first.errors[0], (
            first.errors
        )
        second.kill()
        report = diagnose(self._run("frozen"))
        assert report.verdict == "stalled" and "node1" in report.summary, report.summary
        return f"with a limit of {RANK_TIMEOUT} s, after {named:.1f} s, {first.errors[0]}"

    def first_frozen(self) -> str:
        """The node with the store and the folder freezes, and the other gets SIGTERM. No limit is set."""
        first, second = self._start("first-frozen", self._rl("first-frozen"))
        wait_until(lambda: self._steps("first-frozen") >= FAULT_AFTER, first, second)
        first.signal_all(signal.SIGSTOP)
        start, ranks = time.monotonic(), second.ranks()
        second.signal_launcher(signal.SIGTERM)
        ended = wait_until(lambda: not any(rank.is_running() for rank in ranks))
        assert len(second.errors) == 1 and "Rank 0 on node0" in second.errors[0], second.output
        assert "forcefully" not in second.output, second.output
        wait_until(lambda: time.sleep(1) or diagnose(self._run("first-frozen")).verdict == "stalled")
        stalled = time.monotonic() - start
        first.kill()
        second.kill()
        return f"the others ended after {ended:.0f} s, and the report said stalled after {stalled:.0f} s"

    def three_ranks(self) -> str:
        return self._resumed("three", (2, 1))

    def one_rank(self) -> str:
        return self._resumed("one", (1,))

    def _resumed(self, name: str, ranks: tuple[int, ...]) -> str:
        """From the undisturbed run's checkpoint before its last."""
        run = shutil.copytree(self._run("undisturbed"), self._run(name))
        for gone in ("actor", "critic", f"checkpoints/step-{STEPS:06}"):
            shutil.rmtree(run / gone)
        nodes = self._start(name, [*self._rl(name), "--resume"], ranks=ranks)
        self._finish(nodes)
        assert f"after step {STEPS - SAVE_EVERY}" in nodes[0].output, nodes[0].output
        gap, moved = self._gap(name), _gap(self.world / "actor", run / "actor")
        assert gap < moved / 20, f"The weights differ by {gap:.1e}, and training moved them by {moved:.1e}."
        return f"weights within {gap:.1e} of undisturbed; training moved them by {moved:.1e}"

    def _start(self, name: str, arguments: list[str], ranks: tuple[int, ...] = (), **options) -> list[Node]:
        ranks = ranks or self.ranks
        return [self.cluster.start(name, node, arguments, ranks, **options) for node in range(len(ranks))]

    def _finish(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            assert node.status() == 0, node.output[-3000:]

    def _rl(self, name: str, *overrides: str) -> list[str]:
        given = (f"reward.model={self.world / 'reward'}", f"data.path={self.world / 'prompts.jsonl'}")
        return ["train", self._config(name), *given, "critic.zero_stage=3", *_RL, *overrides]

    def _pipeline(self, name: str) -> list[str]:
        return ["pipeline", self._config(name), f"data.path={self.folder / 'pairs.jsonl'}", *_PIPELINE]

    def _config(self, name: str) -> str:
        settings = {
            "output_dir": str(self._run(name)),
            "actor": {"model": str(self.world / "actor"), "learning_rate": 3e-4, "zero_stage": 3},
            "generation": {"max_answer_tokens": 20},
            "goal": {"same_answers": True},
            "guards": {"probe_answers": 8},
            "train": {"warmup_steps": 0},
        }
        (path := self.folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
        return str(path)

    def _run(self, name: str) -> Path:
        return self.folder / "runs" / name

    def _steps(self, name: str) -> int:
        metrics = self._run(name) / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def _gap(self, name: str) -> float:
        return max(
            _gap(self._run(name) / model, self._run("undisturbed") / model) for model in ("actor", "critic")
        )


def _result(run: Path) -> dict:
    return json.loads((run / "result.json").read_text())


def _gap(first: Path, second: Path) -> float:
    one, other = (load_file(folder / "model.safetensors") for folder in (first, second))
    return max(float((one[name] - other[name]).abs().max()) for name in one)
