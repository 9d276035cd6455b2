"""Starts the components of a run: first its prompts and rewards, then its models and its engine."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from shardline.agent.start import Agent
from shardline.checkpoint.changes import RunHistory
from shardline.config.models import model_settings, model_specs, stays_on_device
from shardline.config.resources import Resources
from shardline.config.schema import Config, RolloutConfig
from shardline.config.sides import holds_model
from shardline.config.user_objects import UserObjects
from shardline.data.image_setup import VisionSwitch
from shardline.data.image_store import ImageStore
from shardline.data.prompts import PromptSet, load_prompts, read_prompts
from shardline.data.sources import ReadOptions
from shardline.data.stream import PromptStream
from shardline.engine.interface import Engine
from shardline.engine.start import start_engine, with_chosen_engine
from shardline.errors import UserError
from shardline.model.classifier import Classifier
from shardline.model.kernel_report import prepare_kernels, with_working_fusion
from shardline.model.offload import Offloader
from shardline.model.probe.checks import max_context_length
from shardline.model.probe.image_checks import check_image_models
from shardline.model.sharded import ShardedModel
from shardline.model.vision.vision import Vision
from shardline.monitor.timer import PhaseTimer
from shardline.parallel.mesh import Mesh
from shardline.plan.planner import plan_resources
from shardline.rendering.renderer import Renderer
from shardline.rendering.tokenizer import load_tokenizer, stop_ids
from shardline.reward.model import ModelReward
from shardline.reward.responses import ResponseText
from shardline.reward.scorer import Scorer, find_functions, row_check
from shardline.rollout.manager import RolloutManager
from shardline.runtime.cpu import keep_freed_memory
from shardline.runtime.device import capacity
from shardline.text import warn_rank0


class PromptInputs:
    """The tokenizer and the prompts, which are all the inputs of a rank that only trains.

    With the `history` of a resumed run, the prompts are read as that run has read them.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        user_objects: UserObjects,
        training: bool,
        history: RunHistory | None = None,
    ) -> None:
        self.config = config
        self.mesh = mesh
        # A run that began with checkpoint format 1 keeps that release's way of reading the prompts.
        self.format_1 = history is not None and history.first_format == 1
        self.tokenizer = load_tokenizer(config.model.path, config.data.template)
        vision = VisionSwitch(config, self.tokenizer)
        self.reward_functions = find_functions(config, user_objects.rewards)
        fingerprint = history.data_fingerprint if history else None
        self.train = self._read_prompts(config.data.train if training else (), user_objects.rows, vision)
        self.validation = self._read_prompts(config.data.validation, user_objects.rows, vision)
        self.images = vision.store  # None in a run without the vision tower.
        self.config = config = vision.config
        self.train.prepare(mesh, fingerprint, self.images)
        self.validation.prepare(mesh, None, self.images)
        if training:
            self.config = with_steps_for_data_passes(config, len(self.train))

    def load_prompts(self, names: tuple[str, ...], tables: Mapping[str, Iterable[Any]]) -> PromptSet:
        """Each name is a file, or a key of `tables`, which holds rows from the user's script. Collective."""
        options = self._read_options(tables)
        return load_prompts(names, self.config.data, self.tokenizer, self.mesh, options, self.images)

    def _read_prompts(
        self, names: tuple[str, ...], tables: Mapping[str, Iterable[Any]], vision: VisionSwitch
    ) -> PromptSet:
        options = self._read_options(tables)
        prompts = read_prompts(names, self.config.data, self.tokenizer, self.mesh, options, vision.is_allowed)
        if prompts.images:
            vision.turn_on()
        return prompts

    def _read_options(self, tables: Mapping[str, Iterable[Any]]) -> ReadOptions:
        return ReadOptions(tables, row_check(self.config, self.reward_functions), self.format_1)


class Inputs(PromptInputs):
    """The components that need no model. They start first, so that a mistake in them shows at once.

    The worker processes of rewards and agents are forked here, while the rank is still small. `cleanup`
    closes them.
    """

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        cleanup: ExitStack,
        user_objects: UserObjects,
        training: bool,
        history: RunHistory | None = None,
    ) -> None:
        super().__init__(config, mesh, user_objects, training, history)
        config = self.config
        stop_tokens = stop_ids(config.model.path, self.tokenizer)
        response_text = ResponseText(self.tokenizer, config.reward.special_tokens, stop_tokens)
        columns = self.train.columns | self.validation.columns
        self.scorer = cleanup.enter_context(
            closing(Scorer(config, self.reward_functions, response_text, mesh, columns, self.images))
        )
        self.agent: Agent | None = None
        if config.agent.enabled:
            renderer = Renderer(self.train.encoder, stop_tokens)
            # A reward function with the parameter `environments` needs a copy of each episode's one.
            copy_environments = any(
                "environments" in reward.function.argument_names for reward in self.scorer.functions
            )
            context_length = max_context_length(config)
            agent = Agent(
                config, user_objects, renderer, context_length, copy_environments, columns, self.images
            )
            self.agent = cleanup.enter_context(closing(agent))
            records = chain(self.train.records(), self.validation.records())
            agent.check_rows(((record.source, record.extra) for record in records), has_all_rows=training)
            if agent.gives_scores:  # The environment gives a reward of its own.
                self.scorer.rewards.append(agent)

    def require_reward(self) -> None:
        """Refuses an agent run with nothing to learn from. The config's checks cover the other runs."""
        if self.agent and not (self.scorer.rewards or self.config.reward.model or self.config.teacher.path):
            raise UserError(
                "There is no reward: give the environment step or get_reward, or set reward.function."
            )


def with_steps_for_data_passes(config: Config, num_prompts: int) -> Config:
    """Turns `train.data_passes` into `train.steps`."""
    if not config.train.data_passes:
        return config
    per_step = config.train.prompts_per_step
    steps = config.train.data_passes * max(1, num_prompts // per_step)
    unused = num_prompts - steps * per_step
    if unused > 0:
        warn_rank0(f"{unused} of the {num_prompts} prompts do not fill a step, and are not used.")
    return replace(config, train=replace(config.train, steps=steps, data_passes=None))


@dataclass(frozen=True)
class LoadedModels:
    """A run's models, and what moves and measures them."""

    models: dict[str, ShardedModel]  # By role.
    resources: Resources
    offloader: Offloader
    timer: PhaseTimer
    vision: Vision | None  # None in a run without images.


@dataclass(frozen=True)
class Components(LoadedModels):
    """The models of an RL run, and the components that sample."""

    engine: Engine
    rollouts: RolloutManager
    rollout_config: RolloutConfig  # Here, `engine: auto` has been resolved.


def start_components(
    inputs: Inputs, cleanup: ExitStack, stream: PromptStream | None, previous_engine: str | None = None
) -> Components:
    """Loads the models and starts the engine. Without a `stream` of prompts, only validation is possible.

    `previous_engine` is the engine that a resumed run has used so far. Collective.
    """
    mesh = inputs.mesh
    training = stream is not None
    config = with_chosen_engine(
        with_working_fusion(inputs.config, mesh), mesh, previous_engine, inputs.images
    )
    loaded = load_models(config, mesh, training, inputs.images)
    components = start_sampling(inputs, config, loaded, cleanup, stream)
    prepare_kernels(mesh, list(loaded.models.values()), config.rollout.engine)
    return components


def start_sampling(
    inputs: Inputs, config: Config, loaded: LoadedModels, cleanup: ExitStack, stream: PromptStream | None
) -> Components:
    """Starts the engine that `config` has chosen, and the rollouts. Collective."""
    mesh = inputs.mesh
    reward_model = loaded.models.get("reward")
    if isinstance(reward_model, Classifier):
        inputs.scorer.rewards.insert(0, ModelReward(reward_model, inputs.tokenizer))
        if inputs.images:
            warn_rank0("reward.model reads only text. It gets <image> in the place of each image.")
    if stream is None:  # Without training, the actor's tower is frozen too, and the engine must share it.
        config = replace(config, model=replace(config.model, train_vision=False))
    engine = start_engine(config, mesh, inputs.tokenizer, loaded.resources, loaded.vision)
    cleanup.enter_context(closing(engine))
    rollouts = RolloutManager(
        inputs.config,
        mesh,
        inputs.tokenizer,
        engine,
        inputs.scorer,
        loaded.timer,
        inputs.agent,
        stream,
        inputs.images,
    )
    cleanup.callback(rollouts.close)
    return Components(**vars(loaded), engine=engine, rollouts=rollouts, rollout_config=config.rollout)


def load_models(
    config: Config,
    mesh: Mesh,
    training: bool,
    images: ImageStore | None,
    only_samples: bool = False,
    actor_file_changes: dict[str, dict[str, Any]] | None = None,
) -> LoadedModels:
    """Plans the memory, and loads the models that the config needs on this rank's side. Collective.

    `actor_file_changes` are the keys to set in the JSON files of the actor's export, by file name.
    """
    vision = _start_vision(config, mesh, training, images)
    # All ranks plan for the smallest device, because they must cut a batch into the same micro-batches.
    device_bytes = min(mesh.all_gather_object(capacity(mesh.device)))
    resources = plan_resources(config, mesh.size, device_bytes, mesh.device_kind, training, only_samples)
    keep_freed_memory(mesh.device)

    models: dict[str, ShardedModel] = {}
    for role, spec in model_specs(config, training).items():
        if not holds_model(config.rollout, spec.role, only_samples):
            continue
        model_class = Classifier if spec.head == "classes" else ShardedModel
        shared_base = models[spec.shares_base_with].base if spec.shares_base_with else None
        settings = model_settings(config)
        if role == "actor" and actor_file_changes:
            settings = replace(settings, file_changes=actor_file_changes)
        models[role] = model_class(spec, settings, mesh, resources, base=shared_base, vision=vision)

    # FSDP2 itself moves the models of memory.offload_layers, a block at a time.
    resident = [role for role, model in models.items() if stays_on_device(model.spec, config, mesh.size)]
    offloader = Offloader(models.values(), resources.offload, [*resident, *config.memory.offload_layers])
    return LoadedModels(models, resources, offloader, PhaseTimer(config, mesh), vision)


def _start_vision(config: Config, mesh: Mesh, training: bool, images: ImageStore | None) -> Vision | None:
    if images is None:
        if training and config.model.train_vision:
            raise UserError(
                "model.train_vision is true, but the run has no images. If tools or environments supply "
                "them, set model.vision=true."
            )
        return None
    check_image_models(config, images.processor, training)
    dtype = mesh.device_kind.compute_dtype(config.model.dtype)
    return Vision(images, dtype, mesh.device, samples=config.train.method == "rl")
