"""The translation of verl's config keys."""

from operator import attrgetter

import pytest

from shardline import UserError, load_config
from shardline.compat.verl_config.table import MAPPED, full_name
from shardline.config.fields import is_native
from shardline.config.load import to_yaml
from support.engines import installed
from support.verl_cases import BASE, CASES, DAPO, REFUSED, REPORTED

SHORT_FORM = """
actor_rollout_ref:
  actor:
    strategy: fsdp2
    fsdp_config: {forward_prefetch: true, param_offload: true, sharding_strategy: HYBRID_SHARD}
ppo: {kl_penalty: kl, kl_target: 0.12, clip_epsilon: 0.2}
"""


def verl(overrides="", source=None):
    words = [word.lstrip("+") for word in f"{BASE} {overrides}".strip().split(" ")]
    return load_config(source, [full_name(word) for word in words])


def values(config, keys):
    return {key: attrgetter(key)(config) for key in keys}


def test_verls_defaults(caplog):
    expected = {
        "model.path": "org/model",
        "train.prompts_per_step": 1024,
        "train.prompts_per_update": 256,
        "train.data_passes": 30,
        "data.max_prompt_tokens": 512,
        "data.overlong": "error",
        "rollout.max_new_tokens": 512,
        "rollout.validation.temperature": 0,
        "reward.function": "auto",
        "algorithm.advantage": "gae",
        "algorithm.lam": 1,
        "algorithm.dual_clip": 3,
        "algorithm.value_clip": 0.5,
        "kl.coef": 0,
        "actor.lr": 1e-6,
        "critic.lr": 1e-5,
        "output.save_every": 0,
    }
    assert values(verl("trainer.resume_mode=auto model.use_remove_padding=True"), expected) == expected
    assert not caplog.text


@pytest.mark.parametrize("overrides", CASES)
def test_a_mapped_key(overrides, tmp_path):
    config = verl(overrides)
    assert values(config, CASES[overrides]) == CASES[overrides]
    assert config != verl(" ".join(overrides.split(" ")[:-1])), "the last key changed nothing"
    (tmp_path / "native.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "native.yaml") == config


@pytest.mark.parametrize("override", REPORTED)
def test_a_key_without_meaning_is_reported(override, caplog):
    assert verl(override) == verl()
    message = caplog.messages[0]
    assert message.startswith("Ignored, because") and override.partition("=")[0] in message


@pytest.mark.parametrize("overrides", REFUSED)
def test_a_key_that_would_change_the_training_is_refused(overrides):
    with pytest.raises(UserError, match=REFUSED[overrides]):
        verl(overrides)


def test_the_experimental_trainers_are_chosen_by_their_keys(caplog):
    def load(overrides):
        words = ["actor_rollout_ref.model.path=org/model", "actor_rollout_ref.actor.ppo_mini_batch_size=32"]
        config = load_config(None, words + overrides.split())
        rollout = config.rollout
        return config, (rollout.lag, rollout.ranks, rollout.carry_over)

    config, overlap = load("rollout.n_gpus_per_node=2")
    assert overlap == (1, 2, 0)
    assert (config.train.prompts_per_step, config.algorithm.old_logprobs) == (1024, "engine")
    config, _ = load("rollout.nnodes=1 algorithm.rollout_correction.bypass_mode=False")
    assert config.algorithm.old_logprobs == verl().algorithm.old_logprobs != "engine"

    fully_async = "data.train_batch_size=0 data.gen_batch_size=1 rollout.nnodes=2"
    config, overlap = load(f"{fully_async} async_training.require_batches=2 rollout.total_rollout_steps=2600")
    assert overlap == (1, 16, 0)
    assert (config.train.prompts_per_step, config.train.steps) == (4 * 2 * 32, 10)
    assert load(fully_async)[0].train.prompts_per_step == 4 * 32

    stale = f"{fully_async} async_training.staleness_threshold"
    assert load(f"{stale}=0")[1] == (0, 16, 0)
    assert load(f"{stale}=1.5")[1] == (1, 16, 0.5)
    assert load(f"{stale}=1.5 async_training.partial_rollout=False")[1] == (1, 16, 0)
    assert "all samples are one step old" not in caplog.text
    assert load(f"{stale}=0.5")[1] == (1, 16, 0)
    assert "all samples are one step old" in caplog.text
    with pytest.raises(UserError, match="one step takes 128"):
        load(f"{fully_async} rollout.total_rollout_steps=100")


def test_the_table_names_only_settings_that_exist():
    assert all(is_native(key) for entry in MAPPED.values() for key in entry.get("to", "").split())
    others = [
        [*entry.get("when", {}), entry.get("equals"), entry.get("read_by")] for entry in MAPPED.values()
    ]
    assert {key for keys in others for key in keys if key} <= set(MAPPED)


def test_without_vllm_it_runs_on_sglang_and_says_so_on_the_first_rank_only(caplog, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        with installed("sglang"):
            assert verl("rollout.name=vLLM").rollout.engine == "sglang"
    (message,) = caplog.messages
    assert message.startswith("vLLM was asked for; the rollout runs on SGLang, because vLLM is not installed")


def test_a_fresh_start_is_refused_where_it_would_resume(tmp_path):
    overrides = f"trainer.resume_mode=disable trainer.default_local_dir={tmp_path}"
    assert verl(overrides).output.dir == str(tmp_path)
    (tmp_path / "checkpoints/step-000001").mkdir(parents=True)
    with pytest.raises(UserError, match="To start anew, add --restart"):
        verl(overrides)


def test_a_yaml_file_equals_its_overrides(tmp_path):
    (tmp_path / "verl.yaml").write_text("""
defaults: [ppo_trainer, _self_]
seed: 3
data: {train_batch_size: 512, shuffle: false}
algorithm:
  filter_groups: {enable: true, metric: acc}
actor_rollout_ref:
  model: {path: org/model}
  actor: {optim: {lr: 1e-5}}
  rollout: {name: '???', n: 2}
critic:
  optim:
    lr: ${actor_rollout_ref.actor.optim.lr}
  ppo_epochs: ${oc.select:actor_rollout_ref.actor.ppo_epochs,1}
""")
    same = f"seed=3 data.train_batch_size=512 data.shuffle=false {DAPO} algorithm.filter_groups.metric=acc"
    from_file = load_config(tmp_path / "verl.yaml", ["actor_rollout_ref.rollout.n=4"])
    assert from_file == verl(f"{same} actor.optim.lr=1e-5 critic.optim.lr=1e-5")


def test_the_short_form_changes_only_what_it_names(tmp_path, monkeypatch):
    (tmp_path / "short.yaml").write_text(SHORT_FORM)
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    native = "memory.offload=true parallel.shard=8 kl.estimator=k1 kl.target=0.12 kl.early_stop=0.12"
    assert load_config(["ppo.yaml", tmp_path / "short.yaml"]) == load_config("ppo.yaml", native.split())
    assert verl(source="ppo.yaml") == load_config("ppo.yaml", [BASE])


SFT = "data.train_files=rows.parquet model.path=org/model engine=fsdp"


def test_the_sft_trainers_keys_bring_its_method_and_defaults(caplog):
    expected = {
        "train.method": "sft",
        "model.path": "org/model",
        "train.prompts_per_step": 256,
        "train.prompts_per_update": None,
        "train.data_passes": 4,
        "data.max_tokens": 1024,
        "data.overlong": "error",
        "actor.lr": 1e-3,
        "output.dir": "checkpoints/gsm8k-sft/test",
    }
    assert values(load_config(None, SFT.split()), expected) == expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("overrides", "native"),
    [
        (
            "data.messages_key=turns data.tools_key=functions",
            "data.prompt_key=turns data.tools_key=functions",
        ),
        ("data.prompt_key=q data.response_key=a", "data.prompt_key=q data.answer_key=a"),
        ("data.max_length=64 data.truncation=left", "data.max_tokens=64 data.overlong=cut_right"),
        ("data.truncation=left data.pad_mode=right", "data.overlong=cut_left"),
        ("data.enable_thinking_default=False", "data.template_args.enable_thinking=false"),
        (
            "optim.lr=4e-6 optim.min_lr=1e-6 optim.warmup_style=cosine",
            "actor.lr=4e-6 actor.min_lr_ratio=0.25 actor.schedule=cosine",
        ),
        ("optim.clip_grad=2 optim.betas=[0.8,0.9]", "actor.max_grad_norm=2 actor.beta1=0.8 actor.beta2=0.9"),
        ("model.lora_rank=8", "actor.lora.rank=8 actor.lora.alpha=16"),
        (
            "engine.ulysses_sequence_parallel_size=2 engine.param_offload=true",
            "parallel.sequence=2 memory.offload=true",
        ),
        ("trainer.seed=7 trainer.max_ckpt_to_keep=5", "seed=7 output.keep=5"),
    ],
)
def test_a_key_of_the_sft_trainer(overrides, native):
    config = load_config(None, f"{SFT} {overrides}".split())
    assert config == load_config(None, f"{SFT} {native}".split())
    assert config != load_config(None, SFT.split())


def test_messages_name_the_sft_key_as_it_was_written(caplog):
    load_config(None, [*SFT.split(), "checkpoint.save_contents=[model]"])
    assert caplog.messages[0].endswith(": checkpoint.save_contents")
    with pytest.raises(UserError, match=r"cannot use optim\.optimizer='SGD'"):
        load_config(None, [*SFT.split(), "optim.optimizer=SGD"])
    with pytest.raises(UserError, match=r"data\.enable_thinking_key='think': the supported values"):
        load_config(None, [*SFT.split(), "data.enable_thinking_key=think"])


def test_an_sft_key_does_not_turn_an_rl_recipe_into_sft():
    with pytest.raises(UserError, match=r"unknown key optim\.lr"):
        load_config("ppo.yaml", ["data.train_files=rows.parquet", "optim.lr=1e-5"])
