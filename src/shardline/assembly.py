"""Starts what a run computes with: its prompts, its rewards, its models and its engine."""

from contextlib import ExitStack, closing
from dataclasses import replace

from shardline.agent.start import Agent
from shardline.config.models import model_specs
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.prompts import load_prompts
from shardline.data.sources import ReadOptions
from shardline.data.stream import PromptStream
from shardline.engine.start import start_engine, with_chosen_engine
from shardline.errors import UserError
from shardline.model.classifier import Classifier
from shardline.model.kernel_report import prepare_kernels, with_working_fusion
from shardline.model.offload import Offloader
from shardline.model.probe.checks import max_context_length
from shardline.model.sharded import ShardedModel
from shardline.monitor.clock import PhaseTimer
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


class Inputs:
    """All that needs no model, so that a fault in it shows before one loads. `stack` closes the workers."""

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        stack: ExitStack,
        given: UserObjects,
        training: bool,
        format_1: bool = False,
    ) -> None:
        self.tokenizer = tokenizer = load_tokenizer(config.model.path, config.data.template)
        self.functions = find_functions(config, given.rewards)
        reading = ReadOptions(given.rows, row_check(config, self.functions), format_1)
        self.train, self.validation = (
            load_prompts(paths, config.data, tokenizer, mesh, reading)
            for paths in (config.data.train * training, config.data.validation)
        )
        self.config = config = _in_steps(config, len(self.train)) if training else config
        text = ResponseText(tokenizer, config.reward.special_tokens, stop_ids(config.model.path, tokenizer))
        columns = self.train.columns | self.validation.columns
        self.scorer = stack.enter_context(closing(Scorer(config, self.functions, text, mesh, columns)))
        self.agent = stack.enter_context(closing(self._agent(given))) if config.agent.enabled else None
        if self.agent and self.agent.scores:
            self.scorer.rewards.append(self.agent)
        if self.agent and not (self.scorer.rewards or config.reward.model or config.teacher.path):
            raise UserError(
                "There is no reward: give the environment step or get_reward, or set reward.function."
            )

    def _agent(self, given: UserObjects) -> Agent:
        config = self.config
        template = Renderer(self.train.encoder, stop_ids(config.model.path, self.tokenizer))
        shows = any("environments" in reward.function.wanted for reward in self.scorer.functions)
        return Agent(config, given, template, max_context_length(config), shows)


def _in_steps(config: Config, prompts: int) -> Config:
    """Turns `train.data_passes` into `train.steps`."""
    passes, per_step = config.train.data_passes, config.train.prompts_per_step
    if not passes:
        return config
    steps = passes * max(1, prompts // per_step)
    if steps * per_step < prompts:
        warn_rank0(
            f"{prompts - steps * per_step} of the {prompts} prompts do not fill a step, and are not used."
        )
    return replace(config, train=replace(config.train, steps=steps, data_passes=None))


def assemble(
    inputs: Inputs,
    mesh: Mesh,
    stack: ExitStack,
    training: bool,
    engine_so_far: str | None = None,
    stream: PromptStream | None = None,
) -> tuple[dict[str, ShardedModel], Offloader, RolloutManager]:
    config, tokenizer = inputs.config, inputs.tokenizer
    runnable = with_chosen_engine(with_working_fusion(config, mesh), mesh, engine_so_far)
    smallest = min(
        mesh.all_gather_object(capacity(mesh.device))
    )  # ranks with other budgets would cut other packs
    resources = plan_resources(runnable, mesh.size, smallest, mesh.kind, training)
    if mesh.size > 1 or config.model.dtype == "bfloat16":  # FSDP2 gathers or casts
        keep_freed_memory(mesh.device)
    models: dict[str, ShardedModel] = {}
    for role, spec in model_specs(config, training).items():
        kind, base = (
            Classifier if spec.head == "classes" else ShardedModel,
            spec.shares_base_with and models[spec.shares_base_with].base,
        )
        models[role] = kind(spec, runnable, mesh, resources, base=base)
    if isinstance(classifier := models.get("reward"), Classifier):
        inputs.scorer.rewards.insert(0, ModelReward(classifier, tokenizer))
    offloader = Offloader(models.values(), resources.offload)
    engine = stack.enter_context(closing(start_engine(runnable, mesh, tokenizer, resources)))
    prepare_kernels(mesh, list(models.values()), runnable.rollout.engine)
    sampler = RolloutManager(
        config, mesh, tokenizer, engine, inputs.scorer, PhaseTimer(config, mesh), inputs.agent, stream
    )
    return models, offloader, stack.enter_context(closing(sampler))
