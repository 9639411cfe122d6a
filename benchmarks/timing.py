"""Times the phases of our training steps from outside, and runs measurements in fresh processes."""

import multiprocessing
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.measuring import quieten, read_rows
from rlhf.config import Config, with_overrides
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.engine.start import plain_engine
from rlhf.loop.observer import Observer
from rlhf.loop.trainer import Trainer
from rlhf.loop.updates import Updates
from rlhf.rollout import backend, sampler
from rlhf.tasks.train import assemble


def now() -> float:
    """On one thread of a CPU it is processor time, which other programs disturb less."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def peak_gigabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    # Not getrusage, whose figure a child takes over from its parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """So that each measurement has its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def print_profile(work: Callable[[], Any], lines: int = 14) -> None:
    """By kernel on a GPU, and by operator on a CPU."""
    on_gpu = torch.cuda.is_available()
    with profile(
        activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=not on_gpu
    ) as profiled:
        start = now()
        work()
        seconds = now() - start
    costs, calls = Counter(), Counter()
    if on_gpu:  # torch's own summary takes minutes over so many kernels
        for event in profiled.profiler.kineto_results.events():
            if event.device_type() == DeviceType.CUDA:
                costs[event.name()] += event.duration_ns() / 1e9
                calls[event.name()] += 1
    else:
        for event in profiled.key_averages():
            costs[event.key], calls[event.key] = event.self_cpu_time_total / 1e6, event.count
    print(f"       busy for {costs.total():.2f} of {seconds:.2f} s, in {calls.total():,} calls")
    for name, cost in costs.most_common(lines):
        print(f"       {cost / costs.total():5.1%} {calls[name]:6} {name.replace('at::native::', '')[:110]}")


def assembled(config: Config) -> Trainer:
    return assemble(config, plain_engine(config)[0], Observer(), Path(config.output_dir), resume=False)


@dataclass
class Timings:
    steps: list[Counter] = field(default_factory=list)
    """Seconds by phase; `step` is the whole."""
    resident_gb: list[float] = field(default_factory=list)
    peak_gb: float = 0.0
    answer_tokens: list[float] = field(default_factory=list)
    """Each step's mean, with the end token."""
    answers: list[dict[tuple[int, ...], list[int]]] = field(default_factory=list)
    """Each step's, by prompt."""
    probe_seconds: float = 0.0
    save_seconds: float = 0.0
    healthy: bool | None = None
    rows: list[dict] = field(default_factory=list)
    _current: Counter = field(default_factory=Counter)
    _started: float | None = None

    def watch(self, owner: Any, name: str, phase: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            try:
                return original(*args, **kwargs)
            finally:
                self._current[phase] += now() - start

        setattr(owner, name, timed)

    def lap(self) -> None:
        """Call between steps, and before the first."""
        if self._started is not None:
            self._current["step"] = now() - self._started
            self.steps.append(self._current)
        self.resident_gb.append(psutil.Process().memory_info().rss / 1e9)
        self._current, self._started = Counter(), now()


def time_our_steps(
    settings: dict[str, Any],
    overrides: list[str],
    with_probe: bool = True,
    with_profile: bool = False,
    prompts: list[Prompt] | None = None,
) -> Timings:
    """Trains with the guards on. `with_probe` then times a health probe and a checkpoint.

    Every step answers `prompts`, if they are given.
    """
    quieten()
    config = with_overrides(settings, overrides)
    folder = Path(config.output_dir)
    trainer = assembled(config)
    timings = Timings()
    task = trainer.task
    roll_out = task.roll_out

    if prompts:
        each = [prompt for prompt in prompts for _ in range(config.answers_per_prompt)]
        task._draws.at = lambda position, redraw: (each, Stream.TRAINING, position)

    def noting_answers(*arguments: Any, **options: Any) -> sampler.Rollout:
        rollout = roll_out(*arguments, **options)
        timings.answer_tokens.append(fmean(answer.tokens for answer in rollout.stats))
        timings.answers.append({tuple(answer.prompt.tokens): answer.tokens for answer in rollout.answers})
        return rollout

    task.roll_out = noting_answers
    trainer.timeline.checkpoints.wait()
    timings.watch(backend, "generate", "generation")
    timings.watch(task.parts.sampler, "replay_reference", "reference")
    timings.watch(task, "score", "reward")
    timings.watch(task.algorithm, "estimate", "critic")
    timings.watch(task.updater, "_actor_pass", "actor")
    timings.watch(Updates, "apply", "optimizers")
    timings.watch(trainer.supervisor, "review", "guards")
    timings.watch(trainer.timeline, "save", "checkpoints")
    with closing(trainer.recorder):
        trainer.run(interrupted=lambda: bool(timings.lap()))
        timings.lap()
        if with_profile:
            trainer.total_steps += 1
            print_profile(lambda: trainer.run(interrupted=lambda: False))
        if with_probe:
            start = now()
            timings.healthy = not task.verdict(trainer.progress.step).findings
            probed = now()
            trainer.timeline.save()
            trainer.timeline.checkpoints.wait()  # its thread takes from the same cores
            timings.probe_seconds, timings.save_seconds = probed - start, now() - probed
    timings.rows = read_rows(folder / "metrics.jsonl")
    timings.peak_gb = peak_gigabytes()
    return timings
