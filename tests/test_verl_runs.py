"""verl's own command lines, on verl's kind of files, beside their native twins."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardline.cli import main
from support.engines import needs_sglang, needs_vllm, on_engine_ranks
from support.runs import PROMPTS, read_metrics, read_samples
from support.sweeps import in_sweep

REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "letters" and extra_info["split"] == "train"
    share = sum(letter in ground_truth for letter in solution_str) / max(1, len(solution_str))
    return {"score": share, "acc": share > 0.3}
"""
VERL = """
data.train_files={data} data.val_files={data} data.train_batch_size=4 data.max_prompt_length=64
data.max_response_length=8 actor_rollout_ref.model.path={model} actor_rollout_ref.actor.optim.lr=1e-6
actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4
actor_rollout_ref.rollout.name={asked} actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
actor_rollout_ref.rollout.tensor_model_parallel_size=1 actor_rollout_ref.rollout.gpu_memory_utilization=0.4
actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=4 custom_reward_function.path={reward}
trainer.logger=console trainer.val_before_train=False trainer.n_gpus_per_node=1 trainer.nnodes=1
trainer.save_freq=10 trainer.test_freq=10 trainer.total_epochs=1 trainer.default_local_dir={folder}/verl
"""
NATIVE = """
data.train={data} data.validation={data} data.max_prompt_tokens=64 model.path={model} rollout.engine={engine}
rollout.max_new_tokens=8 rollout.memory_fraction=0.4 reward.function={reward}:compute_score train.steps=2
train.prompts_per_step=4 train.prompts_per_update=2 output.validate_first=false output.dir={folder}/native
"""
TWINS = {
    "ppo": (
        """critic.optim.lr=1e-5 critic.model.path={model} critic.ppo_micro_batch_size_per_gpu=4
        algorithm.kl_ctrl.kl_coef=0.001""",
        "algorithm.lam=1 kl.coef=0",
    ),
    "grpo": (
        """algorithm.adv_estimator=grpo data.filter_overlong_prompts=True data.truncation=error
        actor_rollout_ref.model.use_remove_padding=True actor_rollout_ref.actor.use_kl_loss=True
        actor_rollout_ref.actor.kl_loss_coef=0.001 actor_rollout_ref.actor.kl_loss_type=low_var_kl
        actor_rollout_ref.actor.entropy_coeff=0 actor_rollout_ref.model.enable_gradient_checkpointing=True
        actor_rollout_ref.actor.fsdp_config.param_offload=False actor_rollout_ref.rollout.n=5
        actor_rollout_ref.ref.fsdp_config.param_offload=True algorithm.use_kl_in_reward=False
        trainer.critic_warmup=0""",
        """algorithm.advantage=grpo rollout.samples_per_prompt=5 kl.placement=loss kl.coef=0.001
        memory.recompute=true memory.offload=true""",
    ),
}


def learned(run):
    """The metrics that do not measure the machine."""
    kept = ("step", "actor/", "critic/", "reward/", "val-", "response_length/", "prompt_length/")
    return [{key: value for key, value in row.items() if key.startswith(kept)} for row in read_metrics(run)]


@pytest.mark.parametrize(
    "algorithm, engine",
    [
        ("ppo", "torch"),
        ("grpo", "torch"),
        in_sweep("ppo", "sglang", marks=[needs_sglang]),
        pytest.param("ppo", "vllm", marks=needs_vllm),
    ],
)
def test_a_verl_command_line_logs_the_numbers_of_its_native_twin(tiny, tmp_path, algorithm, engine):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for m in messages %}q:{{ m.content }} {% endfor %}a:")
    (tmp_path / "reward.py").write_text(REWARD)
    rows = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": text}],
            "ability": "spelling",
            "reward_model": {"style": "rule", "ground_truth": "abcdefghij"},
            "extra_info": {"split": "train", "index": index},
        }
        for index, text in enumerate([*PROMPTS, "one over"])
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    files = {
        "model": model,
        "data": tmp_path / "train.parquet",
        "reward": tmp_path / "reward.py",
        "folder": tmp_path,
    }
    asked = "hf" if engine == "torch" else engine
    for shared, own in zip((VERL, NATIVE), TWINS[algorithm], strict=True):
        words = [word.format(asked=asked, engine=engine, **files) for word in (shared + own).split()]
        on_engine_ranks(engine, 1, main, words)

    first, last = learned(tmp_path / "verl")
    assert [first, last] == learned(tmp_path / "native")
    assert read_samples(tmp_path / "verl") == read_samples(tmp_path / "native")
    assert first["actor/grad_norm"] > 0 and "val-core/letters/acc/mean@1" in last
    assert ("critic/vf_loss" in last, "actor/kl_loss" in last) == (algorithm == "ppo", algorithm == "grpo")


def test_a_command_line_of_the_sft_trainer_logs_the_numbers_of_its_native_twin(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    turns = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in PROMPTS
    ]
    pq.write_table(pa.table({"turns": turns}), tmp_path / "turns.parquet")
    pq.write_table(pa.table({"messages": turns}), tmp_path / "messages.parquet")
    verl = f"""data.train_files={tmp_path}/turns.parquet data.messages_key=turns data.train_batch_size=4
        data.micro_batch_size_per_gpu=4 data.max_length=48 data.truncation=right optim.lr=1e-2 engine=fsdp
        model.use_remove_padding=true trainer.total_epochs=1 trainer.default_local_dir={tmp_path}/verl"""
    native = f"""train.method=sft data.train={tmp_path}/messages.parquet train.prompts_per_step=4 seed=1
        data.max_tokens=48 data.overlong=cut_right actor.lr=1e-2 train.steps=2 output.dir={tmp_path}/native"""
    for words in (verl, native):
        on_engine_ranks("torch", 1, main, [f"model.path={model}", *words.split()])

    losses = [[step["train/loss"] for step in read_metrics(tmp_path / name)] for name in ("verl", "native")]
    assert losses[0] == losses[1] and len(losses[0]) == 2 and min(losses[0]) > 1
