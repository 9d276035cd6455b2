"""Episodes in which the policy calls tools, plays against an environment, or both."""

import itertools
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

from shardline.agent.mcp_servers import Servers
from shardline.agent.tools import EnvironmentSpec, ToolRegistry, misuse
from shardline.agent.trajectory import Abandoned, EpisodeSteps, Trajectory, WaitForCalls
from shardline.config.schema import AgentConfig
from shardline.errors import StepFailed, UserError
from shardline.rendering.renderer import Message, Renderer
from shardline.rendering.tool_calls import Schema, ToolCall
from shardline.runtime.worker_pool import PROCESS_ENDED, CallResult, WorkerLimits, WorkerPool

GRACE_SECONDS = 2  # for a call to let go once its time is up; then its process is killed
Waiting = Generator[WaitForCalls, list[CallResult], Any]


class ToolAgent:
    """Its workers are forked, so it is made before any model loads. An environment has one to itself."""

    def __init__(self, config: AgentConfig, template: Renderer, registry: ToolRegistry, shows: bool) -> None:
        """`shows`: a reward function reads the environments."""
        self.config, self.template, self.registry, self.shows = config, template, registry, shows
        self.workers = WorkerPool(registry, WorkerLimits(1 << 20, config.timeout + GRACE_SECONDS))
        self.sessions, self.servers = itertools.count(), None
        try:
            self.servers = Servers(config.servers, config.timeout) if config.servers else None
            self._check()
        except BaseException:
            self.close()
            raise

    def schemas(self, kind: EnvironmentSpec | None) -> list[Schema]:
        return [
            *self.registry.schemas,
            *(self.servers.schemas if self.servers else ()),
            *(kind.schemas if kind else ()),
        ]

    def _check(self) -> None:
        for kind in self.registry.kinds.values() or [None]:
            names = Counter(schema["function"]["name"] for schema in self.schemas(kind))
            if twice := [name for name in names if names[name] > 1]:
                raise UserError(f"Two tools are named {twice[0]}. Rename one.")
            if names:
                self.template.reader  # noqa: B018 - refuses a template that knows no tools

    def run_episode(self, scene: Trajectory, index: int, row: dict[str, Any]) -> EpisodeSteps:
        return _Game(self, scene, row).run_episode(index)

    def close(self) -> None:
        self.workers.close()
        if self.servers:
            self.servers.close()


class _Game:
    def __init__(self, agent: ToolAgent, scene: Trajectory, row: dict[str, Any]) -> None:
        self.agent, self.scene, self.row, self.episode = agent, scene, row, scene.episode
        self.kind, self.session = agent.registry.kind_for(scene.prompt.source), next(agent.sessions)
        self.hooks = self.kind.hooks if self.kind else set()
        self.schemas = [] if row.get("agent_name") == "single_turn_agent" else agent.schemas(self.kind)
        self.orders: list[tuple[Any, ...]] = []  # that the environment has carried out

    def run_episode(self, index: int) -> EpisodeSteps:
        try:
            yield from self._turns()
            if self.kind:
                scored = yield from self._hook(
                    "score", "get_reward" in self.hooks, self.agent.shows, recorded=False
                )
                self.episode.score, self.episode.environment = scored
        except (StepFailed, Abandoned, UserError):
            yield from self._close()
            raise
        if problem := (yield from self._close()):
            raise StepFailed(f"The environment's close failed on row {self.scene.prompt.row}.\n{problem}")
        return self.scene.sample(index)

    def _close(self) -> Waiting:
        if self.kind:
            [outcome] = yield WaitForCalls(
                [self.agent.workers.submit(("close", "close" in self.hooks), self.session)], False
            )
            return outcome.error

    def _turns(self) -> Generator[Any, Any, None]:
        scene, content = self.scene, self.scene.prompt.content
        if self.kind and (added := (yield from self._hook("reset", scene.prompt.source, self.row))):
            if isinstance(content, str):
                content += added
            else:
                content = [*content[:-1], content[-1] | {"content": content[-1]["content"] + added}]
        scene.open(content, self.schemas)
        while True:
            reply, done = (yield from scene.take_turn()), False
            if reply.calls:
                heard = yield from self._results(reply.calls, scene.conversation.messages[-1]["tool_calls"])
            elif "step" in self.hooks:
                heard, done = yield from self._step(scene.conversation.text)
            else:
                return
            if done or self.episode.turns == scene.config.max_turns:
                scene.finished |= done
                scene.conversation.messages += [message for message in heard if message["content"]]
                return
            scene.conversation.add_observations(heard)
            if scene.room <= 0:
                scene.finished = False
                return

    def _order(self, *order: Any, recorded: bool = True) -> Waiting:
        """To the environment. If that took its process down, a new one is brought to where it was."""
        submit = self.agent.workers.submit
        [outcome] = yield WaitForCalls([submit(order, self.session, stays=True)], recorded)
        if outcome.timed_out or outcome.error.startswith(PROCESS_ENDED):
            for earlier in self.orders:
                yield WaitForCalls([submit(earlier, self.session, stays=True)])
        else:
            self.orders.append(order)
        return outcome

    def _hook(self, name: str, *arguments: Any, recorded: bool = True) -> Waiting:
        outcome = yield from self._order(name, *arguments, recorded=recorded)
        late = outcome.timed_out or (outcome.value or {}).get("timed_out")
        if late and name == "step":
            return None
        if late or outcome.error:
            problem = outcome.error or f"It took longer than agent.timeout ({self.scene.config.timeout:g} s)."
            hook = "get_reward" if name == "score" else name
            raise StepFailed(f"The environment's {hook} failed on row {self.scene.prompt.row}.\n{problem}")
        return outcome.value["value"]

    def _step(self, text: str) -> Waiting:
        if (result := (yield from self._hook("step", text))) is None:
            self.episode.timeouts += 1
            result = "", 0.0, True
        observation, reward, done = result
        self.episode.steps.append((sum(self.scene.conversation.loss_mask) - 1, reward))
        return [{"role": "user", "content": self._shortened(observation)}], done

    def _results(self, calls: Sequence[ToolCall], entries: Sequence[dict[str, Any]]) -> Waiting:
        """An environment's tools run in the order of their calls, and the others side by side."""
        agent, most, extra = self.agent, self.scene.config.max_calls, self.scene.prompt.extra
        outcomes, others = dict[int, CallResult](), {}
        for at, call in enumerate(calls):
            if (
                problem := misuse(call, self.schemas)
                if at < most
                else f"A turn may make {most} calls at most."
            ):
                outcomes[at] = CallResult({"value": {"error": problem}})
            elif self.kind and call.name in self.kind.tools:
                outcomes[at] = yield from self._order("call", call.name, call.arguments, True, {})
            elif call.name in agent.registry.tools:
                others[at] = agent.workers.submit(("call", call.name, call.arguments, False, extra))
            elif agent.servers:
                others[at] = agent.servers.submit(call)
        if others:
            outcomes |= zip(others, (yield WaitForCalls(list(others.values()))), strict=True)
        return [self._message(entry, outcomes[at]) for at, entry in enumerate(entries)]

    def _message(self, entry: dict[str, Any], outcome: CallResult) -> Message:
        result = {"error": outcome.error} if outcome.error else (outcome.value or {}).get("value")
        if result is None:
            self.episode.timeouts += 1
            text = f"Error: The tool did not answer within {self.scene.config.timeout:g} seconds."
        elif "error" in result:
            self.episode.errors += 1
            text = f"Error: {result['error']}"
        else:
            text = result["text"]
            if result.get("reward") is not None:
                self.episode.tool_rewards.append(float(result["reward"]))
        name = entry["function"]["name"]
        return {"role": "tool", "name": name, "tool_call_id": entry["id"], "content": self._shortened(text)}

    def _shortened(self, text: str) -> str:
        return self.agent.template.shorten(text, self.scene.config.max_output_tokens)
