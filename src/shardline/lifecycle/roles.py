"""Wraps a run's sharded models in the objects that a training loop uses."""

from typing import Any

from shardline.config.schema import Config
from shardline.lifecycle.startup import LoadedModels
from shardline.training.actor import Actor
from shardline.training.critic import Critic
from shardline.training.functions import AlgorithmFunction
from shardline.training.gap import GapCheck
from shardline.training.kl_control import KLController
from shardline.training.models import FrozenModel, TrainedModel, UpdateSettings
from shardline.training.policy_objective import LossSettings
from shardline.training.step import Phases
from shardline.training.supervised_actor import RewardModelActor, SupervisedActor
from shardline.training.teacher import Teacher

ACTOR_CLASSES = {
    "rl": Actor,
    "sft": SupervisedActor,
    "dpo": SupervisedActor,
    "reward_model": RewardModelActor,
}


class Roles:
    """The actor, and whichever of the critic, the reference and the teacher the config needs."""

    def __init__(
        self,
        config: Config,
        loaded: LoadedModels,
        phases: Phases,
        loss: AlgorithmFunction,
        gap_check: GapCheck | None = None,
    ) -> None:
        models = loaded.models
        offloader = loaded.offloader
        kl_in_loss = config.uses_reference and config.kl.placement == "loss"
        loss_settings = LossSettings(
            algorithm=config.algorithm,
            total_steps=config.train.steps,
            loss_scale=config.algorithm.loss_scale or config.response_tokens,
            kl_loss_estimator=config.kl.chosen_estimator if kl_in_loss else None,
            seed=config.seed,
            teacher=config.teacher,
            dpo=config.dpo,
        )
        self.kl = KLController(config.kl)

        updates = UpdateSettings(
            config.train.steps, config.train.max_bad_updates, config.algorithm.critic_warmup
        )
        self.actor: Actor = ACTOR_CLASSES[config.train.method](
            models["actor"], offloader, phases, updates, loss_settings, loss, self.kl, gap_check
        )
        self.trained: list[TrainedModel] = [self.actor]

        self.critic: Critic | None = None
        if "critic" in models:
            updates = UpdateSettings(config.train.steps, config.train.max_bad_updates)
            self.critic = Critic(models["critic"], offloader, phases, updates, loss_settings)
            self.trained.append(self.critic)
        self.reference: FrozenModel | None = None
        if "reference" in models:
            self.reference = FrozenModel(models["reference"], offloader, phases, "ref")
        self.teacher: Teacher | None = None
        teachers = [model for model in models.values() if model.role == "teacher"]
        if teachers:
            self.teacher = Teacher(teachers, models["actor"], config.teacher, offloader, phases)

    def state_dict(self) -> dict[str, Any]:
        """Returns the training state that is not part of a model or its optimizer."""
        nonfinite = {model.sharded.role: model.nonfinite_in_a_row for model in self.trained}
        return self.kl.state_dict() | {"nonfinite_in_a_row": nonfinite}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kl.load_state_dict(state)
        for model in self.trained:
            model.nonfinite_in_a_row = state["nonfinite_in_a_row"].get(model.sharded.role, 0)
