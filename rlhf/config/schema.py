"""Every setting, with its type, default and meaning. `docs/config.md` is generated from these."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, field_validator, model_validator

from rlhf.config.data import DataConfig, PretrainConfig
from rlhf.config.defaults import defaults_for, fill_in
from rlhf.config.goal import GoalConfig
from rlhf.config.groups import GroupConfig
from rlhf.config.pipeline import STAGES, PipelineConfig, Stage, shares_of
from rlhf.config.reward import JUNK_KINDS, ONE_KIND, JunkKind, RewardConfig
from rlhf.config.section import Location, NamesModel, Section
from rlhf.config.vllm import VLLMConfig
from rlhf.core.findings import ADVICE, WARNINGS

FULL_LEARNING_RATE = 1e-5
LORA_LEARNING_RATE = 2e-4
_NO_START = "reward.model is required: the model that the reward model starts from"

Schedule = Literal[
    "constant",
    "constant_with_warmup",
    "warmup_stable_decay",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
]


class LearnerConfig(Section):
    learning_rate: float | None = Field(default=None, ge=0)
    """Default: 1e-5, or 2e-4 with LoRA. A critic trained the same way as the actor follows its rate."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's decay, on matrices only."""
    lora_rank: int = Field(default=0, ge=0)
    """Train LoRA adapters of this rank; 0 trains every weight."""
    lora_alpha: float | None = Field(default=None, gt=0)
    """The adapters' change is multiplied by this over the rank. Default: the rank."""
    lora_modules: str | Annotated[tuple[str, ...], PlainSerializer(list)] | None = None
    """Adapt only the linear layers whose name contains this text, or one of a list such as
    `[q_proj, v_proj]`. Default: all but the output head."""
    lora_experts: bool = False
    """Also adapt the [experts](memory.md#mixture-of-experts) of a mixture-of-experts model."""
    zero_stage: int = Field(default=0, ge=0, le=3)
    """DeepSpeed's ZeRO stage, under its launcher."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    offload_optimizer: bool = False
    """Keep the optimizer in host memory (ZeRO stages 1 to 3)."""

    @property
    def rate(self) -> float:
        """Under `auto`, the default, for the stages that have no policy to measure."""
        if isinstance(self.learning_rate, int | float):
            return self.learning_rate
        return LORA_LEARNING_RATE if self.lora_rank else FULL_LEARNING_RATE


class ActorConfig(NamesModel, LearnerConfig):
    model: Location
    """A causal language model, or a LoRA adapter of one."""
    learning_rate: Annotated[float, Field(ge=0)] | Literal["auto"] | None = None  # type: ignore[assignment]
    """A number, or [`auto`](algorithms.md#the-learning-rate), which is the default for RL in fp32.
    Otherwise the default is 1e-5, or 2e-4 with LoRA, and so is `auto` in fine-tuning."""
    quantize: Literal["nf4"] | None = None
    """Under LoRA, [hold the frozen weights in 4 bits](memory.md#qlora) (the `quantize` extra). The reference
    and a critic with LoRA follow."""
    lora_tokens: list[str] | None = None
    """Under LoRA, also train these tokens' embeddings. Default: in fine-tuning
    [those that are untrained](stages.md#new-tokens-under-lora), and in RL none."""
    ema: bool = False
    """Also export `actor_ema/`, a moving average of the weights."""
    ema_decay: float = Field(default=0.992, ge=0, lt=1)
    """The share of the average that each update keeps."""
    special_tokens: list[str] = Field(default_factory=list)
    """Tokens that fine-tuning added but the saved tokenizer lacks."""


class CriticConfig(NamesModel, LearnerConfig):
    model: Location | None = None
    """Default: the reward model if it is causal and has the actor's vocabulary, else the actor's trunk."""
    lora_rank: int = Field(default=0, ge=0)
    """Follows `actor.lora_rank` unless set; 0 trains every weight. A resumed run keeps the rank it had."""

    @model_validator(mode="before")
    @classmethod
    def _null_rank_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if (key, value) != ("lora_rank", None)}


class TrainableReward(LearnerConfig, RewardConfig):
    """The keys of a learner, and those below, are read by `rlhf reward` alone."""

    may_be_empty = True

    quantize: Literal["nf4"] | None = None
    """Under LoRA, hold the frozen weights in 4 bits. `rlhf reward` takes the actor's unless it is set."""
    lora_tokens: list[str] | None = None
    """Under LoRA, also train these tokens' embeddings. Default: those that are untrained."""
    junk: list[JunkKind] = Field(default_factory=lambda: list(JUNK_KINDS))
    """The [kinds of junk](stages.md#junk) that `rlhf reward` teaches it to rank last; `false` for none."""
    junk_weight: float = Field(default=0.5, ge=0)
    """The weight of that loss, beside the pairs'."""
    junk_yields: bool = True
    """Junk counts for less [where it contradicts the pairs](stages.md#junk). A resumed run keeps its own."""
    margin: float = Field(default=0.0, ge=0)
    """By how much the chosen answer should win, in a row with no `margin` of its own."""

    @field_validator("junk", mode="before")
    @classmethod
    def _all_or_none(cls, given: Any) -> Any:
        switches = {"true": JUNK_KINDS, "false": []}
        return switches.get(str(given).lower(), [given] if isinstance(given, str) else given)


class ReferenceConfig(NamesModel):
    model: Location | None = None
    """Default: the actor as loaded."""
    offload: bool = False
    """Keep it in host memory between uses."""


WHERE_TO_SAMPLE = {"engine", "url"}
"""The keys of `generation` that a run may change and still have the same scores."""


class GenerationConfig(Section):
    max_answer_tokens: int = Field(default=256, ge=1)
    """An answer is cut off here."""
    min_answer_tokens: int | None = Field(default=None, ge=0)
    """The floor, in content tokens. Default: a quarter of the reference's median length, but no more
    than 8 or than its shortest usual answer. With `goal.answer_words`, its lower end, up to 8."""
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy, which in training needs `guards.enabled: false`."""
    top_k: int = Field(default=0, ge=0)
    """0 is off."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """1 is off."""
    stop_tokens: list[int | str] = Field(default_factory=list)
    """More tokens that end an answer, as text or ids."""
    stop_strings: list[Annotated[str, Field(min_length=1, max_length=100)]] = Field(default_factory=list)
    """[Texts that end an answer](models.md#where-an-answer-ends), of any number of tokens."""
    end_markers: list[str] = Field(default_factory=list)
    """More spelled-out end markers, which count as no content."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """What samples the answers: our own decoder, or [vLLM](vllm.md)."""
    url: str | list[str] | None = None
    """A running vLLM server, or several. It implies `engine: vllm`. Without it the run starts one."""

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or []

    @model_validator(mode="after")
    def _engine_can_sample_this(self) -> Self:
        if self.urls and "engine" not in self.model_fields_set:
            self.engine = "vllm"
        if self.engine == "builtin" and self.urls:
            raise ValueError("url is the address of a vLLM server; set engine: vllm, or url: null")
        if not all(url.startswith(("http://", "https://")) for url in self.urls):
            raise ValueError("url must start with http:// or https://")
        if self.engine == "vllm" and (self.top_k or self.top_p < 1):
            raise ValueError(
                "vLLM does not say which tokens top_k and top_p left, so training could not match its "
                "sampling. Set top_k: 0 and top_p: 1, and lower the temperature if you need to"
            )
        return self


class TrainConfig(Section):
    steps: int = Field(default=300, ge=1)
    """Rollouts to train on."""
    data_passes: int | None = Field(default=None, ge=1)
    """Replaces `steps`: go through the prompts this many times."""
    stop_after: int | None = Field(default=None, ge=1)
    """Finish after this many applied steps, without shortening the schedule."""
    steps_ahead: int = Field(default=0, ge=0, le=1)
    """With 1, the next batch is sampled and scored [while this one trains](vllm.md#one-step-ahead)."""
    batch_size: int = Field(default=8, ge=1)
    """Answers a step, over all ranks. Under `grpo` and `rloo` the default is four groups."""
    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward pass; gradients accumulate over passes. Default: 384 on a CPU, 4096 on a GPU."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The compute type. `auto` is bf16 on a GPU that has it, else fp16; on a CPU fp32, or
    [bf16](speed.md#bf16-on-a-cpu) where that is faster."""
    schedule: Schedule = "constant_with_warmup"
    """The learning-rate schedule, as in transformers. Under `grpo` and `rloo` the default is
    `warmup_stable_decay`, which falls linearly over the last 40% of the steps."""
    warmup_steps: int = Field(default=10, ge=0)
    """Steps over which the learning rate rises. Under `grpo` and `rloo` the default is a thirtieth of
    `steps`, from 2 to 10."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm."""
    gather_for_rollout: bool | None = None
    """ZeRO-3: gather a model once a rollout, not once a token. Default: when it fits in free memory."""
    fast_path: bool = True
    """Use [the fast paths](architecture.md#fast-and-general-paths) where the model and device allow."""
    rank_timeout: float = Field(default=1800.0, gt=0)
    """Seconds for which [a rank may be silent](machines.md) before the others name it and end."""


class PPOConfig(Section):
    epochs: int = Field(default=1, ge=1)
    """Passes over a step's answers."""
    minibatches: int = Field(default=1, ge=1)
    """Updates in each pass."""
    clip: float = Field(default=0.2, gt=0)
    """The clip on the probability ratio."""
    clip_high: float | None = Field(default=None, gt=0)
    """The clip on a ratio that rises. Default: `clip`."""
    value_clip: float = Field(default=0.2, gt=0)
    """The clip on a value's change."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """GAE's λ."""
    entropy_bonus: float = Field(default=0.0, ge=0)
    """The weight of the entropy in the actor's objective."""
    whiten: bool = True
    """Whiten advantages over the whole batch."""

    @property
    def clips(self) -> tuple[float, float]:
        return self.clip, self.clip_high or self.clip


class KLConfig(Section):
    coefficient: float = Field(default=0.1, ge=0)
    """The penalty for a nat of KL from the reference, in σ of the reward."""
    target: float | None = Field(default=6.0, gt=0)
    """The KL per answer that the coefficient adapts to; null keeps it fixed."""
    early_stop: float | None = Field(default=0.05, gt=0)
    """End a step's updates once the policy has moved this far per token from the one that sampled."""


class GuardsConfig(Section):
    enabled: bool = True
    """false: still measured and reported, never acted on."""
    probe_every: int = Field(default=50, ge=1)
    """Steps between probes by the judge. Checkpoints, suspicious steps and a rise in KL get one too."""
    probe_answers: int = Field(default=64, ge=2)
    """Answers in the reward's calibration. The judge reads a quarter to twice as many."""
    max_rollbacks: int = Field(default=3, ge=0)
    """Rollbacks before the run stops."""
    warn_only: list[str] = Field(default_factory=list)
    """Kinds of finding that are reported and never acted on, as in `[mode_collapse]`."""

    @field_validator("warn_only", mode="before")
    @classmethod
    def _known_kinds(cls, given: Any) -> Any:
        kinds, choices = (
            [given] if isinstance(given, str) else given or [],
            sorted({*ADVICE, *WARNINGS} - {"non_finite"}),
        )
        for kind in kinds if isinstance(kinds, list) else ():
            if kind not in choices:
                raise ValueError(
                    f"'{kind}' cannot be turned into a warning; choose from {', '.join(choices)}"
                )
        return kinds


class CheckpointConfig(Section):
    every: int = Field(default=50, ge=1)
    """Steps between checkpoints."""
    keep: int = Field(default=2, ge=1)
    """Recent checkpoints kept, besides the last healthy and the best."""
    time_share: float | None = Field(default=0.05, gt=0, le=1)
    """Slow checkpoints are put off to take at most this share of the time. Off if only `every` is set."""

    @model_validator(mode="after")
    def _a_chosen_interval_is_kept(self) -> Self:
        if "every" in self.model_fields_set and "time_share" not in self.model_fields_set:
            self.time_share = None
        return self


class EvalConfig(Section):
    every: int = Field(default=100, ge=0)
    """Steps between evaluations; 0 evaluates only at the end."""
    answers: int = Field(default=64, ge=0)
    """Answers to held-out prompts in an evaluation; 0 turns evaluation off."""
    reward: RewardConfig | None = None
    """A second opinion that is never trained on, with the keys of `reward`. Its peak is exported."""

    @model_validator(mode="after")
    def _second_opinion_needs_answers(self) -> Self:
        if self.reward and not self.answers:
            raise ValueError("eval.reward has nothing to score while eval.answers is 0; raise it")
        return self


class LogConfig(Section):
    samples: int = Field(default=4, ge=0)
    """Answers of each step written to `samples.jsonl`, from as many prompts as there are."""
    print_answers_every: int = Field(default=0, ge=0)
    """Steps between printing those answers; 0 is never."""
    tensorboard: bool = False
    """Write the metrics, and tables of answers, for TensorBoard."""
    tensorboard_dir: Location | None = None
    """Default: `tensorboard/` in the run's folder."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project (the `wandb` extra)."""


class Config(Section):
    """A whole run. Sections may be given as dictionaries."""

    task: Literal[Stage, "pipeline"] = "rl"
    """What is trained. [`rlhf sft`, `rlhf reward` and `rlhf pipeline`](stages.md) set it."""
    output_dir: Location | None = None
    """Default: a new folder under `runs/`."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the prompt order, the samples and new weights."""
    algorithm: Literal["ppo", "grpo", "rloo"] = "ppo"
    """[`grpo` and `rloo`](algorithms.md) compare several answers to each prompt, and load no critic."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model, for every model of the run."""
    actor: ActorConfig
    critic: CriticConfig = Field(default_factory=CriticConfig)
    reference: ReferenceConfig = Field(default_factory=ReferenceConfig)
    reward: TrainableReward = Field(default_factory=TrainableReward)
    data: DataConfig
    pretrain: PretrainConfig = Field(default_factory=PretrainConfig)
    goal: GoalConfig = Field(default_factory=GoalConfig)
    generation: GenerationConfig = Field(default_factory=GenerationConfig)
    vllm: VLLMConfig = Field(default_factory=VLLMConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    ppo: PPOConfig = Field(default_factory=PPOConfig)
    group: GroupConfig = Field(default_factory=GroupConfig)
    kl: KLConfig = Field(default_factory=KLConfig)
    guards: GuardsConfig = Field(default_factory=GuardsConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    log: LogConfig = Field(default_factory=LogConfig)
    pipeline: PipelineConfig = Field(default_factory=PipelineConfig)

    @model_validator(mode="before")
    @classmethod
    def _reward_follows_actor(cls, given: Any) -> Any:
        """A reward model starts from the actor and is trained as it is, but for its rate and what is set."""
        if not isinstance(given, dict):
            return given
        if isinstance(reward := given.get("reward"), RewardConfig):  # such as another config's eval.reward
            reward = {key: getattr(reward, key) for key in reward.model_fields_set}
            given = given | {"reward": reward}
        actor, reward = given.get("actor") or {}, reward or {}
        if given.get("task") != "reward" or not isinstance(actor, dict) or not isinstance(reward, dict):
            return given
        shared = actor.keys() & {*LearnerConfig.model_fields, "quantize"} - {"learning_rate"}
        start = reward if reward.get("model") else actor
        if not start.get("model"):
            raise ValueError(_NO_START)
        named = {key: start[key] for key in ("model", "revision", "tokenizer") if key in start}
        reward = {key: actor[key] for key in shared} | reward | named
        return given | {"actor": actor if actor.get("model") else actor | named, "reward": reward}

    @model_validator(mode="after")
    def _task_has_its_inputs(self) -> Self:
        if self.task == "rl" and not self.reward.sources:
            raise ValueError(f"reward is required: {ONE_KIND}. To fine-tune without one, set task: sft")
        if self.task == "reward" and not self.reward.model:
            raise ValueError(_NO_START)
        if self.task == "pipeline" and self.pipeline.sets("rl", "data", "path"):
            return self
        for name in ("shares", "deepspeed_chat_split"):
            shares = getattr(self.data, name)
            stage = "rl" if self.task == "pipeline" else self.task
            if shares and not shares_of(shares)[STAGES.index(stage)]:
                raise ValueError(
                    f"data.{name}: '{shares}' leaves nothing for {stage}; raise its share above 0"
                )
        return self

    @model_validator(mode="after")
    def _defaults_follow_the_algorithm(self) -> Self:
        if self.task in ("rl", "pipeline"):
            fill_in(self, self.defaults)
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        generation = self.generation
        if generation.temperature == 0 and self.guards.enabled:
            raise ValueError(
                "generation.temperature 0 is greedy: the actor never tries another token, so it cannot "
                "learn and ends up empty or repeating itself. Use a temperature above 0"
            )
        if (generation.min_answer_tokens or 0) > generation.max_answer_tokens:
            raise ValueError("generation.min_answer_tokens is above generation.max_answer_tokens; lower it")
        if self.train.steps_ahead and generation.engine == "builtin" and self.task in ("rl", "pipeline"):
            raise ValueError(
                "train.steps_ahead needs a sampler that works while the actor trains. Set generation.engine: "
                "vllm, or train.steps_ahead: 0"
            )
        if self.train.steps_ahead and self.vllm.sleep:
            raise ValueError(
                "a server that samples ahead never sleeps; remove vllm.sleep or train.steps_ahead"
            )
        if self.ppo.minibatches > self.train.batch_size:
            raise ValueError("ppo.minibatches is above train.batch_size, so one would be empty; lower it")
        if extra := self.train.batch_size % self.answers_per_prompt:
            raise ValueError(
                f"train.batch_size counts answers, and {self.train.batch_size} do not divide into groups of "
                f"{self.group.size}. Set it to a multiple of group.size, such as "
                f"{self.train.batch_size - extra + self.group.size}, or change group.size"
            )
        return self

    @model_validator(mode="after")
    def _critic_follows_actor(self) -> Self:
        if "lora_rank" not in self.critic.model_fields_set:
            self.critic = self.critic.model_copy(update={"lora_rank": self.actor.lora_rank})
            self.critic.model_fields_set.discard("lora_rank")  # so that a resumed run may keep its own
        return self

    @model_validator(mode="after")
    def _quantized_weights_stay_frozen(self) -> Self:
        for name, settings in self.learners.items():
            if self.task == "pipeline" or not self.quantization_of(name):  # each stage is checked by itself
                continue
            if not settings.lora_rank:
                raise ValueError(
                    f"{name}.quantize needs LoRA, since weights in 4 bits cannot be trained. "
                    f"Set {name}.lora_rank, for example to 16"
                )
            if settings.zero_stage == 3:
                raise ValueError(
                    f"ZeRO stage 3 cannot shard weights in 4 bits. Set {name}.zero_stage to 2 or less, or "
                    "leave quantize out"
                )
        return self

    def quantization_of(self, learner: str) -> str | None:
        """A critic with LoRA follows the actor, so that the two can share one trunk."""
        if learner == "reward":
            return self.reward.quantize
        return self.actor.quantize if learner == "actor" or self.critic.lora_rank else None

    @property
    def defaults(self) -> dict[str, Any]:
        """Those that depend on other settings, by key."""
        return defaults_for(self.answers_per_prompt, self.train.steps)

    @property
    def has_critic(self) -> bool:
        return self.algorithm == "ppo" and self.task == "rl"

    @property
    def answers_per_prompt(self) -> int:
        return self.group.size if self.algorithm != "ppo" and self.task == "rl" else 1

    @property
    def learners(self) -> dict[str, ActorConfig | CriticConfig | TrainableReward]:
        if self.task == "reward":
            return {"reward": self.reward}
        return {"actor": self.actor, "critic": self.critic} if self.has_critic else {"actor": self.actor}

    @property
    def reward_zero_stage(self) -> int:
        return (self.critic if self.has_critic else self.actor).zero_stage

    @property
    def actor_learning_rate(self) -> float:
        return self.actor.rate

    @property
    def critic_follows_actor(self) -> bool:
        return self.critic.learning_rate is None and bool(self.critic.lora_rank) == bool(self.actor.lora_rank)

    @property
    def critic_learning_rate(self) -> float:
        return (self.actor if self.critic_follows_actor else self.critic).rate
