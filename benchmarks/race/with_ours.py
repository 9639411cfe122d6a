"""Trains an entry with our GRPO, guards, judge and evaluation included. Overrides are keys of the config."""

from pathlib import Path

import rlhf
from benchmarks.race.entry import Entry


def save_marks(entry: Entry) -> None:
    """A checkpoint at each mark would bring a probe by the judge with it, and so time a different run."""
    from rlhf.loop.task import Step, StepPlan
    from rlhf.runs.export import export, export_adapter
    from rlhf.tasks.rl.task import RLTask

    take_step, write = RLTask.step, export_adapter if entry.task.lora_rank else export

    def step(task: RLTask, plan: StepPlan) -> Step:
        taken = take_step(task, plan)
        if folder := entry.mark(plan.step):
            write(task.actor, task.parts.sampler.vocabulary, folder, task.engine.ranks)
        return taken

    RLTask.step = step


def train(entry: Entry) -> None:
    task, run = entry.task, Path(entry.folder) / "run"
    config = rlhf.Config(
        output_dir=str(run),
        seed=entry.seed,
        algorithm="grpo",
        actor={"model": entry.model, "learning_rate": task.learning_rate, "lora_rank": task.lora_rank},
        reward={"function": task.reward},
        data={
            "path": task.training_rows(),
            "chat_template": not isinstance(task.split()[1][0]["prompt"], str),
        },
        generation={
            "max_answer_tokens": task.max_answer_tokens,
            "temperature": task.temperature,
            "stop_strings": list(task.stops),
        },
        train={
            "steps": task.steps,
            "stop_after": entry.steps,
            "batch_size": task.batch_size,
            "dtype": "fp32",
        },
        group={"size": task.group_size},
    )
    run_it = rlhf.train  # first, so that the package is loaded as a user's program loads it
    save_marks(entry)
    print(run_it(config, overrides=entry.overrides, progress=False).message)
    entry.weights(entry.steps).symlink_to(run.absolute() / "actor")


if __name__ == "__main__":
    train(Entry.from_command_line())
