"""Overrides in verl's keys, and what shardline makes of them. The prefix actor_rollout_ref is left out."""

BASE = "model.path=org/model"
GROUPS = "rollout.n=4"
DAPO = f"{GROUPS} algorithm.filter_groups.enable=True"
IN_REWARD = "algorithm.use_kl_in_reward=True"
ADAPTIVE = f"{IN_REWARD} algorithm.kl_ctrl.type=adaptive"
OVERLONG = "reward_model.reward_kwargs.overlong_buffer_cfg"
SAMPLED = "rollout.val_kwargs.do_sample=True rollout.val_kwargs.temperature=1"
REJECT, TAUGHT = "algorithm.rollout_correction.rollout_rs", "distillation.distillation_loss"
TEACHER = (
    "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=t "
    f"{TAUGHT}.loss_mode=k1 {TAUGHT}.use_policy_gradient=True"
)

TOP_K = f"{TEACHER} {TAUGHT}.loss_mode=forward_kl_topk {TAUGHT}.use_policy_gradient=False"
NAMED = "distillation.teacher_models"
TWO_TEACHERS = f"{NAMED}.a.key=x {NAMED}.a.model_path=first {NAMED}.b.key=y {NAMED}.b.model_path=second"
V1 = "trainer.v1"
SEPARATE = f"rollout.nnodes=2 {V1}.trainer_mode=separate_async"
COLOCATED = f"{V1}.trainer_mode=colocate_async"
# verl's overrides, of which the last one is under test, and the settings that they must give.
CASES = {
    "data.train_files=['a.parquet','b.parquet']": {"data.train": ("a.parquet", "b.parquet")},
    SEPARATE: {"rollout.lag": 1, "rollout.ranks": 16, "rollout.carry_over": 0},
    f"{SEPARATE} trainer.n_gpus_per_node=4": {"rollout.ranks": 8},
    f"{SEPARATE} trainer.n_gpus_per_node=4 rollout.n_gpus_per_node=3": {"rollout.ranks": 6},
    f"{SEPARATE} {V1}.separate_async.num_warmup_batches=1.1": {"rollout.lag": 1, "rollout.carry_over": 0.1},
    f"{SEPARATE} {V1}.sampler.max_off_policy_threshold=1 {V1}.separate_async.num_warmup_batches=0 "
    "rollout.nnodes=1": {"rollout.lag": 0, "rollout.ranks": 8},
    f"{SEPARATE} {V1}.separate_async.parameter_sync_step=4 actor.optim.lr_warmup_steps=10": {
        "actor.warmup": 3
    },
    f"{SEPARATE} trainer.use_v1=False": {"rollout.lag": 0, "rollout.ranks": 0},
    COLOCATED: {"rollout.lag": 0, "rollout.ranks": 0, "rollout.carry_over": 1},
    f"{COLOCATED} {V1}.colocate_async.num_warmup_batches=0.5": {"rollout.carry_over": 0.5},
    "data.val_files=v.parquet": {"data.validation": ("v.parquet",)},
    "data.train_batch_size=512": {"train.prompts_per_step": 512},
    f"{GROUPS} actor.ppo_mini_batch_size=64": {"train.prompts_per_update": 64},
    "data.max_prompt_length=99": {"data.max_prompt_tokens": 99},
    "data.max_response_length=98": {"rollout.max_new_tokens": 98},
    "data.truncation=left": {"data.overlong": "cut_left"},
    "data.truncation='middle'": {"data.overlong": "cut_middle"},
    "data.truncation=error data.filter_overlong_prompts=True": {"data.overlong": "drop"},
    "data.seed=7": {"seed": 7},
    "data.apply_chat_template_kwargs.enable_thinking=False": {
        "data.template_args": {"enable_thinking": False}
    },
    "trainer.project_name=p": {"output.project": "p", "output.dir": "checkpoints/p/gsm8k"},
    "trainer.experiment_name=1.10": {"output.name": "1.10", "output.dir": "checkpoints/verl_examples/1.10"},
    "trainer.default_local_dir=out/${trainer.project_name}": {"output.dir": "out/verl_examples"},
    'trainer.logger=["console","wandb"]': {"output.trackers": ("wandb",)},
    "trainer.logger=console": {"output.trackers": ()},
    "trainer.save_freq=10": {"output.save_every": 10},
    "trainer.test_freq=5": {"output.validate_every": 5},
    "trainer.total_epochs=15": {"train.data_passes": 15},
    "trainer.total_epochs=15 trainer.total_training_steps=7": {"train.steps": 7, "train.data_passes": None},
    "trainer.val_before_train=False": {"output.validate_first": False},
    "trainer.critic_warmup=3": {"algorithm.critic_warmup": 2},
    "trainer.max_actor_ckpt_to_keep=3": {"output.keep": 3},
    "trainer.profile_steps=[1,5]": {"output.profile_steps": (1, 5)},
    "actor.optim.lr=3e-6": {"actor.lr": 3e-6},
    "actor.optim.betas=[0.8,0.95]": {"actor.beta1": 0.8, "actor.beta2": 0.95},
    "actor.optim.lr_warmup_steps=10": {"actor.warmup": 10},
    "actor.optim.lr_warmup_steps_ratio=0.1": {"actor.warmup_ratio": 0.1},
    "actor.optim.warmup_style=cosine": {"actor.schedule": "cosine"},
    "actor.optim.weight_decay=0.1": {"actor.weight_decay": 0.1},
    "actor.optim.clip_grad=0.5": {"actor.max_grad_norm": 0.5},
    "actor.ppo_epochs=2": {"algorithm.epochs": 2},
    "actor.entropy_coeff=0.01": {"algorithm.entropy_bonus": 0.01},
    "actor.clip_ratio_low=0.1": {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.2},
    "actor.clip_ratio_high=0.28": {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.28},
    "actor.clip_ratio_low=null actor.clip_ratio=0.3": {"algorithm.clip_low": 0.3, "algorithm.clip_high": 0.2},
    "actor.clip_ratio_c=10": {"algorithm.dual_clip": 10},
    "actor.loss_agg_mode=seq-mean-token-mean": {"algorithm.aggregation": "seq-mean-token-mean"},
    "actor.loss_scale_factor=100": {"algorithm.loss_scale": 100},
    "actor.policy_loss.loss_mode=gspo": {"algorithm.loss": "gspo"},
    "actor.policy_loss.loss_mode=kl_cov actor.policy_loss.kl_cov_ratio=0.002": {"algorithm.cov_ratio": 0.002},
    "actor.policy_loss.loss_mode=clip_cov actor.policy_loss.clip_cov_ratio=0.1": {"algorithm.cov_ratio": 0.1},
    "actor.policy_loss.ppo_kl_coef=1": {"algorithm.kl_cov_coef": 1},
    "actor.policy_loss.clip_cov_lb=2": {"algorithm.clip_cov_min": 2},
    "actor.policy_loss.clip_cov_ub=3": {"algorithm.clip_cov_max": 3},
    "actor.use_kl_loss=True": {"kl.placement": "loss", "kl.coef": 0.001, "kl.estimator": "k3"},
    "actor.use_kl_loss=True algorithm.use_kl_in_reward=False actor.kl_loss_coef=0.01": {"kl.coef": 0.01},
    "actor.use_kl_loss=True actor.kl_loss_type=mse": {"kl.estimator": "k2"},
    IN_REWARD: {"kl.placement": "reward", "kl.coef": 0.001, "kl.estimator": "k1", "kl.target": None},
    f"{IN_REWARD} algorithm.kl_ctrl.kl_coef=0.05": {"kl.coef": 0.05},
    f"{IN_REWARD} algorithm.kl_penalty=k3+": {"kl.estimator": "k3+"},
    ADAPTIVE: {"kl.target": 0.1, "kl.horizon": 10000},
    f"{ADAPTIVE} algorithm.kl_ctrl.target_kl=0.3": {"kl.target": 0.3},
    f"{ADAPTIVE} algorithm.kl_ctrl.horizon=50": {"kl.horizon": 50},
    f"{GROUPS} algorithm.adv_estimator=grpo": {"algorithm.advantage": "grpo"},
    "algorithm.norm_adv_by_std_in_grpo=False": {"algorithm.divide_by_std": False},
    "algorithm.gamma=0.9": {"algorithm.gamma": 0.9},
    "algorithm.lam=0.8": {"algorithm.lam": 0.8},
    "algorithm.rollout_correction.rollout_is=token": {"algorithm.importance": "token"},
    "algorithm.rollout_correction.rollout_is_threshold=5": {"algorithm.importance_cap": 5},
    "algorithm.rollout_correction.rollout_is_batch_normalize=true": {"algorithm.importance_normalize": True},
    DAPO: {"algorithm.filter_groups": "score", "algorithm.filter_rounds": 1_000_000},
    f"{DAPO} algorithm.filter_groups.metric=acc": {"algorithm.filter_groups": "acc"},
    f"{DAPO} algorithm.filter_groups.max_num_gen_batches=7": {"algorithm.filter_rounds": 7},
    f"{DAPO} data.gen_batch_size=1536": {"algorithm.filter_prompts": 1536},
    f"{OVERLONG}.len=64 {OVERLONG}.enable=True": {"reward.overlong_tokens": 64},
    f"{OVERLONG}.enable=True {OVERLONG}.len=32": {"reward.overlong_tokens": 32},
    f"{OVERLONG}.enable=True {OVERLONG}.penalty_factor=0.5": {"reward.overlong_penalty": 0.5},
    "custom_reward_function.path=r.py": {"reward.function": "r.py:compute_score"},
    "reward.custom_reward_function.path=r.py custom_reward_function.name=f": {"reward.function": "r.py:f"},
    "+reward.custom_reward_function.reward_kwargs.scale=2": {"reward.kwargs": {"scale": 2}},
    "reward_model.model.path=rm reward_model.enable=True": {"reward.model": "rm", "reward.function": None},
    "critic.model.path=other": {"critic.path": "other"},
    "critic.optim.lr=2e-5": {"critic.lr": 2e-5},
    "critic.cliprange_value=0.2": {"algorithm.value_clip": 0.2},
    "rollout.name=sglang": {"rollout.engine": "sglang"},
    "rollout.inference_engine=SGLang": {"rollout.engine": "sglang"},
    "rollout.tensor_model_parallel_size=2": {"rollout.tensor_parallel": 2},
    "rollout.gpu_memory_utilization=0.4": {"rollout.memory_fraction": 0.4},
    GROUPS: {"rollout.samples_per_prompt": 4},
    "rollout.temperature=0.7": {"rollout.temperature": 0.7},
    "rollout.top_p=0.9": {"rollout.top_p": 0.9},
    "rollout.top_k=-1 rollout.top_k=20": {"rollout.top_k": 20},
    "rollout.free_cache_engine=False": {"rollout.release": False},
    "rollout.free_cache=False": {"rollout.release": False},
    "rollout.engine_kwargs.sglang.attention_backend=fa3": {"rollout.sglang": {"attention_backend": "fa3"}},
    "rollout.val_kwargs.n=32": {"rollout.validation.samples_per_prompt": 32},
    f"{SAMPLED} rollout.val_kwargs.top_k=-1 rollout.val_kwargs.top_p=0.7": {
        "rollout.validation.temperature": 1,
        "rollout.validation.top_p": 0.7,
        "rollout.validation.top_k": 0,
    },
    "model.enable_gradient_checkpointing=False": {"memory.recompute": False},
    "actor.ppo_max_token_len_per_gpu=900 actor.use_dynamic_bsz=True": {"train.max_tokens_per_rank": 900},
    "actor.use_dynamic_bsz=True rollout.log_prob_max_token_len_per_gpu=800": {
        "train.max_tokens_no_grad": 800
    },
    "actor.ulysses_sequence_parallel_size=2": {"parallel.sequence": 2},
    "actor.fsdp_config.param_offload=False": {"memory.offload": False},
    "actor.fsdp_config.optimizer_offload=True": {"memory.offload": True},
    "actor.fsdp_config.param_offload=False ref.fsdp_config.param_offload=True": {"memory.offload": True},
    "critic.model.fsdp_config.offload_policy=True": {"memory.offload_layers": ("critic",)},
    "actor.fsdp_config.offload_policy=True": {"memory.offload_layers": ("actor",)},
    "parallel.shard=2 actor.fsdp_config.sharding_strategy=FULL_SHARD": {"parallel.shard": "auto"},
    "actor.fsdp_config.sharding_strategy=NO_SHARD": {"parallel.shard": 1},
    "actor.fsdp_config.fsdp_size=4": {"parallel.shard": 4},
    "actor.fsdp_config.mixed_precision=false": {"model.dtype": "float32"},
    "+actor.fsdp_config.mixed_precision={param_dtype:\tbf16,reduce_dtype:\tfp32}": {
        "model.dtype": "bfloat16"
    },
    "actor.fsdp_config.wrap_policy.min_num_params=1e8": {"parallel.min_group_parameters": 10**8},
    "actor.fsdp_config.forward_prefetch=False": {"parallel.forward_prefetch": False},
    "actor.fsdp_config.backward_prefetch=null": {"parallel.backward_prefetch": False},
    "parallel.backward_prefetch=false actor.fsdp_config.backward_prefetch=BACKWARD_PRE": {
        "parallel.backward_prefetch": True
    },
    "rollout.tensor_model_parallel_size=4 rollout.expert_parallel_size=64": {"rollout.expert_parallel": 4},
    "model_engine=veomni": {"actor.schedule": "cosine"},
    "actor.optim.lr_decay_style=cosine actor.optim.lr=4e-6 actor.optim.min_lr=1e-6": {
        "actor.min_lr_ratio": 0.25
    },
    "actor.megatron.router_replay.mode=R3": {"algorithm.routing_replay": True},
    f"{REJECT}_threshold=0.8_2 {REJECT}=seq_mean_k1": {
        "algorithm.importance": "geometric_mask",
        "algorithm.importance_floor": 0.5,
        "algorithm.importance_cap": 1.25,
    },
    f"{TEACHER} {TAUGHT}.distillation_loss_coef=0.5": {"teacher.path": "t", "teacher.coef": 0.5},
    f"{TEACHER} {TAUGHT}.use_task_rewards=False {TAUGHT}.loss_max_clamp=10": {
        "algorithm.advantage": "none",
        "teacher.clamp": 10,
    },
    f"{TOP_K} {TAUGHT}.log_prob_min_clamp=-10": {"teacher.top_k": 32, "teacher.min_log_prob": -10},
    f"{TOP_K} {TAUGHT}.topk=64": {"teacher.top_k": 64},
    f"{TEACHER} {TWO_TEACHERS} {NAMED}.b.key=v1.5": {"teacher.path": {"x": "first", "v1.5": "second"}},
    f"{TEACHER} {NAMED}.a.model_path=first {NAMED}.a.key=x {NAMED}.a.model_path=only": {
        "teacher.path": "only"
    },
    "algorithm.adv_estimator=remax": {"algorithm.advantage": "remax"},
    f"{GROUPS} algorithm.adv_estimator=optimal_token_baseline": {
        "algorithm.advantage": "optimal_token_baseline"
    },
    "actor.clip_ratio_c=10000 actor.policy_loss.loss_mode=dppo_tv": {
        "algorithm.loss": "dppo_tv",
        "algorithm.dual_clip": 10000,
    },
    "actor.policy_loss.loss_mode=dppo_kl": {"algorithm.loss": "dppo_kl"},
    "actor.policy_loss.loss_mode=geo_mean": {
        "algorithm.loss": "geo_mean",
        "algorithm.aggregation": "token-mean",
    },
    "ppo.early_stop_kl=0.5": {"kl.halt": 0.5},
    "ppo.ppo_epochs=4": {"algorithm.epochs": 4},
    "ppo.clip_epsilon=0.1": {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.1},
}
# Overrides that change nothing, and are reported as ignored.
REPORTED = [
    "trainer.n_gpus_per_node=8",
    "trainer.nnodes=2",
    "actor_rollout_ref.rollout.nnodes=2",  # The synchronous trainer does not read it.
    f"{V1}.separate_async.parameter_sync_step=3",
    f"{V1}.sampler.max_off_policy_threshold=1",
    f"{V1}.sampler.max_off_policy_strategy=drop",
    f"{V1}.separate_async.hybrid_rollout.switch_threshold_ratio=0.5",
    "ray_kwargs.ray_init.num_cpus=4",
    "model.use_remove_padding=False",
    "actor.sequence_packing=false",
    "actor.strategy=fsdp2",
    "actor.ppo_micro_batch_size_per_gpu=4",
    "critic.ppo_micro_batch_size_per_gpu=4",
    "rollout.log_prob_micro_batch_size_per_gpu=4",
    "ref.log_prob_micro_batch_size_per_gpu=4",
    "ref.log_prob_max_token_len_per_gpu=4096",
    "actor.ppo_max_token_len_per_gpu=4096",
    "rollout.enable_chunked_prefill=False",
    "rollout.max_num_batched_tokens=4096",
    "algorithm.kl_ctrl.kl_coef=0.05",
    "actor.kl_loss_coef=0.05",
    "actor.clip_ratio=0.1",
    "data.gen_batch_size=8",
    "model.lora_alpha=32",
    "rollout.multi_turn.enable=True",  # without tools
]
# Overrides that are refused, and a pattern for each message.
REFUSED = {
    f"{V1}.trainer_mode=separate_async": "needs actor_rollout_ref.rollout.nnodes",
    f"{V1}.trainer_mode=async": "are sync, colocate_async, separate_async",
    f"{SEPARATE} {V1}.sampler.max_off_policy_threshold=1": "must be at least 2",
    f"{COLOCATED} {V1}.sampler.max_off_policy_threshold=2": "must be at least 3",
    f"{SEPARATE} {V1}.separate_async.parameter_sync_step=2": "that many mini-batches, 512",
    f"{SEPARATE} {V1}.separate_async.hybrid_rollout.enable_switch=True": "lending the training ranks",
    f"{V1}.sampler.custom_sampler.path=a.py": "a replay buffer of your own",
    "async_training.use_dynamic_resource_scheduling=True": "lending the training ranks",
    "async_training.staleness_threshold=-1": "not negative",
    "model.lora.rank=32": "Megatron's LoRA",
    "rollout.multi_turn.interaction_config_path=a.yaml": "interaction of your own",
    f"{TEACHER} {TAUGHT}.loss_mode=forward_kl_topk": "forward_kl_topk with use_policy_gradient=false",
    f"{TEACHER} {TWO_TEACHERS} {NAMED}.b.key=x": "b.key must name a data source that no other teacher has",
    f"{TEACHER} {TWO_TEACHERS} distillation.teacher_key=topic": "must equal data.reward_fn_key",
    f"{GROUPS} rollout.multi_turn.enable=True rollout.multi_turn.tool_config_path=t.yaml "
    "algorithm.adv_estimator=optimal_token_baseline": "only tir_optimal_token_baseline",
    "algorithm.adv_estimator=opo": "supported values are gae, grpo",
    "actor.policy_loss.loss_mode=bypass_mode": "supported values are vanilla",
    f"{IN_REWARD} actor.use_kl_loss=True": "both the reward and the loss",
    "algorithm.use_kl_in_reward=maybe": "true or false",
    "critic.ppo_mini_batch_size=8": "must equal actor_rollout_ref.actor.ppo_mini_batch_size",
    "trainer.resume_mode=resume_path": "always resumes",
    "reward_model.reward_manager=batch": "supported values",
    "actor.fsdp_config.mixed_precision.param_dtype=fp16": "supported values",
    "actor.optim.lrr=1": "unknown.*Did you mean actor_rollout_ref.actor.optim.lr",
    "actor.optim.lr=fast": r"actor_rollout_ref.actor.optim.lr: actor.lr must be a number",
    "data.train_batch_size=8": "verl's default, actor_rollout_ref.actor.ppo_mini_batch_size",
    "trainer.default_local_dir=${nowhere}": r"\$\{nowhere\} has no value",
    "trainer.project_name=${trainer.project_name}": "has no value",
}
