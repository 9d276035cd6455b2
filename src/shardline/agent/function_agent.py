"""Episodes that a user's own agent drives, by sending requests to the policy as it would to a hosted model.

The agent runs in a worker (function_runner.py). Its requests arrive through the endpoint and the episode's
`Channel`, and the episode turns each of them into a turn of the policy.
"""

import logging
import secrets
import threading
from collections.abc import Collection, Generator
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import psutil

from shardline.agent.channel import Answer, Channel, Refusal, RefusalReason, TurnReply, TurnRequest
from shardline.agent.clients import PolicyEnvironment, import_client, preload_clients
from shardline.agent.endpoint.api import PolicyInfo
from shardline.agent.endpoint.keys import FindChannel
from shardline.agent.function_loading import fresh_user_modules, takes_client
from shardline.agent.function_runner import FunctionRunner, RunAgent
from shardline.agent.normalize import normalize
from shardline.agent.trajectory import (
    EpisodeSteps,
    GenerateTurn,
    Limit,
    ReplayMismatch,
    Trajectory,
    WaitResult,
    wait_for,
)
from shardline.config.schema import AgentConfig
from shardline.data.samples import Episode
from shardline.errors import StepFailed, UserError
from shardline.plugins import load_function
from shardline.rendering.renderer import Renderer
from shardline.runtime import processes
from shardline.runtime.debug_pool import ThreadPool
from shardline.runtime.worker_pool import WorkerPool
from shardline.runtime.worker_protocol import CallResult, Pool, PoolOptions

if TYPE_CHECKING:
    from shardline.agent.endpoint.server import Endpoint

MAX_REFUSALS = 16  # In a row. An agent that retries forever would otherwise never end.
SPARE_OPEN_FILES = 8  # For whatever else the rank opens while the agents run.
# What the openai client's `parse` and the Agents SDK raise for a reply that was cut off.
TRUNCATION_ERRORS = ("LengthFinishReasonError", "response.incomplete", "finish_reason='length'")

log = logging.getLogger(__name__)


@dataclass
class FunctionEpisode(Episode):
    # The other entries of a dict that the agent returns.
    extras: dict[str, Any] = field(default_factory=dict)


class FunctionAgent:
    """What all episodes of `agent.function` share: the workers and the endpoint.

    It forks workers, so it must be created before any model loads.

    Args:
        config: The run's `agent` settings.
        renderer: The run's chat template and tokenizer.
        max_context_tokens: The most tokens that the run's models can read.
        columns: The names that the function's parameters may take from a row.
        needs_score: Whether the run has no reward besides what the agent returns.
        debug: Whether the agent runs in threads of the rank.
    """

    def __init__(
        self,
        config: AgentConfig,
        renderer: Renderer,
        max_context_tokens: int,
        columns: Collection[str],
        needs_score: bool,
        debug: bool = False,
    ) -> None:
        assert config.function
        self.debug = debug
        self.workers: Pool
        self.has_client = has_client = takes_client(config.function, columns)
        self.channels: dict[str, Channel] = {}  # Of the live episodes, by API key.
        policy = describe_policy(renderer, max_context_tokens, keeps_stop_strings=has_client)
        self.endpoint = _start_endpoint(self.channels.get, policy)
        # An agent cannot start again after a crash, because its earlier requests have become turns.
        options = PoolOptions(config.timeout, sessions_per_worker=config.episodes_per_process, retries=False)
        try:
            if has_client:
                self._start_workers_with_client(config.function, options, needs_score)
            else:
                self._start_workers_with_env_vars(config.function, options, needs_score)
        except BaseException:
            self.endpoint.close()
            raise
        self.max_connections = processes.open_file_limit() - psutil.Process().num_fds() - SPARE_OPEN_FILES
        self.warned_of_result = False

    def _start_workers_with_client(self, spec: str, options: PoolOptions, needs_score: bool) -> None:
        import_client()  # Once, before the workers are forked.
        self.function = load_function(spec)
        runner = FunctionRunner(self.function, needs_score, None)
        self.workers = ThreadPool(runner) if self.debug else WorkerPool(runner, options)

    def _start_workers_with_env_vars(self, spec: str, options: PoolOptions, needs_score: bool) -> None:
        """Imports the agent and forks the workers while environment variables point clients to the policy.

        Afterwards, the rank's own variables and modules are restored.
        """
        if options.sessions_per_worker > 1:
            log.warning(
                "agent.episodes_per_process has no effect, because an agent that builds its own client needs "
                "a process to itself. Give the function a `client` parameter to share processes."
            )
        env_vars = PolicyEnvironment(self.endpoint.port, self.endpoint.keys.run_key)
        agent_modules: dict[str, ModuleType] = {}
        one_at_a_time = threading.Lock()  # An agent may run on after its episode has ended.

        def run_in_rank(command: RunAgent) -> dict[str, Any]:
            with one_at_a_time, env_vars.applied(), fresh_user_modules(spec, agent_modules):
                return runner(command)

        with env_vars.applied(), fresh_user_modules(spec, agent_modules):
            self.function = load_function(spec)
            preload_clients()
            runner = FunctionRunner(self.function, needs_score, env_vars)
            if self.debug:
                self.workers = ThreadPool(run_in_rank)
            else:
                self.workers = WorkerPool(runner, replace(options, sessions_per_worker=1))

    def run_episode(self, trajectory: Trajectory, index: int, row: dict[str, Any]) -> EpisodeSteps:
        if len(self.channels) >= self.max_connections:
            raise StepFailed(
                f"{len(self.channels) + 1} live agents need a connection each, but the limit on open files "
                f"is {processes.open_file_limit()}. Raise it with `ulimit -n`, or lower agent.concurrency."
            )
        episode = FunctionEpisode()
        trajectory.episode = episode
        api_key = secrets.token_urlsafe(24)
        channel = Channel(self.workers)
        turn_server = TurnServer(trajectory, channel)
        self.channels[api_key] = channel
        try:
            command = RunAgent(self.endpoint.port, api_key, row)
            self.workers.submit(command, channel.session_id).add_done_callback(channel.end)
            result = yield from turn_server.serve_until_agent_ends()
        finally:
            del self.channels[api_key]
            channel.close()

        if result.value:
            episode.score = result.value.get("score")
            episode.extras = result.value.get("extras", {})
            self._warn_if_ignored(result.value)
        limit = Limit.TOKENS if channel.last_request_too_large else turn_server.limit
        _fail_if_needed(trajectory, result, limit)
        return trajectory.to_sample(index)

    def close(self) -> None:
        self.workers.close()
        self.endpoint.close()

    def _warn_if_ignored(self, value: dict[str, Any]) -> None:
        if "ignored" in value and not self.warned_of_result:
            self.warned_of_result = True
            log.warning(
                f"agent.function returned {value['ignored']}, which is not a score, so only the run's other "
                "rewards count. Return a number or a dict with 'score' to add one, or None to add nothing."
            )


def describe_policy(renderer: Renderer, max_context_tokens: int, keeps_stop_strings: bool) -> PolicyInfo:
    thinking_key = renderer.thinking_key

    def count_tokens(request: TurnRequest) -> int:
        request = normalize(request, thinking_key)
        return len(renderer.encode_prompt(request.messages, request.tools, request.template_args).ids)

    chat_template = str(renderer.tokenizer.chat_template)
    takes_images = renderer.encoder.images is not None
    return PolicyInfo(
        renderer.decode,
        count_tokens,
        max_context_tokens,
        chat_template,
        thinking_key,
        keeps_stop_strings,
        takes_images,
    )


def _start_endpoint(find_channel: FindChannel, policy: PolicyInfo) -> "Endpoint":
    try:
        from shardline.agent.endpoint.server import Endpoint
    except ImportError as error:
        raise UserError(f"agent.function needs an HTTP server: pip install aiohttp. ({error})") from None
    return Endpoint(find_channel, policy)


def _fail_if_needed(trajectory: Trajectory, result: CallResult, limit: Limit | None) -> None:
    """Fails the episode if a limit has left it without a score, or else if its agent has raised.

    An agent usually raises when it reaches a limit. That is no bug, so `agent.on_error` does not apply.
    """
    recorded_timeout = result.value and result.value.get("timed_out")  # Older checkpoints have this form.
    if result.timed_out or recorded_timeout:
        trajectory.episode.timeouts += 1
        limit = Limit.TIMEOUT
    elif trajectory.truncated and any(text in result.error for text in TRUNCATION_ERRORS):
        limit = limit or Limit.TURN_TOKENS

    if limit and trajectory.episode.score is None:
        trajectory.fail_at_limit(limit)
    elif result.error:
        trajectory.fail_with_error(f"agent.function failed on row {trajectory.prompt.row}.\n{result.error}")


class TurnServer:
    """Answers one agent's requests with turns of the policy."""

    def __init__(self, trajectory: Trajectory, channel: Channel) -> None:
        self.trajectory = trajectory
        self.channel = channel
        self.limit: Limit | None = None  # Set while the agent's last request was refused because of a limit.

    def serve_until_agent_ends(self) -> Generator[Any, Any, CallResult]:
        """Returns the result of the agent's call."""
        refusals_in_a_row = 0
        while refusals_in_a_row < MAX_REFUSALS:
            [event] = yield from wait_for([self.channel.next_event()])
            request = _request_in(event)
            if request is None:
                return event.result
            answer = yield from self.serve(request)
            self.channel.answer(answer)
            refusals_in_a_row = refusals_in_a_row + 1 if isinstance(answer, Refusal) else 0
        assert isinstance(answer, Refusal)
        return CallResult(error=f"{MAX_REFUSALS} of its requests in a row were refused: {answer.message}")

    def serve(self, request: TurnRequest) -> Generator[GenerateTurn, Any, Answer]:
        """Returns a turn of the policy, or the reason why the request cannot have one."""
        trajectory = self.trajectory
        try:
            self.limit = self._prepare_context(normalize(request, trajectory.renderer.thinking_key))
        except UserError as error:
            return Refusal(RefusalReason.INVALID_REQUEST, str(error))
        except Exception as error:  # Nothing that a client sends may end the run.
            return Refusal(RefusalReason.INVALID_REQUEST, f"These messages cannot be rendered: {error!r}")
        if self.limit:
            trajectory.truncated |= self.limit is Limit.TOKENS
            return Refusal(RefusalReason.LIMIT_REACHED, f"The episode has reached {self.limit.value}.")
        if not trajectory.conversation.context:
            return Refusal(
                RefusalReason.INVALID_REQUEST, "The chat template writes nothing for these messages."
            )

        context_ids = list(trajectory.conversation.context)
        turn = yield from trajectory.take_turn(request.max_tokens, tuple(request.stop), errors_as_text=True)
        trajectory.episode.errors += sum(bool(call.error) for call in turn.parsed.calls)
        message = trajectory.conversation.messages[-1]
        return TurnReply(
            message, trajectory.truncated, context_ids, turn.response.ids, turn.response.log_probs
        )

    def _prepare_context(self, request: TurnRequest) -> Limit | None:
        """Makes the request's messages the next turn's context. Returns the limit that forbids the turn."""
        trajectory = self.trajectory
        if trajectory.episode.turns >= trajectory.config.max_turns:
            return Limit.TURNS
        if request.tools:
            trajectory.renderer.tool_call_parser  # noqa: B018 - it raises UserError if the template knows no tools
        if trajectory.episode.turns:
            trajectory.conversation.sync_messages(request.messages, request.tools, request.template_args)
        else:
            encoded = trajectory.renderer.encode_prompt(
                request.messages, request.tools, request.template_args
            )
            if len(encoded.ids) >= trajectory.max_context_tokens:
                return Limit.TOKENS
            trajectory.begin(request.messages, request.tools, encoded, request.template_args)
        return Limit.TOKENS if trajectory.max_next_turn_tokens <= 0 else None


def _request_in(event: WaitResult) -> TurnRequest | None:
    """Returns the request that an event holds, or None if the event is the agent's end.

    In a replay, this is the recorded request, and the running agent must have sent a request too.
    """
    value = event.result.value or {}
    if "value" in value:  # Only `ToolRunner` returns this key.
        raise ReplayMismatch("the record is that of tools or an environment, not of agent.function")
    if "request" not in value:
        return None
    if "request" not in (event.live.value or {}):
        raise ReplayMismatch("the agent now ends where it had sent a request")
    return TurnRequest.from_record(value["request"])
