"""Episodes in which the policy calls tools, plays against an environment, or both.

An episode resets its environment, and then alternates between the policy's turns and their answers. Tools
answer a turn that has calls, and the environment's `step` answers any other. At the end, the episode asks the
environment for its reward and closes it.
"""

from collections import Counter
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from shardline.agent.environment_session import EnvironmentLost, EnvironmentSession, timed_out
from shardline.agent.environments import Environments, EnvironmentSnapshot, EnvironmentSpec
from shardline.agent.first_prompt import PromptBuilder, PromptTooLong
from shardline.agent.mcp_servers import McpServers
from shardline.agent.tool_runner import CallTool, Command, GetReward, Reset, Step, ToolRunner
from shardline.agent.tools import ToolRegistry, argument_validator, find_call_error, tool_name
from shardline.agent.trajectory import Abandoned, EpisodeSteps, Limit, Trajectory, WaitForCalls, wait_for
from shardline.config.schema import AgentConfig
from shardline.errors import StepFailed, UserError
from shardline.rendering import image_tags
from shardline.rendering.types import Message, Schema, ToolCall
from shardline.runtime.debug_pool import InlinePool
from shardline.runtime.worker_pool import WorkerPool
from shardline.runtime.worker_protocol import NO_TIMEOUT, CallResult, Pool, PoolOptions


class ToolAgent:
    """What all episodes with tools or environments share: the workers, the MCP servers and the schemas.

    It forks workers, so it must be created before any model loads. `copy_environments` says whether a reward
    function reads the environments' attributes.
    """

    def __init__(
        self,
        config: AgentConfig,
        registry: ToolRegistry,
        environments: Environments,
        prompt_builder: PromptBuilder,
        copy_environments: bool,
        debug: bool = False,
    ) -> None:
        self.registry = registry
        self.environments = environments
        self.prompt_builder = prompt_builder
        self.copy_environments = copy_environments
        options = PoolOptions(config.timeout, sessions_per_worker=config.episodes_per_process)
        takes_images = prompt_builder.renderer.encoder.images is not None
        runner = ToolRunner(registry, environments, takes_images)
        self.workers: Pool = InlinePool(runner) if debug else WorkerPool(runner, options)
        self.servers: McpServers | None = None
        try:
            if config.servers:
                timeout = NO_TIMEOUT if debug else config.timeout
                self.servers = McpServers(config.servers, timeout, takes_images)
            self._check_tools()
        except BaseException:
            self.close()
            raise

    def schemas(self, spec: EnvironmentSpec | None) -> list[Schema]:
        """Returns all the tools of an episode that has this environment."""
        schemas = list(self.registry.schemas)
        if self.servers:
            schemas += self.servers.schemas
        if spec:
            schemas += spec.schemas
        return schemas

    def run_episode(self, trajectory: Trajectory, index: int, row: dict[str, Any]) -> EpisodeSteps:
        return ToolEpisode(self, trajectory, row).run(index)

    def close(self) -> None:
        self.workers.close()
        if self.servers:
            self.servers.close()

    def _check_tools(self) -> None:
        """Raises UserError at startup if an episode's tools have the same name or cannot be called."""
        for spec in self.environments.specs.values() or [None]:
            counts = Counter(tool_name(schema) for schema in self.schemas(spec))
            for name, count in counts.items():
                if count > 1:
                    raise UserError(f"Two tools are named {name}. Rename one of them.")
            if counts:
                self._check_chat_template(spec)
                argument_validator()  # It raises UserError if jsonschema is missing.

    def _check_chat_template(self, spec: EnvironmentSpec | None) -> None:
        """Raises UserError if the chat template has no format for tool calls."""
        try:
            self.prompt_builder.renderer.tool_call_parser  # noqa: B018
        except UserError as error:
            if not spec or not spec.tool_names:
                raise
            # The user may not know that the environment has tools.
            methods = ", ".join(sorted(spec.tool_names))
            raise UserError(
                f"{error}\nThese public methods of the environment are tools: {methods}. "
                "If a method is not meant for the policy, start its name with an underscore."
            ) from None


class UserCodeFailed(Exception):
    """An environment has raised, or a tool has returned what the policy cannot read."""


class Observation(NamedTuple):
    """What the tools or the environment answer to one of the policy's turns."""

    messages: list[Message]
    done: bool = False


class ToolEpisode:
    """One episode. Its methods are generators, which yield to the scheduler (see trajectory.py)."""

    def __init__(self, agent: ToolAgent, trajectory: Trajectory, row: dict[str, Any]) -> None:
        self.agent = agent
        self.trajectory = trajectory
        self.episode = trajectory.episode
        self.config = trajectory.config
        self.row = row
        self.environment_name = agent.environments.name_for(trajectory.prompt.source, trajectory.prompt.extra)
        spec = agent.environments.specs.get(self.environment_name)
        self.environment = EnvironmentSession(agent.workers, spec) if spec else None
        is_single_turn = row.get("agent_name") == "single_turn_agent"  # verl's mark for rows without tools.
        self.schemas = [] if is_single_turn else agent.schemas(spec)
        self.limit: Limit | None = None  # The limit that ended the episode, if one did.

    def run(self, index: int) -> EpisodeSteps:
        try:
            yield from self._play_and_score()
            yield from self._close_environment()
        except (UserError, Abandoned):
            if self.environment:  # The run may be about to end, and with it the workers.
                yield WaitForCalls([self.environment.close()], recorded=False)
            raise
        finally:
            if self.environment:
                self.environment.close()  # After any other error, it closes in the background.
        return self.trajectory.to_sample(index)

    def _play_and_score(self) -> Generator[Any, Any, None]:
        if self.environment:
            self.episode.environment = EnvironmentSnapshot()
        try:
            reset_text = yield from self._reset()
            if reset_text is None:
                self.trajectory.fail_at_limit(Limit.TIMEOUT)
                return
            self._check_images(reset_text)
            self.agent.prompt_builder.begin(self.trajectory, reset_text, self.schemas)
            yield from self._play_turns()
            yield from self._score()
        except EnvironmentLost:
            self.episode.timeouts += 1
            self.trajectory.fail_at_limit(Limit.TIMEOUT)
        except PromptTooLong as error:
            raise StepFailed(f"Row {self.trajectory.prompt.row}: {error}") from None
        except UserCodeFailed as error:
            self.trajectory.fail_with_error(str(error))

    def _play_turns(self) -> Generator[Any, Any, None]:
        trajectory = self.trajectory
        conversation = trajectory.conversation
        while True:
            turn = yield from trajectory.take_turn()
            if turn.parsed.calls:
                observation = yield from self._run_calls(turn.parsed.calls)
            elif self.environment and "step" in self.environment.spec.hooks:
                observation = yield from self._step(conversation.text)
            else:
                return

            if observation.done:
                trajectory.truncated = False  # The episode is complete, even if its last turn was cut off.
                break
            if self.episode.turns >= self.config.max_turns:
                self.limit = Limit.TURNS
                break
            conversation.add_observations(observation.messages)
            if trajectory.max_next_turn_tokens <= 0:
                trajectory.truncated = True
                self.limit = Limit.TOKENS
                return
        # The policy never reads the last observation, so it is not tokenized. Rewards and reports show it.
        conversation.messages += [message for message in observation.messages if message["content"]]

    # The environment's hooks

    def _call_hook(self, name: str, command: Command, recorded: bool = True) -> Generator[Any, Any, Any]:
        """Returns the command's value, or None if it timed out."""
        assert self.environment is not None
        result = yield from self.environment.run(command, recorded)
        if timed_out(result):
            self.episode.timeouts += 1
            self.limit = Limit.TIMEOUT
            return None
        if result.error:
            raise UserCodeFailed(self._describe_failure(name, result))
        return result.value["value"]

    def _describe_failure(self, hook_name: str, result: CallResult) -> str:
        return f"The environment's {hook_name} failed on row {self.trajectory.prompt.row}.\n{result.error}"

    def _reset(self) -> Generator[Any, Any, str | None]:
        if not self.environment:
            return ""
        return (yield from self._call_hook("reset", Reset(self.environment_name, self.row)))

    def _step(self, response: str) -> Generator[Any, Any, Observation]:
        value = yield from self._call_hook("step", Step(response))
        text, reward, done = value or ("", 0.0, True)  # A step that times out ends the episode.
        # The reward belongs to the turn's last token. The index counts only the tokens that were sampled.
        last_trained_token = sum(self.trajectory.conversation.loss_mask) - 1
        self.episode.steps.append((last_trained_token, reward))
        return Observation([{"role": "user", "content": self._shorten(text)}], done)

    def _score(self) -> Generator[Any, Any, None]:
        """Fetches the environment's score and attributes. Fails an episode that a limit left unscored."""
        if not self.environment:
            return
        spec = self.environment.spec
        command = GetReward("get_reward" in spec.hooks, self.agent.copy_environments)
        value = yield from self._call_hook("get_reward", command, recorded=False)
        if value is None and command.call_hook and command.copy_attributes:
            # get_reward has timed out, but the reward functions still need the attributes.
            attributes_only = command._replace(call_hook=False)
            value = yield from self._call_hook("get_reward", attributes_only, recorded=False)
        score, snapshot = value or (None, None)
        self.episode.score = score
        if snapshot is not None:
            self.episode.environment = snapshot

        if self.limit is None or score is not None or not spec.gives_rewards:
            return
        # If the turns or tokens run out, the steps' rewards so far can serve as the score. After a timeout
        # they cannot, because the call that timed out has not given its reward.
        if self.limit is Limit.TIMEOUT or not self.episode.steps:
            self.trajectory.fail_at_limit(self.limit)

    def _close_environment(self) -> Generator[WaitForCalls, Any, None]:
        if not self.environment:
            return
        [wait] = yield from wait_for([self.environment.close()], recorded=False)
        if timed_out(wait.result):
            self.episode.timeouts += 1
        elif wait.result.error and not self.episode.error:  # After a failure, close often fails as well.
            self.trajectory.fail_with_error(self._describe_failure("close", wait.result))

    # Tools

    def _run_calls(self, calls: Sequence[ToolCall]) -> Generator[WaitForCalls, Any, Observation]:
        """Runs an environment's tools in the order of their calls, and all other tools side by side."""
        results: dict[int, CallResult] = {}
        futures: dict[int, Future[CallResult]] = {}
        for position, call in enumerate(calls):
            if position < self.config.max_calls:
                error = find_call_error(call, self.schemas)
            else:
                error = f"A turn may make {self.config.max_calls} calls at most."
            if error:
                results[position] = CallResult({"value": {"error": error}})
            elif self.environment and call.name in self.environment.spec.tool_names:
                command = CallTool(call.name, call.arguments, on_environment=True, extra_info={})
                results[position] = yield from self.environment.run(command)
            else:
                futures[position] = self._submit(call)
        if futures:
            waits = yield from wait_for(list(futures.values()))
            for position, wait in zip(futures, waits, strict=True):
                results[position] = wait.result

        messages = []
        for position, entry in enumerate(self.trajectory.conversation.messages[-1]["tool_calls"]):
            name = entry["function"]["name"]
            text = self._shorten(self._read_tool_result(name, results[position]))
            messages.append({"role": "tool", "name": name, "tool_call_id": entry["id"], "content": text})
        return Observation(messages)

    def _submit(self, call: ToolCall) -> Future[CallResult]:
        if call.name in self.agent.registry.tools:
            extra_info = self.trajectory.prompt.extra
            command = CallTool(call.name, call.arguments, on_environment=False, extra_info=extra_info)
            return self.agent.workers.submit(command)
        assert self.agent.servers is not None
        return self.agent.servers.submit(call)

    def _read_tool_result(self, name: str, result: CallResult) -> str:
        """Returns the text that the policy reads, and counts errors and timeouts."""
        if timed_out(result):
            self.episode.timeouts += 1
            return f"Error: The tool did not answer within {self.config.timeout:g} seconds."
        value = {"error": result.error} if result.error else result.value["value"]
        if "unreadable" in value:
            row = self.trajectory.prompt.row
            raise UserCodeFailed(f"The tool {name} failed on row {row}.\n{value['unreadable']}")
        if "error" in value:
            self.episode.errors += 1
            return f"Error: {image_tags.defuse(value['error'])}"
        if value.get("reward") is not None:
            self.episode.tool_rewards.append(float(value["reward"]))
        return value["text"]

    def _check_images(self, text: str) -> None:
        """A processor may refuse a size, such as a crop of one line of pixels."""
        processor = self.trajectory.renderer.encoder.images
        if processor is None:
            return
        try:
            processor.expand_tags(text)
        except UserError as error:
            raise UserCodeFailed(
                f"An image on row {self.trajectory.prompt.row} is unusable: {error}"
            ) from None

    def _shorten(self, text: str) -> str:
        self._check_images(text)
        return self.trajectory.renderer.truncate_middle(text, self.config.max_output_tokens)
