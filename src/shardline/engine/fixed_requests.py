"""A minimal request source, for using an engine without the episode scheduler."""

from collections.abc import Mapping

from shardline.engine.interface import Request, Response


class FixedRequests:
    """Submits a fixed list of requests at once, and collects their responses by key."""

    def __init__(self, requests: list[Request]) -> None:
        self.waiting = requests
        self.responses: dict[int, Response] = {}

    def poll(
        self, finished: list[Response], progress: Mapping[int, int], free: int
    ) -> tuple[list[Request], list[int]]:
        for response in finished:
            self.responses[response.key] = response
        requests = self.waiting
        self.waiting = []
        return requests, []
