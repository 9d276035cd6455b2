"""The base classes of the models that a training loop gets from `Run`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from shardline.algorithm.schedules import lr_factor
from shardline.data.batch import Batch
from shardline.errors import UserError
from shardline.model.offload import Offloader
from shardline.model.sharded import ShardedModel
from shardline.training.step import Metrics, Phases


class Model:
    """The actor, the critic and the reference all have these methods.

    All methods of a model are collective: every rank calls them with the same batch.
    """

    def __init__(self, sharded: ShardedModel, offloader: Offloader, phases: Phases, timer_name: str) -> None:
        self.sharded = sharded  # The model's shards on this rank. This attribute is not a public interface.
        self._offloader = offloader
        self._phases = phases
        self._timer_name = timer_name

    def offload(self) -> None:
        """Moves the model and its optimizer state to host memory, if `memory.offload` is on."""
        with self._phases.timer.phase("update_weights"):
            self._offloader.offload(self.sharded)

    def onload(self) -> None:
        """Moves the model back to the device, and offloads the other models. Using a model does this too."""
        with self._phases.timer.phase(self._timer_name):
            self._offloader.onload(self.sharded)


class FrozenModel(Model):
    """`run.reference`: the frozen model against which the KL is measured."""

    def log_probs(self, batch: Batch) -> Tensor:
        """Returns the log-prob of each sampled token at the sampling temperature, without gradients."""
        with self._phases.enter(self._timer_name):
            self._offloader.onload(self.sharded)
            return self.sharded.forward(batch).log_probs


@dataclass
class UpdateCounts:
    """One model's updates in the current step."""

    attempted: bool = False  # Whether `forward_backward` has run.
    applied: int = 0
    nonfinite: int = 0  # Updates that were skipped because the gradient was not finite.


@dataclass(frozen=True)
class UpdateSettings:
    total_steps: int
    max_bad_updates: int
    idle_steps: int = 0  # For the actor, `algorithm.critic_warmup`. The lr schedule starts after these.


class TrainedModel(Model):
    """The actor or the critic: a model with an optimizer."""

    def __init__(
        self, sharded: ShardedModel, offloader: Offloader, phases: Phases, settings: UpdateSettings
    ) -> None:
        super().__init__(sharded, offloader, phases, f"update_{sharded.role}")
        self.version = 0  # The number of updates since this process started.
        self.nonfinite_in_a_row = 0
        self._update_settings = settings
        self._counts = UpdateCounts()

    @property
    def diverged(self) -> bool:
        """Whether `train.max_bad_updates` gradients in a row were not finite, which halts the run."""
        # The count in a row survives a resume. The first condition lets a resumed run try an update again.
        return self._counts.nonfinite > 0 and self.nonfinite_in_a_row >= self._update_settings.max_bad_updates

    @property
    def lr(self) -> float:
        """The learning rate of the current step."""
        optimizer = self.sharded.spec.optimizer
        assert optimizer is not None
        step = max(self._phases.step.number - self._update_settings.idle_steps, 1)
        total_steps = max(self._update_settings.total_steps - self._update_settings.idle_steps, 1)
        warmup = optimizer.warmup or int(optimizer.warmup_ratio * total_steps)
        return optimizer.lr * lr_factor(step, total_steps, optimizer.schedule, warmup, optimizer.min_lr_ratio)

    def optim_step(self) -> Metrics:
        """Clips the accumulated gradients, applies them with AdamW, and clears them.

        Returns the gradient norm and the learning rate. A gradient that is not finite is skipped and counted.
        """
        role = self.sharded.role
        if not self._phases.in_step:
            raise UserError(
                f"Call {role}.optim_step() inside `for step in run.steps():`, which saves its result."
            )
        if not self.sharded.has_gradients:
            raise UserError(
                f"The {role} has no gradients. Call {role}.forward_backward() before optim_step()."
            )
        with self._phases.enter(self._timer_name, can_drop_step=False):
            self._offloader.onload(self.sharded, optimizer=True)
            metrics = {"lr": self.lr}
            grad_norm = self.sharded.grad_norm()  # This is a global norm, so all ranks decide alike.
            if math.isfinite(grad_norm) and not self.diverged:
                self._phases.step.weights_changed = True
                self.sharded.step(self.lr, grad_norm)
                self.version += 1
                self._counts.applied += 1
                self.nonfinite_in_a_row = 0
                metrics["grad_norm"] = grad_norm
            else:
                self.sharded.zero_grad()
                self._counts.nonfinite += 1
                self.nonfinite_in_a_row += 1
        return self._with_prefix(metrics)

    def zero_grad(self) -> None:
        """Discards the accumulated gradients without applying them."""
        self.sharded.zero_grad()

    def end_step(self) -> Metrics:
        """`run.steps()` calls this after each step. It returns the step's update counts."""
        role = self.sharded.role
        if self.sharded.has_gradients:
            raise UserError(
                f"Step {self._phases.step.number} ended with gradients that a checkpoint cannot hold. Call "
                f"{role}.optim_step() or {role}.zero_grad() after {role}.forward_backward()."
            )
        metrics: Metrics = {"updates": self._counts.applied}
        if self._counts.attempted:
            metrics |= {"lr": self.lr, "nonfinite_updates": self._counts.nonfinite}
        self._counts = UpdateCounts()
        with self._phases.timer.phase(self._timer_name):
            self._offloader.offload_optimizer(self.sharded)
        return self._with_prefix(metrics)

    def _begin_forward_backward(self, batch: Batch) -> None:
        if not len(batch):
            raise UserError(f"{self.sharded.role}.forward_backward() needs a batch with at least one sample.")
        self._offloader.onload(self.sharded, optimizer=True)
        self._counts.attempted = True

    def _with_prefix(self, metrics: Mapping[str, float]) -> Metrics:
        return {f"{self.sharded.role}/{name}": value for name, value in metrics.items()}
