"""The package's entry point: creates a run's episodes, and reports their scores and metrics."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from shardline.agent.environments import Environments
from shardline.agent.episodes import ToolAgent
from shardline.agent.first_prompt import PromptBuilder
from shardline.agent.function_agent import FunctionAgent, FunctionEpisode
from shardline.agent.function_loading import takes_client
from shardline.agent.images import move_files, with_data_urls
from shardline.agent.tools import ToolRegistry
from shardline.agent.trajectory import EpisodeSteps, Trajectory
from shardline.compat import verl_tools
from shardline.config.schema import Config
from shardline.config.user_objects import UserObjects
from shardline.data.batch import Batch
from shardline.data.image_columns import LIST_COLUMN, SINGLE_COLUMN, image_columns
from shardline.data.image_store import ImageStore
from shardline.data.samples import Prompt, Sample
from shardline.engine.interface import SamplingParams
from shardline.errors import UserError
from shardline.rendering.renderer import Renderer
from shardline.reward.interface import Groups, Score
from shardline.runtime.processes import raise_open_file_limit
from shardline.runtime.worker_protocol import CallResult


class Agent:
    """Creates the episodes of a run, and implements `Reward` for the scores that they bring with them.

    It forks workers, so it must be created before any model loads.

    Args:
        config: The run's config.
        given: Tools and environments from Python, which replace those of the config.
        renderer: The run's chat template and tokenizer.
        max_context_tokens: The most tokens that the run's models can read.
        copy_environments: Whether a reward function reads the environments' attributes.
        columns: The data's further columns, which an agent function may name.
        images: The rank's images, in a run with vision.
    """

    # These two attributes, `offer` and `start` are the `Reward` protocol.
    name = "environment"
    weight = 1.0

    def __init__(
        self,
        config: Config,
        given: UserObjects,
        renderer: Renderer,
        max_context_tokens: int,
        copy_environments: bool,
        columns: Collection[str] = (),
        images: ImageStore | None = None,
    ) -> None:
        self.config = config
        self.images = images
        self.renderer = renderer
        self.max_context_tokens = max_context_tokens
        self.code: list[Any] = []  # The user's functions and classes, whose files a resumed run compares.
        self.gives_scores = False  # Whether episodes can bring a score.
        raise_open_file_limit()  # Every live episode needs at least one.
        self.driver: FunctionAgent | ToolAgent
        if config.agent.function:
            self.driver = self._start_function_agent(given, columns)
        else:
            self.driver = self._start_tool_agent(given, copy_environments)

    def _start_function_agent(self, given: UserObjects, columns: Collection[str]) -> FunctionAgent:
        config = self.config
        if given.tools or given.environment:
            raise UserError("agent.function brings its own tools, so tools and environment cannot be given.")
        if not self.renderer.encoder.uses_chat_template:
            raise UserError("agent.function needs a chat template. Set data.template to a .jinja file.")
        self.gives_scores = True
        other_rewards = [given.rewards, config.reward.functions, config.reward.model, config.teacher.path]
        data = config.data
        columns = {"seed", data.prompt_key, data.answer_key, data.source_key, *columns}
        if self.images:
            columns |= {LIST_COLUMN, SINGLE_COLUMN}
        if config.debug and config.rollout.carry_over:
            _check_agents_can_share_a_process(str(config.agent.function), columns)
        agent = FunctionAgent(
            config.agent,
            self.renderer,
            self.max_context_tokens,
            columns,
            needs_score=not any(other_rewards),
            debug=config.debug,
        )
        self.code = [agent.function]
        return agent

    def _start_tool_agent(self, given: UserObjects, copy_environments: bool) -> ToolAgent:
        config = self.config
        verl_tools.provide_classes()
        registry = ToolRegistry(config.agent.tools, given.tools)
        environments = Environments(given.environment or config.agent.environment)
        specs = environments.specs.values()
        self.code = [*registry.tools.values(), *(spec.factory for spec in specs)]
        self.gives_scores = any(spec.gives_rewards for spec in specs)
        prompt_builder = PromptBuilder(self.renderer, config.data)
        return ToolAgent(
            config.agent, registry, environments, prompt_builder, copy_environments, config.debug
        )

    def limit_concurrency(self, concurrency: int) -> int:
        """Returns how many episodes may run at once. With `debug`, the rank is the only process for them."""
        if not self.config.debug:
            return concurrency
        if isinstance(self.driver, FunctionAgent) and not self.driver.has_client:
            return 1
        if isinstance(self.driver, ToolAgent) and not self.driver.environments.specs:
            return concurrency  # A tool never has a process to itself for more than one call.
        return min(concurrency, self.config.agent.episodes_per_process)

    def check_rows(self, rows: Iterable[tuple[str, Mapping[str, Any]]], has_all_rows: bool = True) -> None:
        """Raises UserError if the keys of `agent.environment` do not fit the data.

        Each row is its data source and its other columns. The rows are read only if the setting is a mapping.
        `has_all_rows` is false if the run only validates, and so has not loaded its training rows.
        """
        if isinstance(self.driver, ToolAgent):
            self.driver.environments.check_rows(rows, has_all_rows)

    def run_episode(self, prompt: Prompt, index: int, sampling: SamplingParams, purpose: str) -> EpisodeSteps:
        """Returns the episode for one sample of a prompt. Nothing runs until the scheduler starts it.

        `index` is the sample's number within its group, and `purpose` is "training" or "validation".
        """
        trajectory = Trajectory(self.renderer, self.config.agent, sampling, self.max_context_tokens, prompt)
        return self.driver.run_episode(trajectory, index, self._row_for(prompt, purpose))

    def keep_images(self, results: Iterable[CallResult]) -> None:
        """Moves the images of finished calls to the rank's store. The episode then sees only their tags."""
        if self.images:
            move_files(results, self.images)

    def _row_for(self, prompt: Prompt, purpose: str) -> dict[str, Any]:
        """Returns the columns that `reset` or the agent may name, with a seed that the whole group shares."""
        seed_key = f"{self.config.seed} {purpose} {prompt.position} environment"
        seed_bytes = hashlib.blake2b(seed_key.encode(), digest_size=4).digest()
        row: dict[str, Any] = {"seed": int.from_bytes(seed_bytes, "big") >> 1}  # It fits a signed int32.
        data = self.config.data
        columns = {
            data.prompt_key: prompt.content,
            data.answer_key: prompt.answer,
            data.source_key: prompt.source,
        }
        for name, value in columns.items():
            if value not in (None, ""):
                row[name] = value
        if self.images is None:
            return row | prompt.extra
        if prompt.tagged_content is None:
            return row | image_columns(prompt, self.images) | prompt.extra
        if isinstance(self.driver, FunctionAgent):  # It has to send the images along with its prompt.
            row[data.prompt_key] = with_data_urls(prompt.tagged_content, self.images)
        return row | prompt.extra | image_columns(prompt, self.images)

    def offer(self, group: Sequence[Sample]) -> None:
        """Does nothing, because a finished episode already has its score."""

    def start(self, groups: Groups) -> Callable[[], list[Score]]:
        return lambda: [_score_of(sample) for sample in chain(*groups)]

    def close(self) -> None:
        self.driver.close()


def _check_agents_can_share_a_process(spec: str, columns: Collection[str]) -> None:
    if not takes_client(spec, columns):
        raise UserError(
            "debug=true cannot be combined with rollout.carry_over for an agent.function that builds its own "
            "client. Paused agents would share the rank's process, and their requests could not be told "
            "apart. Set rollout.carry_over=0, or give the function a `client` parameter."
        )


def _score_of(sample: Sample) -> Score:
    episode = sample.episode
    if episode is None:
        return Score(None, {})
    return Score(episode.reward, episode.extras if isinstance(episode, FunctionEpisode) else {})


def episode_metrics(batch: Batch) -> dict[str, Any]:
    """Returns the counts of a batch's episodes, or nothing if it has none."""
    episodes = [sample.episode for sample in batch.samples if sample.episode]
    if not episodes:
        return {}
    turns = [episode.turns for episode in episodes]
    return {
        "num_turns/mean": fmean(turns),
        "num_turns/max": max(turns),
        "num_turns/min": min(turns),
        "agent/tool_calls": sum(episode.calls for episode in episodes),
        "agent/tool_errors": sum(episode.errors for episode in episodes),
        "agent/tool_timeouts": sum(episode.timeouts for episode in episodes),
        "agent/failures": sum(episode.error is not None for episode in episodes),
        "agent/exceptions": sum(episode.raised for episode in episodes),
    }
