"""Every setting, with its type, default, bounds and meaning."""

from dataclasses import dataclass, field
from typing import Any, Literal

Auto = Literal["auto"]
Role = Literal["actor", "critic", "reference", "teacher", "reward"]


def setting(
    default: Any,
    meaning: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
) -> Any:
    """A dataclass field. The bounds apply to a number, or to each number of a list."""
    metadata = {"meaning": meaning, "least": least, "above": above, "most": most}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder of the actor.")
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Compute type; auto is bfloat16 on a GPU, float32 on a CPU. Trained weights stay float32."
    )
    fused: bool | Auto = setting(
        "auto", "Fused kernels, by torch.compile, and the newest FlashAttention; auto is on for GPUs."
    )
    compile: bool = setting(False, "true is the same as fused: true.")

    def fuses(self, by_default: bool) -> bool:
        return self.compile or (by_default if self.fused == "auto" else bool(self.fused))


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = setting(
        (),
        "Prompt files (jsonl, json, parquet, arrow, csv, tsv, txt), saved datasets, or hf://owner/name:split.",
    )
    weights: tuple[float, ...] | None = setting(
        None, "Each entry's share of the prompts; null goes by size.", least=0
    )
    validation: tuple[str, ...] = setting((), "The same, to validate on.")
    encoding: str | None = setting(None, "Of text files; null is Unicode, or Windows-1252 with a warning.")
    prompt_key: str = setting("prompt", "Column of the prompt: text, or a list of chat messages.")
    answer_key: str = setting("answer", "Column passed to the reward as ground_truth; dots reach into it.")
    source_key: str = setting("data_source", "Column passed to the reward as data_source.")
    tools_key: str | None = setting("tools", "Column of tool schemas for the chat template.")
    template: Literal["auto", "chat", "none"] | str = setting(
        "auto",
        "Whether to apply the tokenizer's chat template (auto: if it has one), or a .jinja file to apply.",
    )
    template_args: dict[str, Any] = setting({}, "Arguments of the chat template, such as enable_thinking.")
    system: str | None = setting(None, "A system message for prompts that have none.")
    format: str = setting("{prompt}", "Wraps a text prompt, to add an instruction.")
    max_prompt_tokens: int = setting(1024, "Longest prompt, counted after the template.", least=1)
    overlong: Literal["drop", "error", "cut_left", "cut_right", "cut_middle"] = setting(
        "drop", "What happens to a longer prompt."
    )
    shuffle: bool = setting(True, "Take the prompts in a new order on each pass over the data.")


@dataclass(frozen=True)
class ValidationConfig:
    samples_per_prompt: int = setting(1, "Responses to each validation prompt: the k of pass@k.", least=1)
    max_new_tokens: int | None = setting(None, "Longest response; null takes the rollout's.", least=1)
    temperature: float = setting(0.0, "Sampling temperature; 0 is greedy.", least=0)
    top_p: float = setting(1.0, "Nucleus sampling; 1 is off.", above=0, most=1)
    top_k: int = setting(0, "Top-k sampling; 0 is off.", least=0)


@dataclass(frozen=True)
class RolloutConfig:
    engine: Literal["auto", "sglang", "vllm", "torch"] = setting(
        "auto",
        "What samples; auto is torch on a CPU, and on a GPU the first that can run the model.",
    )
    samples_per_prompt: int = setting(1, "Responses to each prompt.", least=1)
    max_new_tokens: int = setting(512, "Longest response.", least=1)
    temperature: float = setting(1.0, "Divides the logits, in sampling and in training.", above=0)
    top_p: float = setting(1.0, "Nucleus sampling; 1 is off.", above=0, most=1)
    top_k: int = setting(0, "Top-k sampling; 0 is off.", least=0)
    stop: tuple[str, ...] = setting((), "Strings that end a response.")
    ignore_eos: bool = setting(False, "Sample past the model's stop tokens.")
    max_sequences: int = setting(256, "Responses that one engine samples at once.", least=1)
    carry_over: float = setting(
        0.0, "Share of extra prompts in flight; the slowest groups go on in the next step.", least=0, most=1
    )
    drafting: bool = setting(
        True, "The torch engine guesses ahead when few responses run. The ids are the same."
    )
    tensor_parallel: int = setting(1, "Ranks that form one SGLang or vLLM engine.", least=1)
    expert_parallel: int = setting(1, "Ranks of one such engine that share out the experts.", least=1)
    memory_fraction: float | Auto = setting(
        "auto",
        "The engine's share of the device; auto is what the trainer leaves, at most 0.85.",
        above=0,
        most=1,
    )
    release: bool = setting(True, "Free the engine's KV cache and weights while the models train.")
    bucket_mb: float = setting(32.0, "Megabytes of weights that a rank receives at a time.", above=0)
    max_logprob_gap: float | Auto | None = setting(
        "auto",
        "A larger gap between engine and trainer in the first step stops the run; null is off.",
        above=0,
    )
    sglang_process: Literal["same", "child"] = setting(
        "same", "Run SGLang's scheduler in the rank's own process, or its public Engine in child processes."
    )
    sglang: dict[str, Any] = setting({}, "Passed to SGLang's ServerArgs.")
    vllm: dict[str, Any] = setting({}, "Passed to vLLM's EngineArgs.")
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    @property
    def longest_response(self) -> int:
        return max(self.max_new_tokens, self.validation.max_new_tokens or 0)


@dataclass(frozen=True)
class RewardConfig:
    function: str | tuple[str, ...] | None = setting(
        None,
        "One or a list of: gsm8k, math, dapo, numina, qa, auto (by data_source), file.py:name, module:name.",
    )
    weights: tuple[float, ...] | None = setting(None, "One for each function; null is 1 for all.")
    kwargs: dict[str, Any] = setting({}, "Extra keyword arguments, for the functions that take them.")
    model: str | None = setting(None, "A sequence classifier. With a function too, the scores add.")
    label: str | None = setting(None, "Score with this class's probability; null takes the only output.")
    workers: int = setting(4, "Calls of the function that run side by side on each rank.", least=1)
    concurrency: int | None = setting(
        None, "The same for an async function; null is 64, or workers if that has been changed.", least=1
    )
    special_tokens: bool = setting(
        False, "The response's text keeps its special tokens, but for the last stop."
    )
    on_error: Literal["stop", "score"] = setting(
        "stop", "When a call raises: save and stop, or treat it like one that ran out of time."
    )
    timeout: float = setting(30.0, "Seconds that one call may take.", above=0)
    timeout_score: float = setting(0.0, "The score of a call that runs out of time.")
    max_timeouts: float = setting(
        0.1, "The run stops when more than this share of a step's calls run out of time.", least=0, most=1
    )
    overlong_tokens: int = setting(0, "DAPO's penalty grows over this many final tokens; 0 is off.", least=0)
    overlong_penalty: float = setting(1.0, "That penalty at the length limit.", least=0)

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.function,) if isinstance(self.function, str) else self.function or ()

    @property
    def async_calls(self) -> int:
        return self.concurrency or (64 if self.workers == RewardConfig.workers else self.workers)


@dataclass(frozen=True)
class AgentConfig:
    tools: tuple[str, ...] = setting(
        (), "Functions as file.py:name or module:name, or verl's files of tools."
    )
    environment: str | dict[str, Any] | None = setting(
        None, "A class as file.py:Name, made once per episode; or a mapping from data source to class."
    )
    servers: tuple[str, ...] = setting(
        (), "MCP servers, each a command or a URL; their tools join the others."
    )
    function: str | None = setting(None, "An async function that drives each episode with an openai client.")
    concurrency: int = setting(256, "Live episodes on each rank.", least=1)
    max_calls: int = setting(8, "Tool calls in one turn.", least=1)
    max_turns: int = setting(8, "The policy's turns; rollout.max_new_tokens limits each.", least=1)
    max_tokens: int | None = setting(
        None, "All tokens after the prompt; null is what the model can read.", least=1
    )
    timeout: float = setting(30.0, "Seconds for one tool call or one step of an environment.", above=0)
    max_output_tokens: int = setting(1024, "A longer result is cut in the middle.", least=8)
    on_error: Literal["stop", "score"] = setting(
        "stop", "When an agent or environment raises: save and stop, or give the episode agent.failure_score."
    )
    failure_score: float = setting(
        0.0, "The score of a failed episode, and of one that a limit ends before it has a score."
    )
    max_failures: float = setting(
        0.5,
        "With on_error=score, the run stops if more than this share of a step's episodes raise.",
        least=0,
        most=1,
    )
    episodes_per_process: int = setting(
        1, "Episodes that share one process. More than 1 saves memory and gives up isolation.", least=1
    )

    @property
    def enabled(self) -> bool:
        return bool(self.tools or self.environment or self.servers or self.function)


@dataclass(frozen=True)
class AlgorithmConfig:
    advantage: str = setting(
        "gae",
        "gae, grpo, rloo, gdpo, gpg, reinforce_plus_plus(_baseline), none or file.py:name.",
    )
    gamma: float = setting(1.0, "Discount per token.", least=0, most=1)
    lam: float = setting(0.95, "GAE's lambda.", least=0, most=1)
    divide_by_std: bool = setting(True, "GRPO divides by the group's spread; false is Dr. GRPO.")
    critic: bool = setting(False, "Train a critic for an advantage of your own; gae always has one.")
    loss: str = setting("ppo", "ppo, gspo, cispo, sapo, plain, kl_cov, clip_cov or file.py:name.")
    aggregation: Literal[
        "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = setting("token-mean", "How the tokens' losses become one number.")
    loss_scale: int | None = setting(
        None, "Token divisor of seq-mean-token-sum-norm; null takes rollout.max_new_tokens.", least=1
    )
    clip_low: float = setting(0.2, "The ratio is clipped at 1 minus this.", least=0)
    clip_high: float = setting(0.2, "The ratio is clipped at 1 plus this.", least=0)
    clip_final: float | None = setting(
        None, "clip_low moves linearly to this by the last step, and clip_high in proportion.", least=0
    )
    dual_clip: float | None = setting(3.0, "Caps the ratio where the advantage is negative.", above=1)
    value_clip: float = setting(0.5, "How far a value may move within a step.", above=0)
    cov_ratio: float = setting(0.0002, "Share of tokens that kl_cov and clip_cov pick.", above=0, most=1)
    kl_cov_coef: float = setting(0.1, "kl_cov's penalty on the picked tokens.", least=0)
    clip_cov_min: float = setting(1.0, "clip_cov picks among covariances above this.")
    clip_cov_max: float = setting(5.0, "clip_cov picks among covariances below this.")
    sapo_tau: tuple[float, ...] = setting(
        (1.0, 1.05), "sapo's gates, for positive and negative advantages.", above=0
    )
    gdpo_keys: tuple[str, ...] = setting(
        (), "Results of a reward that gdpo reads, in place of each function's score."
    )
    gdpo_weights: tuple[float, ...] | None = setting(None, "One for each of those; null is 1 for all.")
    mask_truncated: bool = setting(False, "Responses that were cut off give the actor no gradient.")
    importance: Literal["none", "token", "sequence", "token_mask", "sequence_mask", "geometric_mask"] = (
        setting("none", "Importance correction between engine and trainer: truncated, or masked.")
    )
    importance_cap: float = setting(2.0, "Largest importance weight.", above=0)
    importance_floor: float | None = setting(
        None, "A mask drops what is below this, or above the cap.", above=0
    )
    importance_normalize: bool = setting(False, "Rescale the importance weights to a mean of 1.")
    old_logprobs: Literal["trainer", "engine"] = setting(
        "trainer",
        "Where the ratio's old log-probs come from; engine takes them from sampling, and saves a pass.",
    )
    routing_replay: bool = setting(False, "Experts: the actor trains with the routes that the engine took.")
    sampling_mask: bool = setting(False, "Log-probs are taken among the tokens that top-k and top-p left.")
    entropy_bonus: float = setting(0.0, "Weight of the entropy in the actor's loss.")
    epochs: int = setting(1, "Passes over each step's samples.", least=1)
    critic_warmup: int = setting(0, "First steps in which only the critic learns.", least=0)
    filter_groups: str | None = setting(
        None, "Dynamic sampling: replace groups in which this is constant (score, or a reward's key)."
    )
    filter_rounds: int = setting(10, "Most rounds of sampling in a step, with filter_groups.", least=1)
    filter_prompts: int | None = setting(None, "Prompts a round; null takes prompts_per_step.", least=1)


@dataclass(frozen=True)
class KlConfig:
    placement: Literal["reward", "loss"] = setting("reward", "Where the KL to the reference is charged.")
    coef: float = setting(0.02, "Its weight; at 0 no reference model is loaded.", least=0)
    reference: str | None = setting(None, "Hub name or folder of the reference; null takes model.path.")
    estimator: Literal["auto", "k1", "abs", "k2", "k3", "k3+"] = setting(
        "auto", "auto is k1 in the reward and k3 in the loss."
    )
    target: float | None = setting(None, "The weight adapts toward this KL per token.", above=0)
    horizon: int = setting(10000, "In samples; smaller adapts faster.", least=1)
    warn: float | None = setting(None, "Warn above this KL per token.", above=0)
    halt: float | None = setting(None, "Save and stop above this KL per token.", above=0)
    early_stop: float | None = setting(
        None, "A step's updates end once the KL to the policy that sampled passes 1.5 times this.", above=0
    )

    @property
    def chosen_estimator(self) -> str:
        return {"reward": "k1", "loss": "k3"}[self.placement] if self.estimator == "auto" else self.estimator


@dataclass(frozen=True)
class TrainConfig:
    steps: int = setting(100, "Steps in the run.", least=1)
    data_passes: int | None = setting(None, "Passes over the prompts, in place of steps.", least=1)
    prompts_per_step: int = setting(256, "Prompts in a step, over all ranks.", least=1)
    prompts_per_update: int | None = setting(
        None, "Prompts in an optimizer update, over all ranks; null is the whole step.", least=1
    )
    max_tokens_per_rank: int | Auto = setting("auto", "Tokens in one pass with gradients.", least=1)
    max_tokens_no_grad: int | Auto = setting("auto", "Tokens per rank in one pass without.", least=1)
    max_bad_updates: int = setting(3, "Non-finite gradients in a row that stop the run.", least=1)


@dataclass(frozen=True)
class TeacherConfig:
    path: str | None = setting(None, "A model with the actor's vocabulary, for on-policy distillation.")
    coef: float = setting(
        1.0, "Weight of its log-prob minus the actor's, in each token's advantage.", above=0
    )
    clamp: float | None = setting(None, "That difference counts up to this, either way.", above=0)


@dataclass(frozen=True)
class LoraConfig:
    rank: int = setting(0, "Of the adapter that is trained in place of the weights; 0 is off.", least=0)
    alpha: float | None = setting(
        None, "The update is scaled by alpha / rank; null is twice the rank.", above=0
    )
    targets: str | tuple[str, ...] = setting(
        "all-linear",
        "all-linear, a list of endings of layers' names, or a regular expression for whole names.",
    )
    exclude: str | tuple[str, ...] = setting((), "Layers to leave out, named in the same way.")
    path: str | None = setting(None, "A PEFT adapter to start from. It sets the rank, alpha and targets.")

    @property
    def enabled(self) -> bool:
        return bool(self.rank or self.path)


@dataclass(frozen=True)
class OptimizerConfig:
    lr: float = setting(1e-6, "AdamW's learning rate.", least=0)
    schedule: Literal["constant", "linear", "cosine"] = setting("constant", "Its decay over the run.")
    warmup: int = setting(0, "Steps over which it first rises.", least=0)
    warmup_ratio: float = setting(0.0, "That time as a share of the run, if warmup is 0.", least=0, most=1)
    min_lr_ratio: float = setting(0.0, "The share of it at which the decay ends.", least=0, most=1)
    beta1: float = setting(0.9, "AdamW's first beta.", least=0, most=0.999999)
    beta2: float = setting(0.999, "AdamW's second beta.", least=0, most=0.999999)
    weight_decay: float = setting(0.01, "AdamW's weight decay.", least=0)
    max_grad_norm: float | None = setting(1.0, "Gradients are clipped to this norm; null is off.", above=0)
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass(frozen=True)
class CriticConfig(OptimizerConfig):
    lr: float = setting(1e-5, "AdamW's learning rate.", least=0)
    path: str | None = setting(None, "Hub name or folder of the critic; null takes the actor's.")


@dataclass(frozen=True)
class ParallelConfig:
    shard: int | Auto = setting(
        "auto", "Ranks per FSDP2 group: auto is all, fewer is hybrid, 1 replicates.", least=1
    )
    sequence: int = setting(1, "Ranks that share a sequence (Ulysses).", least=1)
    tensor: int = setting(1, "Ranks that share each weight matrix.", least=1)
    pipeline: int = setting(1, "Pipeline stages.", least=1)
    expert: int = setting(1, "Ranks that share out each layer's experts.", least=1)
    forward_prefetch: bool = setting(True, "Gather the next block's weights early in the forward pass.")
    backward_prefetch: bool = setting(True, "Gather the next block's weights early in the backward pass.")
    min_group_parameters: int = setting(
        0, "Neighbouring blocks are gathered together until they hold this many parameters.", least=0
    )
    timeout: float = setting(1800.0, "Seconds without progress after which the job is stalled.", above=0)


@dataclass(frozen=True)
class MemoryConfig:
    offload: bool | Auto = setting(
        "auto", "Move idle models to host memory; auto does so if a phase would pass 80% of the device."
    )
    offload_layers: tuple[Role, ...] = setting(
        (), "Models that stay on the host and cross a block at a time."
    )
    recompute: bool | Auto = setting(
        "auto", "Activation checkpointing; auto recomputes only as many blocks as a pack needs."
    )
    keep_gathered: bool | Auto = setting(
        "auto", "Gather weights and reduce gradients once per update; auto does so when memory allows."
    )


@dataclass(frozen=True)
class OutputConfig:
    dir: str = setting("runs/ppo", "The run folder. Running again with the same one resumes.")
    save_every: int = setting(50, "Steps between checkpoints; 0 saves only at the end.", least=0)
    keep: int = setting(2, "Checkpoints to keep.", least=1)
    validate_every: int = setting(0, "Steps between validations; 0 validates only at the end.", least=0)
    validate_first: bool = setting(True, "Validate before the first step too.")
    best: str | None = setting(None, "A validation metric; best/ holds the model at its highest value.")
    samples: int | Literal["all"] = setting(8, "Samples written per step.", least=0)
    trackers: tuple[Literal["tensorboard", "wandb", "swanlab"], ...] = setting(
        ("tensorboard",), "Where metrics go besides metrics.jsonl."
    )
    project: str = setting("shardline", "The project's name in wandb and swanlab.")
    name: str | None = setting(None, "The run's name there; null takes the folder's.")
    profile_steps: tuple[int, ...] = setting((), "Steps that write a torch profiler trace.", least=1)
    profile_ranks: tuple[int, ...] = setting((0,), "Ranks that write it.", least=0)


@dataclass(frozen=True)
class Config:
    seed: int = setting(0, "Fixes the prompts' order and every sample.", least=0)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    kl: KlConfig = field(default_factory=KlConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    actor: OptimizerConfig = field(default_factory=OptimizerConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    output: OutputConfig = field(default_factory=OutputConfig)

    @property
    def response_tokens(self) -> int:
        """What plans count on after a prompt. For an episode without a limit: one result in every turn."""
        agent, turn = self.agent, self.rollout.max_new_tokens
        if not agent.enabled:
            return turn
        return agent.max_tokens or agent.max_turns * (turn + agent.max_output_tokens)

    @property
    def uses_critic(self) -> bool:
        return self.algorithm.advantage == "gae" or self.algorithm.critic

    @property
    def uses_reference(self) -> bool:
        return self.kl.coef > 0

    @property
    def updates_per_step(self) -> int:
        prompts = self.train.prompts_per_step
        return self.algorithm.epochs * -(-prompts // (self.train.prompts_per_update or prompts))

    @property
    def needs_old_log_probs(self) -> bool:
        """Whether they are read before the step's first update could supply them."""
        algorithm = self.algorithm
        return algorithm.old_logprobs == "trainer" and (
            self.updates_per_step > 1
            or (self.uses_reference and self.kl.placement == "reward")
            or bool(self.teacher.path)
            or algorithm.loss == "clip_cov"
            or (algorithm.importance != "none" and algorithm.importance_normalize)
        )
