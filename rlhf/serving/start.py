"""From settings to servers that hold the actor, and have shown that they sample as they are asked to."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import mkdtemp
from zlib import crc32

import torch

from rlhf.config import Config
from rlhf.core.errors import InputError
from rlhf.core.launcher import Launch, find_launch
from rlhf.core.streams import Stream
from rlhf.data.prompt import Prompt
from rlhf.data.prompts import PromptSet
from rlhf.engine.base import Engine, Learner, Placed
from rlhf.models import files
from rlhf.models.four_bit import four_bit_layers
from rlhf.models.lora import is_adapter
from rlhf.models.room import RUN_ON_TOKENS
from rlhf.rollout.backend import Backend, Order
from rlhf.rollout.distribution import Distribution
from rlhf.rollout.floor import TokenFloor
from rlhf.rollout.sampler import Sampler
from rlhf.runs.export import export
from rlhf.runs.storage import writing
from rlhf.serving.backend import Serving
from rlhf.serving.canary import Canary
from rlhf.serving.nccl import NCCLTransfer
from rlhf.serving.needs import Needs
from rlhf.serving.process import ServerProcess
from rlhf.serving.servers import Servers
from rlhf.serving.transfers import AdapterTransfer, DiskTransfer, Transfer

_SCRATCH = ".vllm-"
_TYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_TRIAL_ANSWERS, _TRIAL_TOKENS, _TRIAL_TEMPERATURE = 4, 6, 2.0
"""Far from the model's own distribution, so that log-probabilities from before the temperature stand out."""

_STALE_HEAD = (
    "vLLM's build for CPUs does not reload an output head that is tied to the embeddings. The loss corrects "
    "for that until the gap passes vllm.tolerance. For a long run on such a server, use LoRA."
)


@contextmanager
def backend_for(
    config: Config,
    engine: Engine,
    actor: Learner,
    sampler: Sampler,
    prompts: PromptSet,
    note: Callable[[str], None],
) -> Iterator[Backend]:
    """The actor has to hold its starting weights. Collective."""
    if config.generation.engine == "builtin":
        yield sampler.backend
        return
    folder = Path(config.output_dir or ".")
    ranks, settings, vocabulary = engine.ranks, config.vllm, sampler.vocabulary
    needs, starts = _needs(config, engine, actor, prompts), not config.generation.urls
    with ExitStack() as stack:
        scratch = ranks.on_main(lambda: stack.enter_context(_scratch(settings.folder, folder)))
        model = needs.model
        if starts and not _is_as_stored(actor, config):
            export(actor, vocabulary, scratch / "start", ranks, engine.dtype)
            model = str(scratch / "start")

        def make_servers() -> Servers:
            if not ranks.is_main:
                return Servers([], [], settings, note)
            processes = _processes(config, engine, needs, model, folder) if starts else []
            return Servers(config.generation.urls, processes, settings, note)

        servers = ranks.together(make_servers)
        transfer: Transfer = AdapterTransfer(actor, ranks, servers, scratch)
        if not needs.adapter_rank:
            whole = NCCLTransfer if needs.nccl else DiskTransfer
            transfer = whole(actor, vocabulary, engine.dtype, ranks, servers, scratch)
        canary = Canary(prompts.train[0].tokens, needs.length, needs.model)
        judged = _judged_there(config, engine, needs, actor, sampler.reference)
        parts = servers, needs, transfer, canary, sampler.backend, judged
        backend = stack.enter_context(closing(Serving(settings, engine, actor, vocabulary, *parts, note)))
        ranks.together(torch.cuda.empty_cache)
        backend.connect()
        if needs.adapter_rank:
            backend.confirm_start()
        backend.attempt(actor, _trial(config, sampler, prompts.train[0]))
        how = "as an adapter" if needs.adapter_rank else f"whole, by {settings.transfer}"
        note(f"vLLM samples as the actor does. Weights go to it {how}.")
        is_tied = getattr(actor.module.transformer.config, "tie_word_embeddings", False)
        if is_tied and engine.device.type == "cpu" and not config.actor.lora_rank:
            note(_STALE_HEAD)
        yield backend


def _needs(config: Config, engine: Engine, actor: Learner, prompts: PromptSet) -> Needs:
    settings = config.vllm
    is_plain_lora = all(map(is_adapter, actor.shapes)) and not config.actor.lora_experts
    is_adapter_alone = is_plain_lora and settings.as_adapter
    shares_a_gpu = engine.device.type == "cuda" and not (config.generation.urls or settings.gpus)
    length = prompts.longest + config.generation.max_answer_tokens + RUN_ON_TOKENS
    needs = Needs(
        model=config.actor.model,
        length=min(length, files.context_length(actor.module.transformer.config) or length),
        adapter_rank=config.actor.lora_rank if is_adapter_alone else 0,
        nccl=settings.transfer == "nccl" and not is_adapter_alone,
        sleep=shares_a_gpu and not config.train.steps_ahead if settings.sleep is None else settings.sleep,
    )
    if needs.nccl and shares_a_gpu:
        raise InputError(
            "vllm.transfer: nccl cannot send from a GPU to itself. Give the server its own in vllm.gpus, or "
            "use disk."
        )
    return needs


def _is_as_stored(actor: Learner, config: Config) -> bool:
    """Whether vLLM would load the same model from `actor.model`."""
    module = actor.module
    is_changed = module.starts_from_adapter or four_bit_layers(module) or config.actor.special_tokens
    return bool(module.adapter_base) and not is_changed


def _judged_there(
    config: Config, engine: Engine, needs: Needs, actor: Learner, reference: Placed
) -> list[Placed]:
    is_faster = engine.device.type == "cuda" or bool(config.generation.urls)
    # A running server puts the adapter on a 16-bit base, which is not the model that QLoRA exports.
    is_another = bool(config.generation.urls and needs.adapter_rank and four_bit_layers(actor.module))
    if not (is_faster and not is_another if config.vllm.for_judge is None else config.vllm.for_judge):
        return []
    return [actor, reference] if needs.adapter_rank and config.reference.model is None else [actor]


def _processes(config: Config, engine: Engine, needs: Needs, model: str, folder: Path) -> list[ServerProcess]:
    settings, (name, revision) = config.vllm, files.name_and_revision(model)
    arguments = [name, *needs.flags, "--dtype", _TYPES[engine.dtype]]
    if revision:
        arguments += ["--revision", revision, "--tokenizer-revision", revision]
    if config.trust_remote_code:
        arguments.append("--trust-remote-code")
    processes = []
    for number, gpus in enumerate(settings.gpus or _gpus_of_the_ranks(engine)):
        environment, sizes = needs.environment, []
        if gpus:
            environment |= {"CUDA_VISIBLE_DEVICES": gpus}
            share = settings.memory_share or (0.9 if settings.gpus else 0.3)
            sizes = [
                "--tensor-parallel-size",
                str(gpus.count(",") + 1),
                "--gpu-memory-utilization",
                str(share),
            ]
        log = folder / (f"vllm-{number + 1}.log" if number else "vllm.log")
        processes.append(
            ServerProcess(settings.command, arguments + sizes + settings.arguments, environment, log)
        )
    return processes


def _gpus_of_the_ranks(engine: Engine) -> Sequence[str]:
    """On this node. A CPU gets one server, with none."""
    if engine.device.type != "cuda":
        return [""]
    ranks, visible = (find_launch() or Launch()).local_size, os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:ranks] if visible else [str(number) for number in range(ranks)]


def _trial(config: Config, sampler: Sampler, prompt: Prompt) -> Order:
    tokens = min(_TRIAL_TOKENS, config.generation.max_answer_tokens)
    settings = config.generation.model_copy(
        update={"temperature": _TRIAL_TEMPERATURE, "max_answer_tokens": tokens}
    )
    rows = range(sampler.whole_batch(_TRIAL_ANSWERS))
    distribution = Distribution(settings, TokenFloor(sampler.vocabulary, tokens // 2))
    return Order(
        [prompt for _ in rows], [(config.seed, int(Stream.PROBE), row) for row in rows], distribution
    )


@contextmanager
def _scratch(given: str | None, run: Path) -> Iterator[Path]:
    parent = Path(given).expanduser().absolute() if given else run.absolute()
    prefix = f"{_SCRATCH}{crc32(bytes(run.absolute())):08x}-" if given else _SCRATCH  # others may share it
    for left in parent.glob(f"{prefix}*"):  # by an attempt that was killed
        shutil.rmtree(left, ignore_errors=True)
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        path = Path(mkdtemp(prefix=prefix, dir=parent))
        path.chmod(parent.stat().st_mode & 0o777)  # the server may be another user's
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
