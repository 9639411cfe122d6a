"""Runs under DeepSpeed's launcher. Starting ranks is slow, so one launch goes through many scenarios."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import torch

import rlhf
from rlhf.config.schema import LearnerConfig
from rlhf.engine.start import start_engine
from rlhf.models.logits import BLOCK_ELEMENTS, CHUNK_ELEMENTS
from rlhf.runs import checkpoints
from tests.helpers import configure, function, ruin_a_weight, train_with

ONE_UPDATE = (
    "train.steps=1",
    "train.batch_size=5",
    "train.micro_batch_tokens=70",
    "actor.learning_rate=1e-3",
    "actor.ema=true",
    "actor.weight_decay=0.1",
)
LEAN = (
    "actor.lora_rank=4",
    "critic.lora_rank=4",
    "actor.gradient_checkpointing=true",
    "critic.gradient_checkpointing=true",
    "ppo.minibatches=2",
    "train.batch_size=3",
    "train.steps=2",
    "actor.ema=true",
)
OFFLOAD = (
    "actor.offload_optimizer=true",
    "critic.offload_optimizer=true",
    "reference.offload=true",
    "reward.offload=true",
)
STILL = (
    "train.dtype=bf16",
    "train.steps=1",
    "actor.ema=true",
    "actor.learning_rate=0",
    "critic.learning_rate=0",
    "reward.calibrate=false",
)
LORA = ("actor.lora_rank=4", "critic.lora_rank=4")
GROUPS = (
    "algorithm=grpo",
    "group.size=3",
    "group.redraws=1",
    "train.batch_size=9",
    "train.steps=2",
    "ppo.minibatches=2",
    "reward.cutoff_penalty=0",
    function("one_in_three"),
)
"""Every group lies on both ranks, and one that is replaced may move a row to the other rank."""
AUTO_RATE = (*GROUPS, "group.redraws=0", "actor.learning_rate=auto", "train.steps=7")
SERVED = (
    *GROUPS,
    "train.steps=3",
    "train.steps_ahead=1",
    "generation.engine=vllm",
    "generation.max_answer_tokens=8",
    f"vllm.command={sys.executable} -m benchmarks.serving.stand_in",
    "vllm.for_judge=true",
)
JUDGED = (
    "guards.probe_answers=32",
    "train.steps=3",
    "actor.learning_rate=3e-3",
    "actor.ema=true",
    function("letter_e"),
)
UNEVEN = ("guards.probe_answers=7", "generation.max_answer_tokens=12")
SMALL = ("generation.max_answer_tokens=24", "guards.probe_answers=8")


def stages(actor, critic=None):
    return f"actor.zero_stage={actor}", f"critic.zero_stage={actor if critic is None else critic}"


KILLED = (*stages(3), "train.steps=6", "checkpoint.every=2", "actor.ema=true", function("noisy"))


def pretraining(world):
    return f"pretrain.path={world / 'prompts.jsonl'}", "pretrain.column=prompt"


def stored_in_bf16(out):
    return f"actor.model={out / 'bf16_model'}", f"critic.model={out / 'bf16_model'}"


def ruin_at(ruined_step):
    return lambda trainer, step: step == ruined_step and ruin_a_weight(trainer.task.learners["actor"])


def nan_on_rank_one(trainer, step):
    """At step 2, one rank's actor gives NaN logits in its training pass."""
    if step == 2 and trainer.task.engine.ranks.rank == 1:

        def spoil(module, inputs, output):
            spoiled = torch.is_grad_enabled() and trainer.progress.step == 1
            return output * torch.nan if spoiled else output

        trainer.task.actor.module.transformer.lm_head.register_forward_hook(spoil)


def in_blocks(config):
    """The ranks have different numbers of blocks of logits, and of answers to decode in parts."""
    with (
        patch.dict(BLOCK_ELEMENTS, {True: 8000}),
        patch.dict(CHUNK_ELEMENTS, {True: 3000}),
        patch("rlhf.rollout.backend.answers_at_once", return_value=2),
    ):
        return rlhf.train(config)


def sharding_costs(config):
    """The collectives of one gather of 200 MB of weights, and the memory that a rank holds after it."""
    engine, world_group = start_engine(config)[0], torch.distributed.group.WORLD
    engine.frozen(torch.nn.Linear(2048, 2048), shard=True, offload=False)  # DeepSpeed's one-off costs
    memory = psutil.Process().memory_info().rss
    layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(50)))
    model = engine.frozen(layers, shard=True, offload=False)
    before = world_group._get_sequence_number_for_group()
    with model.inference(many_passes=True):
        collectives = world_group._get_sequence_number_for_group() - before
    held = psutil.Process().memory_info().rss - memory
    return SimpleNamespace(status={"collectives": collectives, "megabytes": held / 2**20})


def prefetching(config):
    """Whether the next layer is on its way while one runs that is larger than a bucket."""
    layers = torch.nn.Sequential(torch.nn.Embedding(51_000, 1000), torch.nn.Linear(1000, 1000))
    engine, seen = start_engine(config)[0], []
    model = engine.frozen(layers, shard=True, offload=False)
    weight = layers[1].weight  # looked up during a pass, it would be gathered
    layers[0].register_forward_pre_hook(lambda *_: seen.append(weight.ds_status.name))
    with model.inference():
        for _ in range(2):  # the first pass is traced
            model(torch.tensor([0]))
    engine.close()
    return SimpleNamespace(status=seen)


def short_of_memory(config):
    """What is logged over two rollouts of a model that does not fit twice in the free memory."""
    model = start_engine(config)[0].frozen(torch.nn.Linear(8, 8), shard=True, offload=False)
    with (
        patch.object(psutil, "virtual_memory", lambda: SimpleNamespace(available=100)),
        patch.object(logging.getLogger("rlhf"), "warning") as warning,
    ):
        for _ in range(2):
            with model.inference(many_passes=True):
                pass
    return SimpleNamespace(status=[call.args[0] for call in warning.call_args_list])


def live_tensors():
    gc.collect()
    return SimpleNamespace(status=sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))


def without_a_shared_disk(world, out):
    """Each rank works in a folder of its own, so one relative path names two places."""
    (node := out / f"node{os.environ['RANK']}").mkdir()
    with chdir(node):
        rlhf.train(configure(world, Path("run"), *SMALL, *KILLED, "train.steps=3"))
        return rlhf.train(configure(world, Path("run"), *SMALL, *KILLED), resume=True)


def in_the_background(config):
    """The checkpoints that are there after each step, when rank 1's disk takes until step 3 over step 1's."""
    released, seen, sync = threading.Event(), [], checkpoints._synced_checksum
    folder = Path(config.output_dir, "checkpoints")

    def slow_disk(path):
        assert "step-000001" not in str(path) or os.environ["RANK"] == "0" or released.wait(60)
        return sync(path)

    def before_step(trainer, step):
        if step == 2:
            trainer.timeline.save()
        if step == 3:
            seen.append((folder / "step-000001").exists())
            trainer.task.engine.ranks.gather(None)
            released.set()
        if step >= 3:
            trainer.timeline.checkpoints._writer.submit(int).result()  # the thread has nothing left to do
            trainer.task.engine.ranks.gather(None)
        if step == 4:
            seen.append((folder / "step-000001").exists())

    with patch.multiple(checkpoints, _BACKGROUND_BYTES=0, _synced_checksum=slow_disk):
        train_with(config, before_step)
    return SimpleNamespace(status=seen)


def device_waits(config):
    """Those of a pass without gradients, after a few updates."""
    import deepspeed

    engine = start_engine(config)[0]
    learner = engine.learner(torch.nn.Linear(8, 8), LearnerConfig(zero_stage=2))
    rows = torch.ones(2, 8, dtype=engine.dtype)
    for _ in range(3):
        learner.backward(learner(rows).sum())
        learner.step(0.0)
    with (
        learner.inference(many_passes=True),
        patch.object(deepspeed.get_accelerator(), "synchronize") as wait,
    ):
        learner(rows)
    return SimpleNamespace(status=wait.call_count)


def inside_mpirun(config):
    """It starts one launcher on each node, whose ranks all inherit its local rank."""
    with patch.dict(os.environ, OMPI_COMM_WORLD_LOCAL_RANK="0"):
        start_engine(config)[0].learner(torch.nn.Linear(8, 8), LearnerConfig())
    return SimpleNamespace(status="started")


def stalled(config, fault):
    """In step 3 rank 1 loses its terminal, or its reward hangs. SIGTERM then goes to rank 0 alone."""
    rank = int(os.environ["RANK"])

    def score(completions, trainer_state):
        if trainer_state.global_step == 2:
            if fault == "SIGTERM" and rank == 0:  # which by then waits for the other
                threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
            if fault == "SIGINT" or (fault == "SIGHUP" and rank == 1):
                signal.raise_signal(getattr(signal, fault))
            if rank == 1 and fault != "SIGHUP":
                time.sleep(10_000)
        return [len(answer) for answer in completions]

    limit = 2 if fault == "time_limit" else None
    return rlhf.train(config, overrides={"reward.function": score, "reward.time_limit": limit})


def scenarios(world, out):
    def config(name, *overrides):
        return configure(world, out / name, *SMALL, *overrides)

    yield "costs", lambda name: sharding_costs(config(name, "train.gather_for_rollout=true"))
    yield "waits", lambda name: device_waits(config(name))
    yield "inside_mpirun", lambda name: inside_mpirun(config(name))
    yield "prefetching", lambda name: prefetching(config(name))
    yield "short_of_memory", lambda name: short_of_memory(config(name))
    yield "tensors_before", lambda name: live_tensors()
    for stage in range(4):
        yield f"stage{stage}", lambda name, s=stage: rlhf.train(config(name, *ONE_UPDATE, *stages(s)))
    yield "tensors_after", lambda name: live_tensors()
    yield (
        "per_token",
        lambda name: rlhf.train(config(name, *ONE_UPDATE, *stages(3), "train.gather_for_rollout=false")),
    )
    yield (
        "general",
        lambda name: rlhf.train(config(name, *ONE_UPDATE, *stages(3, 1), "train.fast_path=false")),
    )
    yield (
        "blocks",
        lambda name: in_blocks(config(name, *ONE_UPDATE, *stages(3), "train.gather_for_rollout=false")),
    )
    yield "mapped", lambda name: rlhf.train(config(name, *ONE_UPDATE, *stages(2, 0), *stored_in_bf16(out)))
    yield "uneven", lambda name: rlhf.train(config(name, *ONE_UPDATE, *UNEVEN))
    yield "lean", lambda name: rlhf.train(config(name, *LEAN, *OFFLOAD, *stages(3), *pretraining(world)))
    yield "groups", lambda name: rlhf.train(config(name, *GROUPS, "actor.zero_stage=3"))
    yield "auto", lambda name: rlhf.train(config(name, *AUTO_RATE, "actor.zero_stage=3"))
    yield "served", lambda name: rlhf.train(config(name, *SERVED, "actor.zero_stage=3"))
    yield "bf16", lambda name: rlhf.train(config(name, *stages(3, 0), "train.dtype=bf16"))
    for actor, critic in ((1, 2), (3, 3)):
        yield f"still{actor}", lambda name, b=(actor, critic): rlhf.train(config(name, *STILL, *stages(*b)))
    yield "still_lora", lambda name: rlhf.train(config(name, *STILL, *LORA, *stages(3, 2)))
    yield "nan_reward", lambda name: rlhf.train(config(name, *stages(3), function("nan_on_rank_one")))
    yield (
        "raises",
        lambda name: rlhf.train(
            config(name, *stages(3), "train.batch_size=2", function("raises_on_rank_one"))
        ),
    )
    yield "nan_logits", lambda name: train_with(config(name, *stages(3, 2)), nan_on_rank_one)
    empty = (
        "train.batch_size=2",
        "train.steps=6",
        "generation.min_answer_tokens=0",
        "generation.stop_tokens=['.']",
    )
    yield (
        "empty",
        lambda name: rlhf.train(
            config(
                name,
                *stages(3),
                *empty,
                f"data.path={out / 'mixed.jsonl'}",
                "data.held_out=0",
                "train.gather_for_rollout=false",
            )
        ),
    )
    rollback = ("train.steps=7", "checkpoint.every=2", "actor.ema=true")
    yield "rollback", lambda name: train_with(config(name, *stages(3, 2), *rollback), ruin_at(3))
    yield "judged", lambda name: rlhf.train(config(name, *stages(3), *JUDGED))
    yield "moved", lambda name: rlhf.train(config(name, *stages(3, 2), "train.steps=4"), resume=True)
    yield "spared", lambda name: rlhf.train(config(name, *KILLED))
    yield "killed", lambda name: rlhf.train(config(name, *KILLED), resume=True)
    yield "unshared", lambda name: without_a_shared_disk(world, out)
    yield "background", lambda name: in_the_background(config(name, "train.steps=4"))
    for fault in ("SIGHUP", "SIGTERM", "SIGINT", "time_limit"):
        yield fault, lambda name: stalled(config(name, *stages(3), "train.steps=9"), name)
    yield "callback", lambda name: rlhf.train(config(name), callbacks=[lambda row: row["step"] == 2])

    import deepspeed  # not above, since tests that do without it read these settings

    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    raw = ("train.dtype=fp16", "reward.calibrate=false", "guards.max_rollbacks=0")
    for actor, critic in ((3, 2), (0, 1)):
        both = stages(actor, critic)
        yield (
            f"overflow{actor}",
            lambda name, b=both: rlhf.train(
                config(name, *b, *raw, function("shifted"), "reward.weight=20", "train.steps=10")
            ),
        )
    yield (
        "lasting_overflow",
        lambda name: rlhf.train(config(name, *stages(2, 3), *raw, function("huge"), "train.steps=30")),
    )


def main(world, out, only):
    import deepspeed  # noqa: F401

    gc.freeze()  # DeepSpeed collects many times in each run, and need not walk through the libraries
    for name, scenario in scenarios(world, out):
        if only and name not in only:
            continue
        try:
            outcome = scenario(name).status
        except rlhf.InputError as error:
            outcome = f"error: {error}"
        (out / f"{name}.rank{torch.distributed.get_rank()}").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
