"""Our side: the whole training loop, which pauses after it has logged a step."""

from typing import Any

from turns import Turns, varied_reward

import shardline
from shardline.monitor.logger import RunLogger
from shardline.monitor.timer import PhaseTimer
from shardline.rendering import conversation
from shardline.rendering.tool_calls import ToolCall

PHASES = {
    "sampling": ("update_weights", "gen"),
    "scoring": ("reward", "ref", "old_log_prob", "values"),
}


def reward(solution_str: str, **_: Any) -> float:
    return varied_reward(solution_str)


def settings(job: Any) -> dict[str, Any]:
    common = {
        "model": {"path": job.model, "dtype": job.dtype},
        "data": {"train": job.prompt_file},
        "rollout": {
            "engine": "torch",
            "samples_per_prompt": job.samples,
            "max_new_tokens": job.new_tokens,
            "ignore_eos": True,
        },
        "train": {"steps": 10**6, "prompts_per_step": job.prompts},
        "output": {"dir": job.folder, "save_every": 0},
    }
    common["actor"] = {"lora": {"rank": job.lora_rank}}
    if getattr(job, "quantization", None):
        common["rollout"]["quantization"] = job.quantization
    if job.images:
        common["data"]["image_args"] = {"do_image_splitting": False}
    if job.turns > 1:
        common["data"]["template"] = job.template
        common["agent"] = {"tools": "turns:look_up", "max_turns": job.turns, "max_tokens": 1024}
        read = conversation.parse_response
        conversation.parse_response = lambda *args, **kwargs: read(*args, **kwargs)._replace(
            calls=[ToolCall("look_up", {"word": "word"})]
        )
    if job.algorithm == "ppo":
        return common | {"critic": {"path": job.classifier, "lr": 1e-6}, "reward": {"model": job.classifier}}
    return common | {"algorithm": {"advantage": "grpo"}, "kl": {"placement": "loss"}}


def main() -> None:
    turns, flops = Turns(), []
    start, report, write = RunLogger.__init__, PhaseTimer.metrics, RunLogger.write

    def start_and_wait(*args: Any) -> None:
        start(*args)
        turns.wait()

    def count_and_report(clock: PhaseTimer, batch: Any, models: Any) -> dict[str, float]:
        # Sampling needs what the reference's pass does: each token once, and a prompt once.
        flops.append(
            sum(model.flop_counter.flops * (2 if model.role == "reference" else 1) for model in models)
        )
        return report(clock, batch, models)

    def write_and_wait(
        run_logger: RunLogger, step: int, metrics: dict[str, float], batch: Any, _: Any
    ) -> None:
        write(run_logger, step, metrics, batch)
        for phase, parts in PHASES.items():
            turns.phases[phase] = sum(metrics.get(f"timing_s/{part}", 0) for part in parts)
        timings = {name: seconds for name, seconds in metrics.items() if name.startswith("timing_s/")}
        peak = metrics["perf/max_memory_allocated_gb"]
        prompt_tokens = len(batch.samples[0].prompt.ids)
        turns.end_step(
            int(batch.lengths.sum()), peak, flops=flops.pop(), prompt_tokens=prompt_tokens, **timings
        )

    RunLogger.__init__, PhaseTimer.metrics, RunLogger.write = start_and_wait, count_and_report, write_and_wait
    shardline.train(settings(turns.job), reward if turns.job.algorithm == "grpo" else None)


if __name__ == "__main__":
    main()
