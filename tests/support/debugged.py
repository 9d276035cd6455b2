"""Rewards, tools, environments and agents that stop at a breakpoint, or depend on their process."""

import asyncio
import os
import random
import signal
import tempfile
from contextlib import suppress

from support.runs import vowel_share

CALLS = []  # A call in a worker changes only that worker's copy.
GAME_STATE = {}


def stop_once(where):
    secret = f"{where} on rank {os.environ.get('RANK', 0)}"  # noqa: F841 - the test prints it in the debugger
    if where not in CALLS:
        CALLS.append(where)
        with suppress(BaseException):  # Not even this may hide the breakpoint, or that the user has quit.
            breakpoint()
            CALLS.append("continued")


def stopping_reward(solution_str):
    stop_once("reward")
    return vowel_share(solution_str)


async def stopping_async_reward(solution_str):
    await asyncio.sleep(0)
    stop_once("async reward")
    return vowel_share(solution_str)


def dawdle(word: str) -> str:
    """Stops.

    Args:
        word: Any.
    """
    stop_once("tool")
    return word


class StoppingGame:
    def reset(self):
        return ""

    async def step(self, response):
        stop_once("environment")
        return "", vowel_share(response), True


async def stopping_agent(client):
    reply = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "go"}])
    stop_once("agent")
    return vowel_share(reply.choices[0].message.content or "")


def careless_reward(model_text, messages, extra_info):
    """Does what only a process of its own makes harmless."""
    CALLS.append(os.getpid())
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # This needs the main thread.
    asyncio.run(asyncio.sleep(0))
    messages.clear()
    extra_info["calls"] = extra_info.get("calls", 0) + 1
    return vowel_share(model_text) + extra_info["calls"]


class CarelessGame:
    """Keeps its state in the global random generator and in the working directory."""

    def reset(self, seed):
        random.seed(seed)
        self.folder = tempfile.TemporaryDirectory()
        os.chdir(self.folder.name)
        return ""

    async def step(self, response):
        assert os.path.samefile(".", self.folder.name)
        return f"now {random.randrange(100)}", random.random(), False

    def close(self):
        os.chdir("/")
        self.folder.cleanup()


class GlobalGame:
    """Keeps its state in a global variable."""

    def reset(self, seed):
        GAME_STATE["count"] = seed % 7
        return ""

    def step(self, response):
        GAME_STATE["count"] += len(response)
        return f"now {GAME_STATE['count']}", GAME_STATE["count"] / 10, False
