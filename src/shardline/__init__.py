"""Reinforcement learning for language models.

The names in `__all__` and the package `shardline.algorithm` are public. Everything else may change.
Importing this package does not load torch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardline.config.arguments import resolve_arguments
from shardline.config.load import Source, load_config
from shardline.config.schema import Config
from shardline.config.user_objects import Callback, Result
from shardline.errors import UserError
from shardline.evaluation.result import Evaluation

if TYPE_CHECKING:
    from shardline.data.batch import Batch
    from shardline.lifecycle.reshard import reshard
    from shardline.run import Run

__all__ = [
    "Batch",
    "Config",
    "Evaluation",
    "Result",
    "Run",
    "UserError",
    "__version__",
    "evaluate",
    "load_config",
    "reshard",
    "train",
]
__version__ = "0.1.0"

# These names need torch, so they are imported when they are first used.
_LAZY_NAMES = {
    "Batch": "shardline.data.batch",
    "Run": "shardline.run",
    "reshard": "shardline.lifecycle.reshard",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'shardline' has no attribute {name!r}")
    return getattr(import_module(_LAZY_NAMES[name]), name)


def train(
    config: Config | Mapping[str, Any] | Source,
    reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    *,
    data: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    callbacks: Sequence[Callback] = (),
    restart: bool = False,
) -> Result:
    """Trains with the built-in loop, or resumes an earlier run. Call it on every rank.

    It returns when the run has finished and the model is exported. Bad input raises `UserError`.

    Args:
        config: A `Config`, a dict shaped like the YAML, a YAML file or the name of a recipe.
        reward: A reward function or a list of them, in place of the setting `reward.function`.
        data: The training rows, in place of `data.train`. It takes a list of dicts, a `datasets` object or
            a pandas table. A list of several datasets mixes them.
        validation: The validation rows, in place of `data.validation`. It takes the same forms as `data`.
        tools: Functions that the model may call, in place of `agent.tools`.
        environment: An environment's class, or a dict with a class for each data source, in place of
            `agent.environment`.
        callbacks: Functions that get the number and the metrics of every step. A callback can end the run
            by returning true.
        restart: Whether to move an existing run folder aside and train from step 1, as `--restart` does.
    """
    resolved = resolve_arguments(
        config, reward, data, validation, tools, environment, callbacks, needs_reward=True, restart=restart
    )

    from shardline import trainer  # This loads torch, so bad arguments are refused first.

    return trainer.train(*resolved, restart=restart)


def evaluate(
    config: Config | Mapping[str, Any] | Source,
    reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    *,
    model: Source | None = None,
    data: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    environment: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    callbacks: Sequence[Callback] = (),
    restart: bool = False,
) -> Evaluation:
    """Evaluates a model on the validation data, without training. Call it on every rank.

    `model` replaces the setting `model.path`. Either may name a model, a LoRA adapter, a checkpoint or a run
    folder. The other arguments are those of `train`, so that both functions can be called alike. `data`,
    `callbacks` and `restart` concern only training, and have no effect here.

    The metrics and all responses are returned, and saved in a new folder under `<output.dir>/evaluations`.
    Bad input raises `UserError`.
    """
    resolved = resolve_arguments(
        config,
        reward,
        data,
        validation,
        tools,
        environment,
        callbacks,
        needs_reward=True,
        training=False,
        model=model,
    )

    from shardline.evaluation import job  # This loads torch, so bad arguments are refused first.

    return job.evaluate(*resolved)
