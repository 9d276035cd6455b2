# verl's keys, for translate.py. actor., rollout., ref. and model. stand for actor_rollout_ref.actor. and so on.

# A key that is mapped gives the name of ours, or some of these:
#   to       the keys of ours that it sets
#   words    its values, each with ours; an empty one sets nothing
#   none     our value for verl's null, 0 and -1
#   when     the settings without which it is reported as ignored
#   equals   a key that it must agree with, as we have one setting for both
#   rule     the function in rules.py that works out the value
#   read_by  the key whose entry uses it
#   default  verl's default, where it shapes the run and differs from ours
mapped:
  data.train_files: data.train
  data.val_files: data.validation
  data.reward_fn_key: data.source_key
  data.seed: seed
  data.apply_chat_template_kwargs: data.template_args
  data.mm_processor_kwargs: data.image_args
  data.train_batch_size: {to: train.prompts_per_step, rule: batch_size, default: 1024}
  data.gen_batch_size: {to: algorithm.filter_prompts, when: &filter {algorithm.filter_groups.enable: true}}
  data.max_prompt_length: {to: data.max_prompt_tokens, default: 512}
  data.max_response_length: {to: rollout.max_new_tokens, default: 512}
  data.filter_overlong_prompts: {to: data.overlong, words: {true: drop, false: ""}, default: false}
  data.truncation:
    to: data.overlong
    words: {error: error, left: cut_left, right: cut_right, middle: cut_middle}
    when: {data.filter_overlong_prompts: false}
    default: error

  model.path: model.path
  ref.model: kl.reference
  ref.model.path: kl.reference
  model.enable_gradient_checkpointing: memory.recompute
  model.use_remove_padding: {rule: packing}
  model.lora_rank: actor.lora.rank
  model.lora_alpha: {to: actor.lora.alpha, rule: lora, default: 16}
  model.target_modules: {to: actor.lora.targets, rule: lora}
  model.exclude_modules: {to: actor.lora.exclude, rule: lora}
  model.lora_adapter_path: actor.lora.path
  critic.model.lora_rank: critic.lora.rank
  critic.model.lora_alpha: {to: critic.lora.alpha, rule: lora, default: 16}
  critic.model.target_modules: {to: critic.lora.targets, rule: lora}
  critic.model.exclude_modules: {to: critic.lora.exclude, rule: lora}
  critic.model.lora_adapter_path: critic.lora.path

  actor.ppo_mini_batch_size: {to: train.prompts_per_update, default: 256}
  actor.ppo_epochs: {to: algorithm.epochs, default: 1}
  actor.clip_ratio: {to: algorithm.clip_low algorithm.clip_high, rule: clip_ratio}
  actor.clip_ratio_low: {to: algorithm.clip_low, default: 0.2}
  actor.clip_ratio_high: {to: algorithm.clip_high, default: 0.2}
  actor.clip_ratio_c: algorithm.dual_clip
  actor.entropy_coeff: algorithm.entropy_bonus
  actor.loss_agg_mode: {to: algorithm.aggregation, rule: aggregation, default: token-mean}
  actor.loss_scale_factor: algorithm.loss_scale
  actor.policy_loss.loss_mode:
    to: algorithm.loss
    words:
      {vanilla: ppo, gspo: gspo, cispo: cispo, sapo: sapo, gpg: plain, kl_cov: kl_cov, clip_cov: clip_cov,
       dppo_tv: dppo_tv, dppo_kl: dppo_kl, geo_mean: geo_mean}
    default: vanilla
  actor.tau_pos: {to: algorithm.sapo_tau, rule: sapo_tau}
  actor.tau_neg: {to: algorithm.sapo_tau, rule: sapo_tau}
  actor.policy_loss.kl_cov_ratio: {to: algorithm.cov_ratio, when: {actor.policy_loss.loss_mode: kl_cov}}
  actor.policy_loss.clip_cov_ratio: {to: algorithm.cov_ratio, when: {actor.policy_loss.loss_mode: clip_cov}}
  actor.policy_loss.ppo_kl_coef: algorithm.kl_cov_coef
  actor.policy_loss.clip_cov_lb: algorithm.clip_cov_min
  actor.policy_loss.clip_cov_ub: algorithm.clip_cov_max
  actor.use_kl_loss: {to: kl.placement, words: {true: loss, false: ""}, default: false}
  actor.kl_loss_coef: {to: kl.coef, when: {actor.use_kl_loss: true}, default: 0.001}
  actor.kl_loss_type:
    to: kl.estimator
    words: &estimators {kl: k1, k1: k1, abs: abs, mse: k2, k2: k2, low_var_kl: k3, k3: k3, low_var_kl+: k3+, k3+: k3+}
    when: {actor.use_kl_loss: true}
    default: low_var_kl
  actor.use_dynamic_bsz: {read_by: actor.ppo_max_token_len_per_gpu, default: false}
  actor.ppo_max_token_len_per_gpu: {to: train.max_tokens_per_rank, when: {actor.use_dynamic_bsz: true}}
  actor.ulysses_sequence_parallel_size: parallel.sequence
  actor.optim.lr: actor.lr
  actor.optim.lr_warmup_steps: {to: actor.warmup, rule: warmup}
  actor.optim.lr_warmup_steps_ratio: actor.warmup_ratio
  actor.optim.lr_scheduler_type: actor.schedule
  actor.optim.min_lr_ratio: actor.min_lr_ratio
  actor.optim.min_lr: {to: actor.min_lr_ratio, rule: min_lr}
  model_engine:  # VeOmni's default schedule is another
    {to: actor.schedule, words: {dp: "", megatron: "", veomni: cosine}, when: {actor.optim.lr_scheduler_type: null}}
  actor.optim.weight_decay: actor.weight_decay
  actor.optim.betas: {to: actor.beta1 actor.beta2, rule: betas}
  actor.grad_clip: actor.max_grad_norm

  actor.fsdp_config.sharding_strategy: &shard {to: parallel.shard, rule: shard}
  actor.fsdp_config.fsdp_size: *shard
  actor.fsdp_config.forward_prefetch: parallel.forward_prefetch
  actor.fsdp_config.backward_prefetch:
    to: parallel.backward_prefetch
    words: {true: true, backward_pre: true, backward_post: true, false: false, none: false}
  actor.fsdp_config.wrap_policy.min_num_params: parallel.min_group_parameters
  actor.fsdp_config.reshard_after_forward: {to: memory.keep_gathered, words: {true: auto, false: true}}
  actor.fsdp_config.mixed_precision: &dtype
    to: model.dtype
    words: {true: bfloat16, bf16: bfloat16, bfloat16: bfloat16, false: float32, fp32: float32, float32: float32, none: auto}
  actor.fsdp_config.mixed_precision.param_dtype: *dtype
  actor.fsdp_config.dtype: *dtype
  actor.fsdp_config.param_offload: &offload {to: memory.offload, rule: offload}
  actor.fsdp_config.optimizer_offload: *offload
  ref.fsdp_config.param_offload: *offload
  critic.fsdp_config.param_offload: *offload
  critic.fsdp_config.optimizer_offload: *offload
  actor.fsdp_config.offload_policy: &layers {to: memory.offload_layers, rule: offload_layers}
  ref.fsdp_config.offload_policy: *layers
  critic.fsdp_config.offload_policy: *layers

  rollout.name: {to: rollout.engine, words: {vllm: vllm, sglang: sglang, hf: torch, naive: torch}}
  rollout.enable_rollout_routing_replay: {read_by: actor.router_replay.mode}
  actor.router_replay.mode: {to: algorithm.routing_replay, words: {disabled: "", r3: true}}
  rollout.n: rollout.samples_per_prompt
  rollout.temperature: rollout.temperature
  rollout.top_p: rollout.top_p
  rollout.top_k: {to: rollout.top_k, none: 0}
  rollout.ignore_eos: rollout.ignore_eos
  rollout.quantization: {to: rollout.quantization, words: {fp8: fp8, int8: int8, none: "null"}}
  rollout.max_num_seqs: rollout.max_sequences
  rollout.tensor_model_parallel_size: rollout.tensor_parallel
  rollout.expert_parallel_size: {to: rollout.expert_parallel, rule: engine_experts}
  rollout.gpu_memory_utilization: rollout.memory_fraction
  rollout.free_cache_engine: rollout.release
  rollout.engine_kwargs.sglang: rollout.sglang
  rollout.engine_kwargs.vllm: rollout.vllm
  rollout.log_prob_max_token_len_per_gpu: {to: train.max_tokens_no_grad, when: {actor.use_dynamic_bsz: true}}
  rollout.prompt_length: {equals: data.max_prompt_length}
  rollout.response_length: {equals: data.max_response_length}
  rollout.val_kwargs.n: rollout.validation.samples_per_prompt
  rollout.val_kwargs.do_sample: {read_by: rollout.val_kwargs.temperature}
  rollout.val_kwargs.temperature: {to: rollout.validation.temperature, when: &sample {rollout.val_kwargs.do_sample: true}}
  rollout.val_kwargs.top_p: {to: rollout.validation.top_p, when: *sample}
  rollout.val_kwargs.top_k: {to: rollout.validation.top_k, when: *sample, none: 0}
  rollout.multi_turn.enable: {to: agent.tools agent.max_tokens, rule: tools, default: false}
  rollout.multi_turn.tool_config_path: {to: agent.tools agent.max_tokens, rule: tools}
  rollout.multi_turn.function_tool_path: {to: agent.tools agent.max_tokens, rule: tools}
  rollout.multi_turn.max_assistant_turns: {to: agent.max_turns, rule: turns, default: null}
  rollout.multi_turn.max_user_turns: {to: agent.max_turns, rule: turns}
  rollout.multi_turn.max_parallel_calls: {to: agent.max_calls, rule: with_tools, default: 1}
  rollout.multi_turn.max_tool_response_length: {to: agent.max_output_tokens, rule: with_tools, default: 256}
  rollout.agent.default_agent_loop: {words: {single_turn_agent: "", tool_agent: ""}}

  critic.enable: {rule: critic_enable}
  critic.model.path: critic.path
  critic.cliprange_value: algorithm.value_clip
  critic.optim.lr: critic.lr
  critic.optim.lr_warmup_steps: {to: critic.warmup, rule: warmup}
  critic.optim.lr_warmup_steps_ratio: critic.warmup_ratio
  critic.optim.lr_scheduler_type: critic.schedule
  critic.optim.min_lr_ratio: critic.min_lr_ratio
  critic.optim.weight_decay: critic.weight_decay
  critic.optim.betas: {to: critic.beta1 critic.beta2, rule: betas}
  critic.grad_clip: critic.max_grad_norm
  critic.ppo_mini_batch_size: {equals: actor.ppo_mini_batch_size}
  critic.ppo_epochs: {equals: actor.ppo_epochs}
  critic.loss_agg_mode: {equals: actor.loss_agg_mode}

  algorithm.adv_estimator:
    to: algorithm.advantage
    rule: advantage
    words:
      {gae: gae, grpo: grpo, rloo: rloo, gdpo: gdpo, gpg: gpg, reinforce_plus_plus: reinforce_plus_plus,
       reinforce_plus_plus_baseline: reinforce_plus_plus_baseline, remax: remax,
       optimal_token_baseline: optimal_token_baseline, tir_optimal_token_baseline: optimal_token_baseline}
    default: gae
  algorithm.gdpo_reward_keys: algorithm.gdpo_keys
  algorithm.gdpo_reward_weights: algorithm.gdpo_weights
  algorithm.lam: {to: algorithm.lam, when: {algorithm.adv_estimator: gae}, default: 1.0}
  algorithm.norm_adv_by_std_in_grpo: algorithm.divide_by_std
  algorithm.use_kl_in_reward: {to: kl.placement kl.coef, rule: kl_in_reward, default: false}
  algorithm.kl_penalty: {to: kl.estimator, words: *estimators, when: {algorithm.use_kl_in_reward: true}, default: kl}
  algorithm.kl_ctrl.kl_coef: {to: kl.coef, when: {algorithm.use_kl_in_reward: true}, default: 0.001}
  algorithm.kl_ctrl.type: {read_by: algorithm.kl_ctrl.target_kl, words: {fixed: "", adaptive: ""}, default: fixed}
  algorithm.kl_ctrl.target_kl:
    {to: kl.target, when: &adaptive {algorithm.use_kl_in_reward: true, algorithm.kl_ctrl.type: adaptive}, default: 0.1}
  algorithm.kl_ctrl.horizon: {to: kl.horizon, when: *adaptive}
  algorithm.rollout_correction.rollout_is: &importance
    {to: algorithm.importance algorithm.importance_floor algorithm.importance_cap, rule: importance}
  algorithm.rollout_correction.rollout_is_threshold: *importance
  algorithm.rollout_correction.rollout_rs: *importance
  algorithm.rollout_correction.rollout_rs_threshold: *importance
  algorithm.rollout_correction.bypass_mode: {to: algorithm.old_logprobs, words: {true: engine, false: ""}}
  algorithm.rollout_correction.rollout_is_batch_normalize: algorithm.importance_normalize
  algorithm.filter_groups.enable: {to: algorithm.filter_groups, rule: filter_groups, default: false}
  algorithm.filter_groups.metric: {to: algorithm.filter_groups, rule: filter_groups, when: *filter}
  algorithm.filter_groups.max_num_gen_batches: {to: algorithm.filter_rounds, none: 1000000, when: *filter, default: 0}

  distillation.enabled:
    {to: teacher.path teacher.coef teacher.clamp teacher.top_k teacher.min_log_prob algorithm.advantage, rule: distillation}
  distillation.teacher_models.*.model_path: &teacher {read_by: distillation.enabled}
  distillation.teacher_models.*.key: *teacher
  distillation.teacher_key: *teacher
  distillation.distillation_loss.loss_mode: *teacher
  distillation.distillation_loss.use_policy_gradient: *teacher
  distillation.distillation_loss.use_task_rewards: *teacher
  distillation.distillation_loss.distillation_loss_coef: *teacher
  distillation.distillation_loss.loss_max_clamp: *teacher
  distillation.distillation_loss.topk: &top_k
    {read_by: distillation.enabled, when: {distillation.distillation_loss.loss_mode: forward_kl_topk}}
  distillation.distillation_loss.log_prob_min_clamp: *top_k

  custom_reward_function.path: {to: reward.function, rule: reward_function, default: null}
  custom_reward_function.name: {read_by: custom_reward_function.path}
  custom_reward_function.reward_kwargs: reward.kwargs
  reward_model.enable: {to: reward.model, words: {true: "", false: "null"}, default: false}
  reward_model.model.path: {to: reward.model, when: {reward_model.enable: true}}
  reward_model.reward_manager: {words: {naive: "", prime: "", dapo: "", gdpo: ""}}
  reward_model.reward_kwargs.max_resp_len: {equals: data.max_response_length}
  reward_model.reward_kwargs.overlong_buffer_cfg.enable:
    {to: reward.overlong_tokens, words: {true: "", false: 0}, default: false}
  reward_model.reward_kwargs.overlong_buffer_cfg.len:
    {to: reward.overlong_tokens, when: &overlong {reward_model.reward_kwargs.overlong_buffer_cfg.enable: true}}
  reward_model.reward_kwargs.overlong_buffer_cfg.penalty_factor: {to: reward.overlong_penalty, when: *overlong}

  trainer.total_epochs:
    to: train.data_passes
    when: {trainer.total_training_steps: null, experimental.rollout.total_rollout_steps: null}
    default: 30
  trainer.total_training_steps: train.steps
  trainer.critic_warmup: {to: algorithm.critic_warmup, rule: critic_warmup}
  trainer.save_freq: {to: output.save_every, none: 0, default: -1}
  trainer.test_freq: {to: output.validate_every, none: 0}
  trainer.val_before_train: output.validate_first
  trainer.max_actor_ckpt_to_keep: {to: output.keep, none: 1000000, default: null}
  trainer.project_name: {to: output.project, default: verl_examples}
  trainer.experiment_name: {to: output.name, default: gsm8k}
  trainer.default_local_dir: {to: output.dir, default: "checkpoints/${trainer.project_name}/${trainer.experiment_name}"}
  trainer.logger: {to: output.trackers, rule: trackers}
  trainer.resume_mode: {rule: resume_mode}
  trainer.resume_from_path: {read_by: trainer.resume_mode}
  global_profiler.steps: output.profile_steps

  trainer.v1.trainer_mode: &overlap {to: rollout.lag rollout.ranks rollout.carry_over, rule: overlap}
  trainer.use_v1: {read_by: trainer.v1.trainer_mode}
  trainer.v1.colocate_async.num_warmup_batches: *overlap
  trainer.v1.separate_async.num_warmup_batches: *overlap
  trainer.v1.separate_async.parameter_sync_step: {rule: sync_step}
  trainer.v1.sampler.max_off_policy_threshold: *overlap
  rollout.nnodes: *overlap
  rollout.n_gpus_per_node: *overlap
  experimental.rollout.nnodes: *overlap
  experimental.rollout.n_gpus_per_node: *overlap
  experimental.rollout.total_rollout_steps: {to: train.steps, rule: rollout_steps}
  async_training.staleness_threshold: *overlap
  async_training.partial_rollout: *overlap
  async_training.trigger_parameter_sync_step: &batch_size {to: train.prompts_per_step, rule: batch_size}
  async_training.require_batches: *batch_size

  ppo.kl_penalty: {to: kl.estimator, words: *estimators}
  ppo.kl_coef: kl.coef
  ppo.kl_target: kl.target kl.early_stop
  ppo.early_stop_kl: kl.halt
  ppo.clip_epsilon: algorithm.clip_low algorithm.clip_high

  sft.data.messages_key: data.prompt_key
  sft.data.response_key: data.answer_key
  sft.data.enable_thinking_key: {words: {enable_thinking: ""}}
  sft.data.enable_thinking_default: {to: data.template_args.enable_thinking, rule: sft_thinking}
  sft.data.max_length: data.max_tokens
  sft.data.truncation: {to: data.overlong, rule: sft_truncation, words: {error: error, left: cut_left, right: cut_right}}
  sft.data.pad_mode: {read_by: sft.data.truncation, words: {no_padding: "", right: ""}}
  sft.trainer.seed: seed
  sft.model: {words: {hf_model: ""}}
  sft.engine: {words: {fsdp: "", megatron: "", automodel: ""}}
  sft.optim: {words: {fsdp: "", megatron: ""}}
  sft.defaults: {rule: sft_config_groups}

# Where the one-step-off and the fully asynchronous trainer differ from the defaults above.
experimental defaults:
  experimental.rollout.nnodes: 1
  algorithm.rollout_correction.bypass_mode: true

# For sft.py. These keys tell that a run is meant for verl's SFT trainer.
sft only: '(optim|engine)\b|data\.(messages_key|response_key|enable_thinking_|max_length|pad_mode|micro_batch_size)'
# That trainer's keys, with their names in this table. The first pattern that matches applies.
sft spellings:
  '^(data\.(messages_key|response_key|enable_thinking_\w+|max_length|truncation|pad_mode))$': 'sft.\1'
  '^(trainer\.seed|model|engine|optim|defaults)$': 'sft.\1'
  '^data\.max_token_len_per_gpu$': actor_rollout_ref.actor.ppo_max_token_len_per_gpu
  '^(data\.(?=use_dynamic_bsz)|engine\.(?=ulysses_))': actor_rollout_ref.actor.
  '^engine\.': actor_rollout_ref.actor.fsdp_config.
  '^(?=(optim|checkpoint|profiler)\.)': actor_rollout_ref.actor.
  '^(?=model\.)': actor_rollout_ref.
  '^trainer\.max_ckpt_to_keep$': trainer.max_actor_ckpt_to_keep
sft defaults:
  data.train_batch_size: 256
  data.max_length: 1024
  data.truncation: error
  model.lora_alpha: 16
  optim.lr: 1e-3
  trainer.total_epochs: 4
  trainer.seed: 1
  trainer.save_freq: -1
  trainer.max_ckpt_to_keep: null
  trainer.project_name: gsm8k-sft
  trainer.experiment_name: test
  trainer.default_local_dir: "checkpoints/${trainer.project_name}/${trainer.experiment_name}"

# Other verl versions' names, and the short form's, whose keys turn up under any section.
spellings:
  '^(?=rollout\.(nnodes|n_gpus_per_node|total_rollout_steps)$)': experimental.
  '^actor_rollout_ref\.': ''
  '^reward\.(?=custom_reward_function\.|reward_model\.|reward_manager\.)': ''
  '^reward\.(?=reward_kwargs\.|num_workers$|sandbox_fusion\.)': reward_model.
  '^reward_model\.overlong_buffer\.': reward_model.reward_kwargs.overlong_buffer_cfg.
  '^reward_manager\.name$': reward_model.reward_manager
  '^reward_model\.model_path$': reward_model.model.path
  '^critic\.(model\.fsdp_config|fsdp)\.': critic.fsdp_config.
  '^actor\.\w+\.router_replay\.': actor.router_replay.
  '^actor\.policy_loss\.tau_': actor.tau_
  '^actor\.veomni\.ulysses_parallel_size$': actor.ulysses_sequence_parallel_size
  '\.optim\.override_optimizer_config\.(?=\w*(offload|overlap|precision_aware))': .megatron.
  '^(model\.)?fsdp_config\.': actor.fsdp_config.
  '^(actor\.)?mixed_precision': actor.fsdp_config.mixed_precision
  '\.optim\.clip_grad$': .grad_clip
  '\.optim\.(warmup|lr_decay)_style$': .optim.lr_scheduler_type
  '^(.+\.)?sequence_packing$': model.use_remove_padding
  '^(?!reward_model)(.+\.)?free_cache(_engine)?$': rollout.free_cache_engine
  '^(.+\.)?inference_engine$': rollout.name
  '^(?!critic)(.+\.)?ppo_epochs$': actor.ppo_epochs
  '^(.+\.)?profile_steps$': global_profiler.steps
  '^(.+\.)?(kl_target|early_stop_kl|clip_epsilon)$': 'ppo.\2'

# Refused, unless the value is null or one of `off`.
unsupported:
  Megatron's LoRA (use model.lora_rank): {keys: "*model.lora.rank *model.lora.adapter_path", off: [0]}
  an agent loop or interaction of your own (use agent.function or agent.environment):
    {keys: rollout.agent.*path rollout.multi_turn.interaction_config_path}
  cutting a tool's result at one end: {keys: rollout.multi_turn.tool_response_truncate_side, off: [middle]}
  a data class of your own: {keys: data.custom_cls.* data.sampler.* data.datagen.*}
  using a part of the file: {keys: data.*_max_samples, off: [-1]}
  a tokenizer, template or config from outside the model's folder:
    {keys: data.tokenizer model.tokenizer_path model.hf_config_path *.custom_chat_template}
  a changed model: {keys: "*.external_lib *.override_config.[!a]* *.override_config.attention*", off: [0]}
  another optimizer: {keys: "*.optim.optimizer *.optim.optimizer_impl *.optim.override_*", off: [AdamW, torch.optim]}
  a cosine with several cycles: {keys: "*.optim.num_cycles", off: [0.5]}
  shuffling the mini-batches: {keys: actor.shuffle critic.shuffle, off: [false]}
  a greedy rollout: {keys: rollout.do_sample, off: [true]}
  a torchao config for the engine: {keys: rollout.quantization_config_file}
  cutting the rollout short: {keys: rollout.over_sample_rate rollout.skip_rollout, off: [false]}
  lending the training ranks to the rollout:
    keys: >-
      trainer.v1.*.enable_switch async_training.use_dynamic_resource_scheduling
      async_training.use_trainer_do_validate
    off: [false]
  a replay buffer of your own: {keys: trainer.v1.sampler.custom_sampler.*}
  replacing failed groups: {keys: trainer.v1.sampler.sync_refill_failed_groups, off: [false]}
  a second memory fraction (use rollout.gpu_memory_utilization): {keys: rollout.standalone_gpu_memory_utilization}
  multi-token prediction: {keys: "*.mtp.enable*", off: [false]}
  PF-PPO: {keys: algorithm.use_pf_ppo, off: [false]}
  this rollout correction: {keys: "*.rollout_correction.loss_type", off: [ppo_clip]}
  this way of scoring: {keys: "*.sandbox_fusion.url *.module.path *.reward_loop_module_path"}
  a warm-up that starts above 0: {keys: "*.optim.lr_warmup_init", off: [0]}
  quantisation-aware training: {keys: "*.qat.enable", off: [false]}
  another clip for distillation: {keys: "distillation.*.clip_ratio* distillation.*.policy_loss_mode", off: [0.2, vanilla]}
  validation by a key (use --validate): {keys: trainer.val_only, off: [false]}
  composing files (give --config several times): {keys: defaults, off: [[ppo_trainer, _self_], [ppo_trainer]]}

# Reported, with the reason.
ignored:
  torchrun starts the ranks, and there is no Ray or Hydra: >-
    trainer.n_gpus_per_node trainer.nnodes trainer.device trainer.ray_* trainer.esi_* ray_* transfer_queue.*
    hydra.* *._target_ hybrid_engine nccl_timeout *.use_legacy_worker_impl reward_model.n*
  passes are cut by a token budget, which changes no result: >-
    *.*micro_batch_size* *.*use_dynamic_bsz *.*max_token_len_per_gpu data.val_batch_size trainer.balance_batch
    *.pad_to_length data.balance_dp_token
  all models train on FSDP2, with the actor's layout, tokenizer and seed: >-
    *.strategy *.fsdp_config.* *.megatron.* *.veomni.* *.model_engine *.ulysses_sequence_parallel_size
    *.use_remove_padding *.rollout_n distillation.n* distillation.*.inference.* distillation.*.num_replicas
    critic.model.enable_gradient_checkpointing critic.model.tokenizer_path *.optim.total_training_steps
    *.data_loader_seed
  they tune verl's own kernels, loaders and engines: >-
    *.use_torch_compile *.use_liger *.*fused_kernel* *.tiled_mlp.* *.entropy_checkpointing *.*_with_chunking
    distillation.*.*chunked_topk*
    *.enable_activation_offload *.use_prefix_grouper *.calculate_* *.sum_pi_* *.use_shm *.*_workers
    *.override_config.attn_implementation data.return_* data.validation_shuffle rollout.mode rollout.dtype
    rollout.enforce_eager rollout.cudagraph_* rollout.max_num_batched_tokens rollout.max_model_len
    rollout.enable_* rollout.load_format rollout.layered_summon rollout.multi_stage_wake_up rollout.skip_*
    rollout.data_parallel_size rollout.pipeline_model_parallel_size rollout.engine_kwargs.* rollout.*_megabytes
    rollout.checkpoint_engine.* rollout.logprobs_mode rollout.scheduling_policy reward_manager.*
    reward_model.rollout.* reward_model.*reward_loop* reward_model.launch_* reward_model.enable_resource_pool
    reward_model.max_length reward_model.model.input_tokenizer rollout.moe_tensor_parallel_size
    async_training.concurrent_samples_per_replica
  no sample gets older than max_off_policy_threshold allows: trainer.v1.sampler.max_off_policy_strategy
  algorithm.rollout_correction.bypass_mode chooses the old log-probs: actor.use_rollout_log_probs
  the run folder has its own checkpoints, samples and traces: >-
    *.checkpoint.* trainer.*_dir trainer.max_critic_ckpt_to_keep trainer.del_local_* trainer.log_val_*
    *profiler.* trainer.*profile* trainer.*nsight* rollout.trace.* rollout.prometheus.*
    rollout.disable_log_stats *.overlong_buffer_cfg.log
  a model's own code is never run: "*.trust_remote_code"
  the chat template says how calls are written, and sampled tokens are kept as they are: >-
    rollout.multi_turn.* rollout.agent.* data.tool_config_path data.function_tool_path
    data.ignore_input_ids_mismatch
  they belong to features that are off: >-
    *model.lora.* *.mtp *.mtp.*
    *.router_replay.* algorithm.pf_ppo.* *.rollout_rs_* *.sandbox_fusion.* data.video_*
    trainer.v1.sync trainer.v1.*.hybrid_rollout.* trainer.v1.sampler.sampler_kwargs* async_training.dynamic_schedule_*
  the model's own processor sizes the images: data.image_*
  verl no longer reads it, and here the tower is frozen unless model.train_vision is true: actor.freeze_vision_tower
