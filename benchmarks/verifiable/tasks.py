"""The tasks by name, and their reward."""

from benchmarks.verifiable import rota, rotate, sums

TASKS = {task.name: task for task in (sums.TASK, rotate.TASK, rota.TASK)}


def reward(prompts: list[str], completions: list[str], task: list[str]) -> list[float]:
    rows = zip(task, prompts, completions, strict=True)
    return [float(TASKS[name].is_right(prompt, answer)) for name, prompt, answer in rows]
