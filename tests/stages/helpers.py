"""Short runs of the stages before RL."""

from rlhf.config import with_overrides
from rlhf.loop.observer import Observer
from rlhf.tasks.train import observed_run
from rlhf.toy import dialogues
from tests.data.helpers import write_jsonl


def write_pairs(path):
    return write_jsonl(path, dialogues.preference_pairs())


class Listener(Observer):
    """Keeps the notes, and dies after the step `(stage number, step)`, as a killed process would."""

    def __init__(self, dies_at=None):
        super().__init__()
        self.notes, self._dies_at, self._stage = [], dies_at, 0

    def note(self, message):
        self.notes.append(message)

    def started(self, folder, step, total_steps):
        self._stage += 1

    def stepped(self, row, samples):
        if (self._stage, row["step"]) == self._dies_at:
            raise SystemExit

    def heard(self, text):
        return any(text in note for note in self.notes)


def shown(task):
    return [task.shown(row) for row in task.data.train]


def stage_config(task, model, data, folder, *overrides):
    settings = {
        "task": task,
        "output_dir": str(folder),
        "actor": {"model": str(model), "learning_rate": 1e-3},
        "data": {"path": str(data)},
        "train": {"steps": 4, "warmup_steps": 0},
        "eval": {"answers": 8},
    }
    rate = [] if task == "sft" else ["reward.learning_rate=1e-3"]
    return with_overrides(settings, [*rate, *overrides])


def run_stage(*arguments, resume=False, listener=None):
    return observed_run(stage_config(*arguments), resume, listener or Listener())
