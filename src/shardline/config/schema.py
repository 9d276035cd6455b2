"""Every setting, with its type, default, bounds and meaning.

Each dataclass is one section of the config. docs/write_config.py copies the meanings into docs/config.md.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

Auto = Literal["auto"]
Role = Literal["actor", "critic", "reference", "teacher", "reward"]

DEFAULT_ASYNC_REWARD_CALLS = 64


def setting(
    default: Any,
    meaning: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
) -> Any:
    """Declares a setting as a dataclass field.

    `minimum` and `maximum` are inclusive, and `above` is an exclusive minimum. The bounds apply to a number,
    or to each number in a list.
    """
    metadata = {"meaning": meaning, "minimum": minimum, "above": above, "maximum": maximum}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "The Hub name or local folder of the model to train, which is called the actor.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "The dtype to compute in. auto is bfloat16 on a GPU and float32 on a CPU. Trained weights are "
        "always kept in float32.",
    )
    fused: bool | Auto = setting(
        "auto",
        "Whether to use kernels fused by torch.compile, and the newest FlashAttention. auto turns both on "
        "for GPUs. On a CPU, auto compiles only the torch engine's decode step, and only in a long run.",
    )
    compile: bool = setting(False, "Setting this to true is another way to write model.fused=true.")
    vision: bool | Auto = setting(
        "auto",
        "Whether to load the model's vision tower. auto does so if the data has images. Set it to true if "
        "only tools, environments or agents supply images.",
    )
    train_vision: bool = setting(
        False, "Whether to train the vision tower and its projector. false keeps them frozen."
    )

    @property
    def uses_vision(self) -> bool:
        """Once the data has been read, `auto` has become true if it has images."""
        return self.vision is True

    def fuses(self, by_default: bool) -> bool:
        """Whether to use fused kernels. `by_default` is what `auto` means on the device."""
        if self.compile:
            return True
        return by_default if self.fused == "auto" else bool(self.fused)


@dataclass(frozen=True)
class DataConfig:
    train: tuple[str, ...] = setting(
        (),
        "The training prompts: files (jsonl, json, parquet, arrow, csv, tsv, txt), saved datasets, or "
        "hf://owner/name:split.",
    )
    weights: tuple[float, ...] | None = setting(
        None,
        "The share of the prompts to draw from each entry of data.train. null draws in proportion to the "
        "entries' sizes.",
        minimum=0,
    )
    validation: tuple[str, ...] = setting(
        (), "The validation prompts: files, saved datasets, or hf://owner/name:split."
    )
    encoding: str | None = setting(
        None,
        "The encoding of text data files. null reads Unicode, and falls back to Windows-1252 with a warning.",
    )
    prompt_key: str = setting(
        "prompt", "The column that holds the prompt, as text or as a list of chat messages."
    )
    answer_key: str = setting(
        "answer",
        "The column that reward functions receive as ground_truth. A dotted name selects a nested field.",
    )
    source_key: str = setting("data_source", "The column that reward functions receive as data_source.")
    tools_key: str | None = setting("tools", "The column that holds tool schemas for the chat template.")
    image_key: str = setting(
        "images",
        "The column that holds a row's images, as paths relative to the data file, bytes or PIL images. A "
        "column named image is also read, but a string in it counts as a path only if you set this key to "
        "image.",
    )
    image_args: dict[str, Any] = setting({}, "Extra arguments for the model's processor, such as max_pixels.")
    template: Literal["auto", "chat", "none"] | str = setting(
        "auto",
        "The chat template for prompts. chat uses the tokenizer's template, auto does so if the tokenizer "
        "has one, and none applies no template. You can also give the path of a .jinja file.",
    )
    template_args: dict[str, Any] = setting(
        {}, "Extra arguments for the chat template, such as enable_thinking."
    )
    system: str | None = setting(None, "A system message to add to prompts that have none.")
    format: str = setting(
        "{prompt}",
        "A pattern that wraps each text prompt, for example to add an instruction. It must contain {prompt}.",
    )
    max_prompt_tokens: int = setting(
        1024,
        "The maximum number of tokens in a prompt, counted after the chat template is applied.",
        minimum=1,
    )
    overlong: Literal["drop", "error", "cut_left", "cut_right", "cut_middle"] = setting(
        "drop",
        "What happens to a prompt that is longer than data.max_prompt_tokens, or to a supervised row that "
        "is longer than data.max_tokens.",
    )
    max_tokens: int | None = setting(
        None,
        "The maximum number of tokens in a whole supervised row. In a preference pair, the prompt and each "
        "answer together must fit. null allows the model's context length.",
        minimum=2,
    )
    min_score: float | None = setting(
        None,
        "When SFT trains on the samples that an RL run saved, it uses only the rows with at least this "
        "score.",
    )
    shuffle: bool = setting(True, "Whether to shuffle the prompts anew for each pass over the data.")
    curriculum: bool = setting(
        False,
        "Whether to sample fewer of the prompts that the policy always or never solves, which are those "
        "whose samples all got the same score. It acts from the second pass over the data.",
    )


@dataclass(frozen=True)
class ValidationConfig:
    samples_per_prompt: int = setting(
        1,
        "The number of responses to each validation prompt. pass@k is reported for k up to this number.",
        minimum=1,
    )
    max_new_tokens: int | None = setting(
        None,
        "The maximum number of tokens in a validation response. null uses rollout.max_new_tokens.",
        minimum=1,
    )
    temperature: float = setting(
        0.0, "The sampling temperature for validation. 0 is greedy decoding.", minimum=0
    )
    top_p: float = setting(
        1.0, "The top-p (nucleus) threshold for validation. 1 turns top-p off.", above=0, maximum=1
    )
    top_k: int = setting(
        0, "The number of most likely tokens to sample from in validation. 0 turns top-k off.", minimum=0
    )


@dataclass(frozen=True)
class RolloutConfig:
    engine: Literal["auto", "sglang", "vllm", "torch"] = setting(
        "auto",
        "The inference engine that generates responses. auto picks the built-in torch engine on a CPU. On a "
        "GPU it picks the first of sglang, vllm and torch that can run the model.",
    )
    samples_per_prompt: int = setting(
        1,
        "The number of responses to each training prompt. The responses to one prompt form a group.",
        minimum=1,
    )
    max_new_tokens: int = setting(
        512, "The maximum number of tokens in a response, or in one turn of an episode.", minimum=1
    )
    temperature: float = setting(
        1.0, "The sampling temperature. The trainer also divides its logits by this value.", above=0
    )
    top_p: float = setting(
        1.0, "The top-p (nucleus) sampling threshold. 1 turns top-p off.", above=0, maximum=1
    )
    top_k: int = setting(0, "The number of most likely tokens to sample from. 0 turns top-k off.", minimum=0)
    stop: tuple[str, ...] = setting((), "Strings that end a response.")
    ignore_eos: bool = setting(False, "Whether to keep generating after the model's stop tokens.")
    max_sequences: int = setting(
        256, "The maximum number of responses that one engine generates at once.", minimum=1
    )
    carry_over: float = setting(
        0.0,
        "Turns on partial rollouts. The value is the number of extra prompts to sample, as a fraction of a "
        "step's prompts. A step trains on the groups that finish first, and the others continue in the next "
        "step.",
        minimum=0,
        maximum=1,
    )
    lag: int = setting(
        0,
        "The number of steps by which sampling runs ahead of training. Step n trains on samples from the "
        "weights after step n - 1 - lag, and the loss corrects for their age.",
        minimum=0,
    )
    ranks: int = setting(
        0,
        "The number of ranks that only sample and score, while the others train. It does not change the "
        "run's results, and saves time only with rollout.lag. With 0, every rank samples and trains in turn.",
        minimum=0,
    )
    drafting: bool = setting(
        True,
        "Whether the torch engine uses speculative decoding when few responses are running. The sampled "
        "tokens do not change.",
    )
    quantization: Literal["int8", "fp8"] | None = setting(
        None,
        "The 8-bit format of the torch engine's matrices. The trainer keeps full precision. fp8 needs a GPU. "
        "null samples in model.dtype.",
    )
    tensor_parallel: int = setting(1, "The number of ranks that form one SGLang or vLLM engine.", minimum=1)
    expert_parallel: int = setting(
        1, "The number of ranks in one SGLang or vLLM engine among which the experts are divided.", minimum=1
    )
    memory_fraction: float | Auto = setting(
        "auto",
        "The fraction of device memory for the engine's weights and KV cache. auto takes what the trainer "
        "leaves free, up to 0.85.",
        above=0,
        maximum=1,
    )
    release: bool = setting(True, "Whether to free the engine's KV cache and weights while the models train.")
    bucket_mb: float = setting(
        32.0,
        "The size in megabytes of the buckets in which a rank receives weights when the engine is updated.",
        above=0,
    )
    max_logprob_gap: float | Auto | None = setting(
        "auto",
        "The run stops if the engine's and the trainer's log-probs differ by more than this on average in "
        "the first step. auto picks a limit for the dtype and the quantization, and null turns the check "
        "off.",
        above=0,
    )
    sglang_process: Literal["same", "child"] = setting(
        "same",
        "Where SGLang runs. same runs its scheduler inside the rank's process, and child runs its public "
        "Engine in child processes.",
    )
    sglang: dict[str, Any] = setting({}, "Extra arguments for SGLang's ServerArgs.")
    vllm: dict[str, Any] = setting({}, "Extra arguments for vLLM's EngineArgs.")
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    @property
    def longest_response(self) -> int:
        """The most tokens that a response can have, in training or in validation."""
        return max(self.max_new_tokens, self.validation.max_new_tokens or 0)


@dataclass(frozen=True)
class RewardConfig:
    function: str | tuple[str, ...] | None = setting(
        None,
        "The reward function, or a list of them. Each is file.py:name, module:name or a built-in rule: "
        "gsm8k, math, dapo, numina, qa, or auto, which picks a rule by data_source.",
    )
    weights: tuple[float, ...] | None = setting(
        None,
        "The weight of each entry of reward.function in the score. null gives every function a weight of 1.",
    )
    kwargs: dict[str, Any] = setting(
        {}, "Extra keyword arguments. Each is passed to the reward functions that accept it."
    )
    model: str | None = setting(
        None,
        "The Hub name or folder of a sequence classifier to use as a reward model. Its score is added to "
        "the scores of any reward functions.",
    )
    label: str | None = setting(
        None,
        "The class of the reward model whose probability is the score. null uses the logit of a model with "
        "a single output.",
    )
    workers: int = setting(
        4,
        "The number of worker processes for each reward function on each rank. Unless the function is "
        "async, each worker runs one call at a time.",
        minimum=1,
    )
    concurrency: int | None = setting(
        None,
        "The number of calls of an async reward function that run at once on each rank. null means 64, or "
        "reward.workers if you have changed reward.workers.",
        minimum=1,
    )
    special_tokens: bool = setting(
        False,
        "Whether the response text that reward functions receive keeps special tokens. The final stop token "
        "is always removed.",
    )
    on_error: Literal["stop", "score"] = setting(
        "stop",
        "What happens when a reward function raises. stop saves and stops the run, and score treats the "
        "call as timed out.",
    )
    timeout: float = setting(30.0, "The time limit in seconds for one call of a reward function.", above=0)
    timeout_score: float = setting(0.0, "The score that a reward function's call gets when it times out.")
    max_timeouts: float = setting(
        0.1,
        "The run stops if more than this fraction of a reward function's calls in a step time out. With "
        "reward.on_error=score, calls that raise count too.",
        minimum=0,
        maximum=1,
    )
    overlong_tokens: int = setting(
        0,
        "The number of tokens before the length limit at which DAPO's length penalty begins to grow. 0 "
        "turns the penalty off.",
        minimum=0,
    )
    overlong_penalty: float = setting(
        1.0, "The size of DAPO's length penalty for a response that reaches the length limit.", minimum=0
    )

    @property
    def functions(self) -> tuple[str, ...]:
        """`function` as a tuple, however many functions it names."""
        if isinstance(self.function, str):
            return (self.function,)
        return self.function or ()

    @property
    def async_calls(self) -> int:
        """The number of calls of an async reward function that run at once on each rank."""
        if self.concurrency:
            return self.concurrency
        has_default_workers = self.workers == RewardConfig.workers
        return DEFAULT_ASYNC_REWARD_CALLS if has_default_workers else self.workers


@dataclass(frozen=True)
class AgentConfig:
    tools: tuple[str, ...] = setting(
        (),
        "The tools that the policy may call: functions as file.py:name or module:name, or verl's tool files.",
    )
    environment: str | dict[str, Any] | None = setting(
        None,
        "The environment class as file.py:Name, or a mapping from data source to class. Each episode gets "
        "an instance of its own.",
    )
    servers: tuple[str, ...] = setting(
        (), "MCP servers whose tools the policy may call. Each is a command or a URL."
    )
    function: str | None = setting(
        None, "A function, as file.py:name, that runs one episode through OpenAI's or Anthropic's API."
    )
    concurrency: int = setting(
        256,
        "The maximum number of episodes on each engine that are generating or waiting for a call. Episodes "
        "that rollout.carry_over has paused do not count.",
        minimum=1,
    )
    max_calls: int = setting(
        8,
        "The maximum number of tool calls in one turn. Further calls return an error to the policy.",
        minimum=1,
    )
    max_turns: int = setting(
        8,
        "The maximum number of turns that the policy takes in an episode. rollout.max_new_tokens limits "
        "each turn.",
        minimum=1,
    )
    max_tokens: int | None = setting(
        None,
        "The maximum number of tokens in an episode after the prompt, tool results included. null allows "
        "the model's whole context length.",
        minimum=1,
    )
    timeout: float = setting(
        30.0,
        "The time limit in seconds for a tool call or a step of an environment. For an agent function, it "
        "limits the time between two requests to the policy.",
        above=0,
    )
    max_output_tokens: int = setting(
        1024,
        "The maximum number of tokens in a tool result or an observation. The middle of a longer text is "
        "removed.",
        minimum=8,
    )
    on_error: Literal["stop", "score"] = setting(
        "stop",
        "What happens when an agent or environment raises. stop saves and stops the run, and score gives "
        "the episode agent.failure_score.",
    )
    failure_score: float = setting(
        0.0, "The score of an episode that fails, or that reaches a limit before it has a score."
    )
    max_failures: float = setting(
        0.5,
        "With agent.on_error=score, the run stops if more than this fraction of a step's episodes raise.",
        minimum=0,
        maximum=1,
    )
    episodes_per_process: int = setting(
        1,
        "The number of episodes that share one worker process. More than 1 saves memory, but the episodes "
        "are no longer isolated from each other.",
        minimum=1,
    )

    @property
    def enabled(self) -> bool:
        """Whether the run samples multi-turn episodes instead of single responses."""
        return bool(self.tools or self.environment or self.servers or self.function)


@dataclass(frozen=True)
class AlgorithmConfig:
    advantage: str = setting(
        "gae",
        "The advantage estimator: gae, grpo, rloo, gdpo, gpg, reinforce_plus_plus, "
        "reinforce_plus_plus_baseline, remax, optimal_token_baseline, none, or your own as file.py:name.",
    )
    gamma: float = setting(
        1.0, "The discount factor per token, for gae and reinforce_plus_plus.", minimum=0, maximum=1
    )
    lam: float = setting(0.95, "The lambda of generalised advantage estimation (gae).", minimum=0, maximum=1)
    divide_by_std: bool = setting(
        True,
        "Whether grpo and gdpo divide advantages by the group's standard deviation. false gives Dr. GRPO.",
    )
    critic: bool = setting(
        False, "Whether to train a critic for your own advantage function. gae always trains one."
    )
    loss: str = setting(
        "ppo",
        "The policy loss: ppo, gspo, cispo, sapo, dppo_tv, dppo_kl, geo_mean, plain, kl_cov, clip_cov, or "
        "your own as file.py:name.",
    )
    aggregation: Literal[
        "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
    ] = setting(
        "token-mean",
        "How the losses of all tokens in an update are reduced to one number, as in verl's loss_agg_mode.",
    )
    loss_scale: int | None = setting(
        None,
        "The constant by which seq-mean-token-sum-norm divides each response's loss. null uses "
        "rollout.max_new_tokens, or the maximum length of an episode.",
        minimum=1,
    )
    clip_low: float = setting(
        0.2,
        "The policy ratio is clipped from below at 1 minus this value. For geo_mean, this is how far the "
        "log-ratio may fall. For DPPO, it limits the divergence of a token that has become less likely.",
        minimum=0,
    )
    clip_high: float = setting(
        0.2,
        "The policy ratio is clipped from above at 1 plus this value. For geo_mean, this is how far the "
        "log-ratio may rise. For DPPO, it limits the divergence of a token that has become more likely.",
        minimum=0,
    )
    clip_final: float | None = setting(
        None,
        "The value of algorithm.clip_low in the last step. It changes linearly over the run, and "
        "algorithm.clip_high changes in proportion. null keeps both constant.",
        minimum=0,
    )
    dual_clip: float | None = setting(
        3.0,
        "Dual-clip PPO's cap on the policy ratio of tokens with a negative advantage. DPPO caps every "
        "token's ratio at this value. null turns the cap off.",
        above=1,
    )
    value_clip: float = setting(
        0.5,
        "The critic's loss clips each value to within this distance of the value at the start of the step.",
        above=0,
    )
    cov_ratio: float = setting(
        0.0002,
        "The fraction of tokens that the kl_cov loss penalises, or that the clip_cov loss masks.",
        above=0,
        maximum=1,
    )
    kl_cov_coef: float = setting(
        0.1, "The weight of the penalty that the kl_cov loss puts on the tokens that it selects.", minimum=0
    )
    clip_cov_min: float = setting(
        1.0,
        "The clip_cov loss masks only tokens whose covariance of advantage and log-prob is above this value.",
    )
    clip_cov_max: float = setting(
        5.0,
        "The clip_cov loss masks only tokens whose covariance of advantage and log-prob is below this value.",
    )
    sapo_tau: tuple[float, ...] = setting(
        (1.0, 1.05),
        "The two temperatures of the sapo loss's gate: for positive advantages, and for negative ones.",
        above=0,
    )
    gdpo_keys: tuple[str, ...] = setting(
        (),
        "The keys of a reward function's result that gdpo treats as separate rewards. If empty, gdpo uses "
        "the score of each function.",
    )
    gdpo_weights: tuple[float, ...] | None = setting(
        None, "The weight of each entry of algorithm.gdpo_keys. null gives every entry a weight of 1."
    )
    mask_truncated: bool = setting(
        False, "Whether the actor's loss ignores responses that were truncated by a length limit."
    )
    importance: Literal["none", "token", "sequence", "token_mask", "sequence_mask", "geometric_mask"] = (
        setting(
            "none",
            "The importance sampling correction for differences between the engine's and the trainer's "
            "log-probs. token and sequence truncate the weights. The values that end in _mask instead drop "
            "the tokens or responses whose weight is out of bounds. With rollout.quantization, the default "
            "is token.",
        )
    )
    importance_cap: float = setting(
        2.0, "The upper bound on an importance weight. A larger weight is truncated or masked.", above=0
    )
    importance_floor: float | None = setting(
        None,
        "The lower bound on an importance weight, if algorithm.importance is a mask. null sets no lower "
        "bound.",
        above=0,
    )
    importance_normalize: bool = setting(False, "Whether to rescale the importance weights to a mean of 1.")
    old_logprobs: Literal["trainer", "engine"] = setting(
        "trainer",
        "Where the old log-probs in the policy ratio come from. trainer recomputes them, and engine takes "
        "them from sampling, which saves a forward pass.",
    )
    routing_replay: bool = setting(
        False,
        "For a mixture of experts: whether the actor trains with the experts that the engine chose for each "
        "token.",
    )
    sampling_mask: bool = setting(
        False,
        "Whether to normalise log-probs over only the tokens that top-k and top-p allowed during sampling.",
    )
    entropy_bonus: float = setting(0.0, "The weight of the entropy bonus in the actor's loss.")
    epochs: int = setting(1, "The number of training passes over each step's samples.", minimum=1)
    critic_warmup: int = setting(
        0, "The number of steps at the start of the run in which only the critic is trained.", minimum=0
    )
    filter_groups: str | None = setting(
        None,
        "Turns on dynamic sampling, which replaces a group if all of its responses have the same value of "
        "this metric. Give score, or a key that a reward function returns.",
    )
    filter_rounds: int = setting(
        10,
        "The maximum number of sampling rounds in a step, with dynamic sampling (algorithm.filter_groups).",
        minimum=1,
    )
    filter_prompts: int | None = setting(
        None,
        "The number of prompts in each round of dynamic sampling. null uses train.prompts_per_step.",
        minimum=1,
    )


@dataclass(frozen=True)
class KlConfig:
    placement: Literal["reward", "loss"] = setting(
        "reward",
        "Whether the KL penalty against the reference model is subtracted from the reward or added to the "
        "loss.",
    )
    coef: float = setting(
        0.02, "The weight of the KL penalty. At 0, no reference model is loaded.", minimum=0
    )
    reference: str | None = setting(
        None, "The Hub name or folder of the reference model. null uses model.path."
    )
    estimator: Literal["auto", "k1", "abs", "k2", "k3", "k3+"] = setting(
        "auto",
        "The estimator of the KL to the reference model. auto is k1 for a penalty in the reward, and k3 for "
        "a penalty in the loss.",
    )
    target: float | None = setting(
        None,
        "The KL per token toward which kl.coef is adapted after each step. null keeps kl.coef fixed.",
        above=0,
    )
    horizon: int = setting(
        10000,
        "The number of samples over which kl.coef adapts toward kl.target. A smaller value adapts faster.",
        minimum=1,
    )
    warn: float | None = setting(
        None, "The run warns when the KL per token to the reference model is above this value.", above=0
    )
    halt: float | None = setting(
        None,
        "The run saves and stops when the KL per token to the reference model is above this value.",
        above=0,
    )
    early_stop: float | None = setting(
        None,
        "The actor skips the rest of a step's updates once its KL to the policy that sampled the batch "
        "exceeds 1.5 times this value.",
        above=0,
    )

    @property
    def chosen_estimator(self) -> str:
        """`estimator`, with `auto` resolved."""
        if self.estimator != "auto":
            return self.estimator
        return "k1" if self.placement == "reward" else "k3"


@dataclass(frozen=True)
class DpoConfig:
    beta: float = setting(
        0.1,
        "The factor on the log-ratios to the reference model. A larger value keeps the model closer to it.",
        above=0,
    )
    loss: Literal["sigmoid", "hinge", "ipo", "sigmoid_norm", "robust", "apo_zero"] = setting(
        "sigmoid", "The preference loss. The names are the same as in TRL."
    )
    label_smoothing: float = setting(
        0.0, "For the robust loss: the share of the pairs that are assumed to be labelled wrongly.", minimum=0
    )
    sft_weight: float = setting(
        0.0, "The weight of the chosen answers' cross-entropy, which is added to the loss.", minimum=0
    )


@dataclass(frozen=True)
class TrainConfig:
    steps: int = setting(
        100,
        "The number of steps in the run. Each step trains on one batch. In RL, the step first samples that "
        "batch.",
        minimum=1,
    )
    data_passes: int | None = setting(
        None,
        "The length of the run in passes over the training prompts, as an alternative to train.steps.",
        minimum=1,
    )
    prompts_per_step: int = setting(
        256, "The number of prompts, or of supervised rows, in a step, over all ranks.", minimum=1
    )
    prompts_per_update: int | None = setting(
        None,
        "The number of prompts in one optimizer update (a mini-batch), over all ranks. null puts a whole "
        "step into one update.",
        minimum=1,
    )
    max_tokens_per_rank: int | Auto = setting(
        "auto",
        "The token budget of a micro-batch on one rank, in passes with gradients. auto picks a budget that "
        "fits in memory.",
        minimum=1,
    )
    max_tokens_no_grad: int | Auto = setting(
        "auto",
        "The token budget of a micro-batch on one rank, in passes without gradients. auto picks a budget "
        "that fits in memory.",
        minimum=1,
    )
    max_bad_updates: int = setting(
        3, "The run stops after this many updates in a row whose gradient is not finite.", minimum=1
    )
    method: Literal["rl", "sft", "dpo", "reward_model"] = setting(
        "rl",
        "What the run does: reinforcement learning, supervised fine-tuning, direct preference optimization, "
        "or the training of a reward model. The last three are the supervised methods.",
    )


@dataclass(frozen=True)
class TeacherConfig:
    path: str | dict[str, Any] | None = setting(
        None,
        "The Hub name or folder of a teacher for on-policy distillation, or a mapping from data source to "
        "teacher. A teacher must have the actor's vocabulary.",
    )
    coef: float = setting(
        1.0,
        "The weight of the distillation term. By default, that term is the teacher's log-prob minus the "
        "actor's, and it is added to each token's advantage. With teacher.top_k, it is a KL that is added "
        "to the loss.",
        above=0,
    )
    clamp: float | None = setting(
        None,
        "The limit on the absolute difference between the teacher's and the actor's log-prob. With "
        "teacher.top_k, it limits each token's KL. null sets no limit.",
        above=0,
    )
    top_k: int = setting(
        0,
        "If above 0, distillation adds the forward KL over this many of the teacher's most likely tokens to "
        "the loss, instead of adding a term to the advantage.",
        minimum=0,
        maximum=4096,
    )
    min_log_prob: float | None = setting(
        None,
        "The lower bound to which log-probs are clamped in the KL of teacher.top_k. null sets no bound.",
        maximum=0,
    )

    @property
    def sources(self) -> tuple[str, ...]:
        """The data sources that have a teacher of their own. It is empty unless `path` is a mapping."""
        return tuple(self.path) if isinstance(self.path, dict) else ()

    def path_for(self, source: str) -> str | None:
        """Returns the teacher of a data source, or None if it has none."""
        return self.path.get(source) if isinstance(self.path, dict) else self.path


@dataclass(frozen=True)
class LoraConfig:
    rank: int = setting(
        0, "The rank of a LoRA adapter to train in place of the model's weights. 0 turns LoRA off.", minimum=0
    )
    alpha: float | None = setting(
        None, "The adapter's output is scaled by alpha / rank. null sets alpha to twice the rank.", above=0
    )
    targets: str | tuple[str, ...] = setting(
        "all-linear",
        "The layers that get an adapter: all-linear, a list of suffixes of layer names, or a regular "
        "expression that matches whole names.",
    )
    exclude: str | tuple[str, ...] = setting(
        (),
        "The layers that get no adapter: a list of suffixes of layer names, or a regular expression that "
        "matches whole names.",
    )
    path: str | None = setting(
        None, "A PEFT adapter to start from. The adapter determines the rank, alpha and targets."
    )

    @property
    def enabled(self) -> bool:
        return bool(self.rank or self.path)


@dataclass(frozen=True)
class OptimizerConfig:
    """How one model is trained. This is the section `actor`, and the base of the section `critic`."""

    lr: float = setting(1e-6, "AdamW's learning rate.", minimum=0)
    schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate decays over the run."
    )
    warmup: int = setting(
        0, "The number of steps over which the learning rate rises at the start of the run.", minimum=0
    )
    warmup_ratio: float = setting(
        0.0,
        "The length of the learning rate's warm-up as a fraction of the run. It applies only if warmup is 0.",
        minimum=0,
        maximum=1,
    )
    min_lr_ratio: float = setting(
        0.0, "The learning rate at the end of the decay, as a fraction of lr.", minimum=0, maximum=1
    )
    beta1: float = setting(0.9, "AdamW's first beta.", minimum=0, maximum=0.999999)
    beta2: float = setting(0.999, "AdamW's second beta.", minimum=0, maximum=0.999999)
    weight_decay: float = setting(0.01, "AdamW's weight decay.", minimum=0)
    max_grad_norm: float | None = setting(
        1.0, "Gradients are clipped to this norm. null turns clipping off.", above=0
    )
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass(frozen=True)
class CriticConfig(OptimizerConfig):
    lr: float = setting(1e-5, "AdamW's learning rate.", minimum=0)
    path: str | None = setting(
        None, "The Hub name or folder of the model that the critic starts from. null uses model.path."
    )


@dataclass(frozen=True)
class ParallelConfig:
    shard: int | Auto = setting(
        "auto",
        "The number of ranks over which FSDP2 shards each model. auto uses all ranks. A smaller number "
        "gives hybrid sharding, and 1 replicates the model on every rank.",
        minimum=1,
    )
    sequence: int = setting(
        1, "The number of ranks over which each sequence is split (Ulysses sequence parallelism).", minimum=1
    )
    tensor: int = setting(
        1, "The number of ranks over which each weight matrix is split (tensor parallelism).", minimum=1
    )
    pipeline: int = setting(1, "The number of pipeline stages.", minimum=1)
    expert: int = setting(
        1, "The number of ranks among which each layer's experts are divided (expert parallelism).", minimum=1
    )
    forward_prefetch: bool = setting(
        True, "Whether FSDP2 gathers the next block's weights early in the forward pass."
    )
    backward_prefetch: bool = setting(
        True, "Whether FSDP2 gathers the next block's weights early in the backward pass."
    )
    min_group_parameters: int = setting(
        0,
        "FSDP2 gathers neighbouring transformer blocks together, in units of at least this many parameters.",
        minimum=0,
    )
    timeout: float = setting(
        1800.0, "The run ends as stalled if no rank makes progress for this many seconds.", above=0
    )


@dataclass(frozen=True)
class MemoryConfig:
    offload: bool | Auto = setting(
        "auto",
        "Whether to move idle models to host memory. auto does so if a phase of a step would need more than "
        "80% of the device.",
    )
    offload_layers: tuple[Role, ...] = setting(
        (),
        "The models whose weights stay in host memory and are copied to the device one transformer block at "
        "a time.",
    )
    recompute: bool | Auto = setting(
        "auto",
        "Whether to use activation checkpointing. auto recomputes only as many transformer blocks as a "
        "micro-batch needs to fit.",
    )
    keep_gathered: bool | Auto = setting(
        "auto",
        "Whether FSDP2 gathers weights and reduces gradients once per update instead of once per "
        "micro-batch. auto does so when memory allows.",
    )


@dataclass(frozen=True)
class OutputConfig:
    dir: str = setting(
        "runs/ppo",
        "The folder for the run's checkpoints, metrics and final model. Running again with the same folder "
        "resumes the run.",
    )
    save_every: int = setting(
        50, "The number of steps between checkpoints. 0 saves only at the end.", minimum=0
    )
    keep: int = setting(2, "The number of recent checkpoints to keep.", minimum=1)
    validate_every: int = setting(
        0,
        "The number of steps between validations. 0 turns periodic validation off, but the run still "
        "validates at the end.",
        minimum=0,
    )
    validate_first: bool = setting(True, "Whether to validate before the first step too.")
    best: str | None = setting(
        None,
        "The validation metric that selects the model to keep in the folder best/. The highest value wins, "
        "except for a loss or the KL to a teacher, where the lowest wins.",
    )
    samples: int | Literal["all"] = setting(
        8, "The number of samples that each step writes to the folder samples/.", minimum=0
    )
    trackers: tuple[Literal["tensorboard", "wandb", "swanlab"], ...] = setting(
        ("tensorboard",), "The trackers that receive the metrics, in addition to metrics.jsonl."
    )
    project: str = setting("shardline", "The project's name in wandb and swanlab.")
    name: str | None = setting(
        None, "The run's name in wandb and swanlab. null uses the name of the run folder."
    )
    profile_steps: tuple[int, ...] = setting(
        (), "The steps for which a torch profiler trace is written.", minimum=1
    )
    profile_ranks: tuple[int, ...] = setting(
        (0,), "The ranks that write a profiler trace in output.profile_steps.", minimum=0
    )


@dataclass(frozen=True)
class Config:
    """All settings of a run. `load_config` builds and checks one, and it cannot be changed afterward.

    Its attributes follow the YAML file, so the setting `actor.lr` is `config.actor.lr`.
    """

    seed: int = setting(
        0, "The random seed. It determines the order of the prompts and every sampled response.", minimum=0
    )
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
    dpo: DpoConfig = field(default_factory=DpoConfig)
    debug: bool = setting(
        False,
        "Runs rewards, tools, environments and agents in the rank's own process and without timeouts, so "
        "that `breakpoint()` works. See [Debugging](debugging.md).",
    )

    @property
    def is_supervised(self) -> bool:
        """Whether the run trains on rows of its data, and therefore has no engine and no rewards."""
        return self.train.method != "rl"

    @property
    def response_tokens(self) -> int:
        """The tokens after a prompt that the memory plan and the default `algorithm.loss_scale` assume.

        Without `agent.max_tokens`, every turn of an episode counts as a full response and one tool result.
        """
        agent = self.agent
        if not agent.enabled:
            return self.rollout.max_new_tokens
        tokens_per_turn = self.rollout.max_new_tokens + agent.max_output_tokens
        return agent.max_tokens or agent.max_turns * tokens_per_turn

    @property
    def uses_critic(self) -> bool:
        """Whether the run has a value model."""
        if self.is_supervised:
            return False
        return self.algorithm.advantage == "gae" or self.algorithm.critic

    @property
    def uses_reference(self) -> bool:
        """Whether the run has a reference model."""
        if self.is_supervised:
            return self.train.method == "dpo"
        return self.kl.coef > 0

    @property
    def updates_per_step(self) -> int:
        """The number of optimizer updates that the built-in loop gives a model in each step."""
        prompts_per_update = self.train.prompts_per_update or self.train.prompts_per_step
        updates_per_epoch = math.ceil(self.train.prompts_per_step / prompts_per_update)
        return self.algorithm.epochs * updates_per_epoch

    @property
    def needs_old_log_probs(self) -> bool:
        """Whether the actor needs a separate forward pass to compute the old log-probs.

        If a step has only one update, that update's forward pass can supply them, unless the advantages or
        the loss need them beforehand.
        """
        algorithm = self.algorithm
        if self.is_supervised or algorithm.old_logprobs != "trainer":
            return False
        return (
            self.updates_per_step > 1
            or (self.uses_reference and self.kl.placement == "reward")
            or (bool(self.teacher.path) and not self.teacher.top_k)
            or algorithm.advantage == "optimal_token_baseline"
            or algorithm.loss == "clip_cov"
            or (algorithm.importance != "none" and algorithm.importance_normalize)
        )
