"""Starts the components of a run that trains on rows of its data: SFT, DPO or a reward model."""

from typing import Any

from shardline.algorithm import supervised
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch, total_tokens
from shardline.data.stream import IndexStream
from shardline.lifecycle.job import TrainingJob
from shardline.lifecycle.opening import Opening
from shardline.lifecycle.roles import Roles
from shardline.lifecycle.startup import LoadedModels, load_models
from shardline.lifecycle.supervised_inputs import SupervisedInputs
from shardline.model.kernel_report import prepare_kernels, with_working_fusion
from shardline.model.probe.checks import check_models
from shardline.parallel.mesh import Mesh
from shardline.runtime.supervisor import Supervisor
from shardline.training.functions import AlgorithmFunction
from shardline.training.step import Metrics, Phases
from shardline.training.supervised_actor import SupervisedActor


class SupervisedJob(TrainingJob):
    """A run that starts no engine."""

    inputs: SupervisedInputs

    def __init__(
        self, config: Config, user_objects: UserObjects, supervisor: Supervisor, opening: Opening
    ) -> None:
        super().__init__(config, user_objects, supervisor, opening)
        self.inputs = inputs = SupervisedInputs(check_models(config), self.mesh, user_objects, training=True)
        self.config = config = inputs.config
        self.stream = IndexStream(inputs.train, config.seed, config.data.shuffle, config.data.weights)
        self._open_folder(code_digests={})

        self.components = load_supervised_models(inputs, self.mesh, training=True)
        self._start_phases()
        self.roles = supervised_roles(config, self.components, self.phases)
        self.validator = Validator(inputs, self.roles)
        self.token_count = TokenCount()
        # Every checkpoint records an engine's name. Here it is only the setting's default.
        self._resume({"token_count": self.token_count}, engine_name=config.rollout.engine)

    def next_batch(self) -> Batch:
        with self.phases.enter("data"):
            first_position = self.stream.position
            indices = self.stream.take_indices(self.config.train.prompts_per_step)
            batch = self.inputs.batch(self.inputs.train, indices, first_position)
        self.phases.step.rollouts.append(batch)  # As in RL, the step's metrics describe these batches.
        return batch

    def summarize_step(self, batch: Batch) -> Metrics:
        tokens = total_tokens(batch)
        if self.config.train.method == "reward_model":
            tokens -= len(batch)  # Each sample ends with an id that is not part of its text.
        self.token_count.total += tokens
        counts = self.inputs.train.counts
        return {
            "num_tokens": self.token_count.total,
            "data/rows_cut": counts.cut,
            "data/rows_dropped": counts.dropped,
            "data/rows_with_nothing_to_train": counts.nothing_to_train,
        }

    def validate(self) -> tuple[None, Metrics]:
        """Returns no batch, because this validation samples nothing."""
        return None, self.validator.metrics()


class TokenCount:
    """The tokens of all steps so far, prompts included."""

    def __init__(self) -> None:
        self.total = 0

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["total"]


class Validator:
    """Computes the method's loss and metrics on all of `data.validation`."""

    def __init__(self, inputs: SupervisedInputs, roles: Roles) -> None:
        self.inputs = inputs
        self.roles = roles
        self._batch: Batch | None = None  # It is kept, because the reference's log-probs never change.

    def metrics(self, standard_errors: bool = False) -> Metrics:
        actor = self.roles.actor
        assert isinstance(actor, SupervisedActor)
        if self._batch is None:
            rows = self.inputs.validation
            batch = self.inputs.batch(rows, range(len(rows)))
            if self.roles.reference:
                batch["ref_log_probs"] = self.roles.reference.log_probs(batch)
            self._batch = batch
        metrics = actor.evaluate(self._batch, standard_errors=standard_errors)
        return {"val/loss": metrics["loss"]} | {f"val/{name}": value for name, value in metrics.items()}


def load_supervised_models(inputs: SupervisedInputs, mesh: Mesh, training: bool) -> LoadedModels:
    config = with_working_fusion(inputs.config_for_plan(), mesh)
    file_changes = inputs.file_changes() if training else None  # Only a trained model is exported.
    loaded = load_models(config, mesh, training, inputs.images, actor_file_changes=file_changes)
    prepare_kernels(mesh, list(loaded.models.values()), engine="none")
    return loaded


def supervised_roles(config: Config, loaded: LoadedModels, phases: Phases) -> Roles:
    loss = AlgorithmFunction(getattr(supervised, config.train.method))  # Each loss has its method's name.
    return Roles(config, loaded, phases, loss)
