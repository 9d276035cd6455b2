"""What a run writes about itself: metrics.jsonl, samples, the progress bar and the trackers."""

import math
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from shardline.config.schema import Config
from shardline.data.batch import Batch, Sample
from shardline.monitor.jsonl import Line, evenly, parse_line, store_lines
from shardline.monitor.trackers import Trackers
from shardline.parallel.mesh import Mesh

SAMPLE_FILES = ("step", "range", "validation")


class RunLogger:
    """Only the leading rank writes. What the folder holds of steps after `done` is dropped first."""

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Any, done: int) -> None:
        self.config, self.tokenizer, self.is_rank0 = config, tokenizer, mesh.is_rank0
        self.folder = Path(config.output.dir)
        self.stack = ExitStack()
        if not self.is_rank0:
            return
        (self.folder / "samples").mkdir(parents=True, exist_ok=True)
        self._rewind(done)
        self.trackers = Trackers(config, done)
        self.stack.callback(self.trackers.close)
        self.terminal = sys.stderr.isatty()  # a log file gets one plain line a step in place of the bar
        screen = sys.stderr if self.terminal else self.stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        layout = "step {n}/{total} {bar} " if self.terminal else "step {n}/{total}: "
        self.bar = tqdm(
            initial=done,
            total=config.train.steps,
            file=screen,
            bar_format=layout + "{elapsed} spent, {remaining} left{postfix}",
            dynamic_ncols=self.terminal,
            mininterval=0,
            miniters=1,
        )
        self.stack.callback(self.bar.close)

    def write(
        self,
        step: int,
        metrics: dict[str, float],
        batch: Batch | None = None,
        validation: Batch | None = None,
    ) -> None:
        if not self.is_rank0:
            return
        samples, spread = self._chosen(batch) if batch else ([], [])
        validated = [self._line(validation, i) for i in range(len(validation))] if validation else []
        for kind, lines in zip(SAMPLE_FILES, (samples, spread, validated), strict=True):
            if lines:
                store_lines(self.folder / "samples" / f"{kind}-{step:06d}.jsonl", "w", lines)
        numbers = {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
        line = {"step": step} | dict.fromkeys(numbers) | finite  # JSON has no NaN
        store_lines(self.folder / "metrics.jsonl", "a", [line])
        self.trackers.write(step, finite, samples)
        with suppress(OSError):  # a terminal that has gone must not keep the step from being saved
            self._show(step, numbers)

    def close(self) -> None:
        with suppress(OSError):
            self.stack.close()

    def _rewind(self, done: int) -> None:
        with open(self.folder / "metrics.jsonl", "a+b") as file:
            file.seek(0)
            end = 0
            for line in file if done else ():  # without a checkpoint even step 0 comes again
                record = parse_line(line)
                if not line.endswith(b"\n") or (record and record.get("step", 0) > done):
                    break
                end += len(line)
            file.truncate(end)
        for path in (self.folder / "samples").glob("*-*.jsonl"):
            kind, _, number = path.stem.partition("-")
            if kind in SAMPLE_FILES and number.isdecimal() and int(number) > done:
                path.unlink()

    def _chosen(self, batch: Batch) -> tuple[list[Line], list[Line]]:
        """Those of the lowest rows, so that the same prompts come up again; and some from worst to best."""
        count = self.config.output.samples
        order = sorted(range(len(batch)), key=lambda i: (batch.samples[i].prompt.row, batch.samples[i].index))
        lowest, spread = order if count == "all" else order[:count], []
        if 0 < len(lowest) < len(batch) and batch.scores is not None:
            spread = evenly(batch.scores.argsort(stable=True).tolist())
        return [self._line(batch, i) for i in lowest], [self._line(batch, i) for i in spread]

    def _line(self, batch: Batch, index: int) -> Line:
        sample, parts = batch.samples[index], batch.reward_parts[index] if batch.reward_parts else {}
        return {
            "row": sample.prompt.row,
            "sample": sample.index,
            "prompt": sample.prompt.text,
            "response": self.tokenizer.decode(
                sample.visible_ids, skip_special_tokens=not self.config.reward.special_tokens
            ),
            "prompt_ids": sample.prompt.ids.tolist(),
            "response_ids": sample.ids.tolist(),
            "score": None if batch.scores is None else batch.scores[index].item(),
            "finished": sample.finish_reason == "stop",
            "extras": batch.reward_extras[index] if batch.reward_extras else {},
            **({"rewards": parts} if len(parts) > 1 else {}),
            **_episode_fields(sample),
        }

    def _show(self, step: int, metrics: dict[str, float]) -> None:
        if results := [
            f"{name} {value:.3f}" for name, value in metrics.items() if name.startswith("val-core/")
        ]:
            tqdm.write("\n  ".join([f"Validation at step {step}:", *results]), file=sys.stderr)
        if step == 0:
            self.bar.reset()  # so that the first validation does not count toward the time left
            return
        shown = {"score": "critic/score/mean", "kl": "actor/ref_kl"}
        values = [f"{label} {metrics[name]:.3f}" for label, name in shown.items() if name in metrics]
        self.bar.set_postfix_str(", ".join(values), refresh=False)
        self.bar.update(step - self.bar.n)
        if not self.terminal:
            print(self.bar, file=sys.stderr)


def _episode_fields(sample: Sample) -> Line:
    if sample.episode is None or sample.loss_mask is None:
        return {}
    fields = {"response_mask": sample.loss_mask.astype(int).tolist(), "messages": sample.episode.messages}
    return fields | ({"forks": [list(fork) for fork in sample.forks]} if sample.forks else {})
