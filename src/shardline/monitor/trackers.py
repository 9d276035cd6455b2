"""Sends metrics and a few samples to TensorBoard, Weights & Biases and SwanLab."""

import logging
import signal
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from shardline.config.schema import Config, OutputConfig
from shardline.monitor.jsonl import Line

log = logging.getLogger(__name__)

MAX_UPLOADED_SAMPLES = 8  # Per step, for Weights & Biases and SwanLab.
# TensorBoard computes its checksums in Python, so it gets little text.
MAX_TENSORBOARD_SAMPLES = 4
MAX_TEXT_LENGTH = 1000

# The "Custom Scalars" page: for each section and chart title, a regular expression for the metric names.
TENSORBOARD_CHARTS = {
    "Learning": {
        "Score": "critic/score/mean",
        "Validation": "val-core/.*",
        "KL to the reference": "actor/ref_kl",
        "Entropy": "actor/entropy",
        "Response length": "response_length/(mean|max)",
    },
    "Updates": {
        "Policy loss": "actor/pg_loss",
        "Value loss": "critic/vf_loss",
        "Clipped share": "actor/pg_clipfrac",
        "Gradient norm": "(actor|critic)/grad_norm",
    },
    "Speed": {
        "Seconds by phase": "timing_s/.*",
        "Tokens per second and rank": "perf/throughput",
        "Communication and waiting": "perf/(communication|wait)_share",
        "Peak memory (GiB)": "perf/peak_memory_gb/.*",
    },
}


class Tracker(Protocol):
    """A destination for metrics and samples."""

    def write(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None: ...

    def close(self) -> None: ...


class Trackers:
    """The trackers of `output.trackers`. A tracker that fails is dropped, and training continues.

    This takes the whole config, because Weights & Biases and SwanLab store it with the run.
    """

    def __init__(self, config: Config, completed_steps: int) -> None:
        self.active: dict[str, Tracker] = {}
        for name in dict.fromkeys(config.output.trackers):
            with self._drop_on_error(name):
                if name == "tensorboard":
                    self.active[name] = TensorBoard(config.output, completed_steps)
                else:
                    tracker_class = WandB if name == "wandb" else SwanLab
                    self.active[name] = tracker_class(config.output, asdict(config), completed_steps)

    def write(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None:
        metrics = {_encodable(name): value for name, value in metrics.items()}
        for name, tracker in list(self.active.items()):
            with self._drop_on_error(name):
                tracker.write(step, metrics, samples)

    def close(self) -> None:
        for name, tracker in list(self.active.items()):
            with self._drop_on_error(name):
                tracker.close()
        self.active.clear()

    @contextmanager
    def _drop_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.active.pop(name, None)
            remedy = f" (pip install {name})" if isinstance(error, ImportError) else ""
            log.warning(
                f"{name} failed: {error!r}{remedy}. Training continues without this tracker, "
                "and all metrics are still written to metrics.jsonl."
            )


class TensorBoard:
    """Writes event files to the run's `tensorboard/` folder."""

    def __init__(self, output: OutputConfig, completed_steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = Path(output.dir) / "tensorboard"
        # TensorBoard hides what earlier event files hold from this step on.
        first_new_step = completed_steps + 1 if completed_steps else 0
        self.writer = SummaryWriter(str(folder), purge_step=first_new_step)
        if completed_steps == 0:
            layout = {}
            for section, charts in TENSORBOARD_CHARTS.items():
                layout[section] = {title: ["Multiline", [f"^{names}$"]] for title, names in charts.items()}
            self.writer.add_custom_scalars(layout)

    def write(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        if samples:
            text = "\n\n".join(_excerpt(sample) for sample in samples[:MAX_TENSORBOARD_SAMPLES])
            # TensorBoard renders text as Markdown, which shows an indented block literally.
            indented = "".join(f"    {line}\n" for line in text.splitlines())
            self.writer.add_text("samples", indented, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WandB:
    """Logs to Weights & Biases."""

    def __init__(self, output: OutputConfig, settings: dict[str, Any], completed_steps: int) -> None:
        import wandb

        arguments = _init_arguments("wandb", output, completed_steps)
        self.run = wandb.init(dir=output.dir, config=settings, **arguments)

    def write(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None:
        import wandb

        entries: dict[str, Any] = dict(metrics)
        if samples:
            columns: list[Any] = ["row", "sample", "score", "prompt", "response"]
            rows = []
            for sample in samples[:MAX_UPLOADED_SAMPLES]:
                texts = [_encodable(sample["prompt"]), _encodable(sample["response"])]
                rows.append([sample["row"], sample["sample"], sample["score"], *texts])
            entries["samples"] = wandb.Table(columns, rows)
        self.run.log(entries, step=step, commit=True)

    def close(self) -> None:
        self.run.finish()


class SwanLab:
    """Logs to SwanLab."""

    def __init__(self, output: OutputConfig, settings: dict[str, Any], completed_steps: int) -> None:
        import swanlab

        folder = Path(output.dir) / "swanlab"
        arguments = _init_arguments("swanlab", output, completed_steps)
        interrupt_handler = signal.getsignal(signal.SIGINT)
        self.run = swanlab.init(log_dir=str(folder), config=settings, **arguments)
        # SwanLab installs a handler that would exit on Ctrl+C before the step is finished and saved.
        if signal.getsignal(signal.SIGINT) is not interrupt_handler:
            signal.signal(signal.SIGINT, interrupt_handler)

    def write(self, step: int, metrics: dict[str, float], samples: list[Line]) -> None:
        import swanlab

        entries: dict[str, Any] = dict(metrics)
        if samples:
            entries["samples"] = [swanlab.Text(_excerpt(sample)) for sample in samples[:MAX_UPLOADED_SAMPLES]]
        self.run.log(entries, step=step)

    def close(self) -> None:
        self.run.finish()


def _init_arguments(tracker: str, output: OutputConfig, completed_steps: int) -> dict[str, Any]:
    """Returns the arguments that name the run. Its id is kept in the run folder, for use after a resume."""
    id_path = Path(output.dir) / f"{tracker}.id"
    if completed_steps == 0 or not id_path.exists():
        id_path.write_text(uuid.uuid4().hex[:21])
    return {
        "name": output.name or Path(output.dir).resolve().name,
        "project": output.project,
        "id": id_path.read_text(),
        "resume": "allow",
    }


def _excerpt(sample: Line) -> str:
    return _encodable(
        f"row {sample['row']}, sample {sample['sample']}, score {sample['score']}\n"
        f"prompt:   {_shorten(sample['prompt'])}\n"
        f"response: {_shorten(sample['response'])}"
    )


def _shorten(text: str) -> str:
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    half = MAX_TEXT_LENGTH // 2
    return f"{text[:half]} [...] {text[-half:]}"


def _encodable(text: str) -> str:
    """Escapes lone surrogates, which the trackers cannot encode as UTF-8."""
    return text.encode("utf-8", "backslashreplace").decode("utf-8")
