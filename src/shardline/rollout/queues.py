"""Decides which engine runs which episode: an even split up front, then work stealing."""

from collections import deque
from statistics import fmean
from typing import NamedTuple, Protocol

from shardline.data.samples import Prompt
from shardline.engine.interface import SamplingParams
from shardline.rollout.store import RoundStore

# An engine claims at least this many episodes at once. Neighbours in a queue have the same prompt, and share
# its prefill only if they are submitted together.
MIN_CLAIM = 8
# Splitting a group makes several engines prefill its prompt. That pays off only for responses that may be
# this many times as long as their prompts, and at least this many tokens long.
MIN_RATIO_TO_SPLIT = 4
MIN_TOKENS_TO_SPLIT = 128


class EpisodeId(NamedTuple):
    """Names an episode within one round."""

    group: int  # The index of its group in the round.
    sample: int  # Its index within the group.

    def key(self, group_size: int) -> int:
        """Returns the single number that stands for the episode in requests and in the exchange."""
        return self.group * group_size + self.sample


def should_split_groups(prompts: list[Prompt], sampling: SamplingParams) -> bool:
    """Returns whether every engine should get a part of every group.

    The responses of one group have similar lengths, so engines that share all groups finish together.
    """
    lengths_vary = bool(sampling.stop_ids or sampling.stop)
    if not prompts or not lengths_vary:
        return False
    mean_prompt_length = fmean(len(prompt.ids) for prompt in prompts)
    return sampling.max_new_tokens >= max(MIN_TOKENS_TO_SPLIT, MIN_RATIO_TO_SPLIT * mean_prompt_length)


def assign_to_engines(
    prompt_lengths: dict[int, int], group_size: int, num_engines: int, split_groups: bool = False
) -> list[list[EpisodeId]]:
    """Gives all engines equally many episodes, and equally many long prompts.

    `prompt_lengths` maps the index of each group to the length of its prompt. Without `split_groups`, a
    group is split only where the groups do not divide evenly among the engines.
    """
    groups_by_length = sorted(prompt_lengths, key=prompt_lengths.__getitem__)
    episodes: list[EpisodeId] = []
    for engine in range(num_engines):
        for group in groups_by_length[engine::num_engines]:
            episodes += [EpisodeId(group, sample) for sample in range(group_size)]
    if split_groups:
        return [episodes[engine::num_engines] for engine in range(num_engines)]
    bounds = [len(episodes) * engine // num_engines for engine in range(num_engines + 1)]
    return [episodes[bounds[engine] : bounds[engine + 1]] for engine in range(num_engines)]


class EpisodeQueue(Protocol):
    """The episodes that an engine has yet to start."""

    def take_first(self, capacity: int) -> list[EpisodeId]:
        """Returns the episodes that fill an idle engine. It is called once, before `take`."""

    def take(self, count: int) -> list[EpisodeId]:
        """Returns at least `count` episodes, or all that are left."""


class LocalQueue:
    """Holds one engine's own episodes. It hands out whole groups, so that a prompt is prefilled once."""

    def __init__(self, episodes: list[EpisodeId]) -> None:
        self._episodes = deque(episodes)

    def take_first(self, capacity: int) -> list[EpisodeId]:
        return self.take(capacity)

    def take(self, count: int) -> list[EpisodeId]:
        taken: list[EpisodeId] = []
        while self._episodes:
            continues_group = bool(taken) and self._episodes[0].group == taken[-1].group
            if len(taken) >= count and not continues_group:
                break
            taken.append(self._episodes.popleft())
        return taken


class WorkStealingQueue:
    """Takes from the engine's own queue first, and then from the queues of the other engines.

    Every engine knows all the queues, so only one counter per queue has to live in the store. The head of
    each queue is reserved for its owner, however late that engine starts.
    """

    def __init__(self, queues: list[list[EpisodeId]], store: RoundStore) -> None:
        self._queues = queues
        self._store = store
        self._num_reserved = 0  # The length of each queue's head. The store counts from the end of it.
        self._nonempty: deque[int] = deque()  # The queues that may have episodes left, in the order of use.

    def take_first(self, capacity: int) -> list[EpisodeId]:
        """Returns the reserved head of the engine's own queue. All engines pass the same `capacity`."""
        self._num_reserved = capacity
        own_index = self._store.engine_index
        for offset in range(len(self._queues)):
            index = (own_index + offset) % len(self._queues)
            if len(self._queues[index]) > capacity:
                self._nonempty.append(index)
        return self._queues[own_index][:capacity]

    def take(self, count: int) -> list[EpisodeId]:
        taken: list[EpisodeId] = []
        while self._nonempty and len(taken) < count:
            index = self._nonempty[0]
            claimed = self._store.claim(index, max(count - len(taken), MIN_CLAIM))
            start = self._num_reserved + claimed.start
            stop = self._num_reserved + claimed.stop
            taken += self._queues[index][start:stop]
            if stop >= len(self._queues[index]):
                self._nonempty.popleft()
        return taken
