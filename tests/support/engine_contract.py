"""What `Engine.run` promises, for any engine that holds a tiny model's weights."""

from dataclasses import replace

import numpy as np
import torch

from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Request, SamplingParams
from support.engines import Group, gap, generate, some_requests
from support.tiny import TOKENS


def check_requests(engine, model):
    requests = some_requests()

    def ids(responses):
        return [response.ids.tolist() for response in responses]

    def ranks_and_mass(responses, temperature):
        """For each sampled token, how many tokens were likelier, and their probability together."""
        prompts = [request.prompt.tolist() for request in requests for _ in request.seeds]
        counts, masses = [], []
        for prompt, tokens in zip(prompts, ids(responses), strict=True):
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            probs = (logits / temperature).softmax(-1)
            likelier = probs > probs[range(len(tokens)), tokens][:, None]
            counts += likelier.sum(-1).tolist()
            masses += (probs * likelier).sum(-1).tolist()
        return max(counts), max(masses)

    # Log-probs are after temperature and before top-k and top-p, which still limit the choice.
    for temperature, top_k, top_p in [
        (0.6, 0, 1),
        (1.5, 0, 1),
        (0.6, 3, 1),
        (1.5, 0, 0.5),
        (0.6, 1, 1),
        (0, 0, 1),
    ]:
        responses = generate(engine, requests, SamplingParams(8, temperature, top_p, top_k))
        assert gap(model, requests, responses, temperature or 1) < 1e-4
        rank, mass = ranks_and_mass(responses, temperature or 1)
        if top_k or not temperature:
            assert rank == max(0, top_k - 1)
        else:
            assert 0.8 * top_p < mass <= top_p

    free = generate(engine, requests, SamplingParams(40))
    assert all(len(response.ids) == 40 and response.finish_reason != "stop" for response in free)
    assert len({tuple(tokens) for tokens in ids(free)}) == len(free)
    assert any(2 in tokens[:-1] for tokens in ids(free)), "without stop ids, the model's EOS ends nothing"
    assert max(map(max, ids(free))) >= len(TOKENS), "ids beyond the tokenizer are sampled like any other"
    assert gap(model, requests, free) < 1e-4
    alone = generate(engine, [Group(requests[1].prompt, requests[1].seeds[1:])], SamplingParams(40))
    assert ids(alone) == [ids(free)[3]], "a seed fixes the sample, whatever else is in the batch"
    high_bit = generate(engine, [Group(requests[0].prompt, (1, 1 + 2**62))], SamplingParams(8))
    assert ids(high_bit)[0] != ids(high_bit)[1]
    assert generate(engine, [], SamplingParams(4)) == []

    def text(tokens):
        return "".join(TOKENS[token] for token in tokens if token < len(TOKENS))

    string = text(ids(free)[0][10:])[:3]
    for stop_ids, stop in [((2, 3), ()), ((7,), ()), ((), (string,)), ((9,), ("q", string))]:
        stopped = generate(engine, requests, SamplingParams(40, stop_ids=stop_ids, stop=stop))
        for whole, response in zip(free, stopped, strict=True):
            tokens = whole.ids.tolist()
            ends = [
                n
                for n in range(1, 41)
                if tokens[n - 1] in stop_ids or any(s in text(tokens[:n]) for s in stop)
            ]
            assert response.ids.tolist() == tokens[: min(ends, default=40)]
            assert (response.finish_reason == "stop") == bool(ends)
            np.testing.assert_allclose(response.log_probs, whole.log_probs[: len(response.ids)], atol=1e-4)
        assert any(response.finish_reason == "stop" for response in stopped)
    check_feeds(engine, requests, string)


class Pausing:
    """Cancels each request once it has `after` tokens."""

    def __init__(self, requests, after):
        self.waiting, self.after, self.responses = requests, after, {}

    def poll(self, finished, progress, free):
        self.responses |= {response.key: response for response in finished}
        requests, self.waiting = self.waiting, []
        return requests, [key for key, tokens in progress.items() if tokens >= self.after]


class InPieces:
    """Asks for each response a few tokens at a time, the next piece as soon as the last one is back."""

    def __init__(self, requests, piece):
        self.whole, self.piece, self.started = requests, piece, False
        self.ids = [[] for _ in requests]

    def poll(self, finished, progress, free):
        for response in finished:
            self.ids[response.key] += response.ids.tolist()
        going = (
            [each.key for each in finished if each.finish_reason != "stop"]
            if self.started
            else range(len(self.ids))
        )
        self.started = True
        requests = [continued(self.whole[key], self.ids[key]) for key in going]
        return [
            replace(
                each,
                sampling=replace(
                    each.sampling, max_new_tokens=min(limit, each.offset + self.piece + each.key)
                ),
            )
            for each in requests
            if each.offset < (limit := each.sampling.max_new_tokens)
        ], []


def continued(request, ids):
    return replace(request, ids=np.append(request.ids, ids).astype(np.int32), offset=len(ids))


def check_feeds(engine, groups, string):
    """Requests that come while others run, with settings of their own, and that continue a response."""
    pairs = [(group.prompt, seed) for group in groups for seed in group.seeds]
    settings = [SamplingParams(40, stop=(string,)), SamplingParams(40), SamplingParams(17, temperature=0.6)]
    expected = [generate(engine, groups, sampling) for sampling in settings]
    assert expected[0][0].finish_reason == "stop" and len(expected[0][0].ids) > 3
    requests = [Request(key, ids, seed, settings[key % 3]) for key, (ids, seed) in enumerate(pairs)]
    engine.run(feed := InPieces(requests, piece=1))  # so that the stop string spans pauses
    engine.run(cancelling := Pausing(requests, after=0))
    if engine.mesh.rank % engine.ranks == 0:
        assert feed.ids == [expected[key % 3][key].ids.tolist() for key in range(len(pairs))]
        for key, response in cancelling.responses.items():
            assert response.ids.tolist() == feed.ids[key][: len(response.ids)]
        assert len(cancelling.responses) == len(pairs)


def check_pause_across_ranks(engine):
    """Each rank's engine starts its own responses, and finishes those of the next rank."""
    mesh, sampling = engine.mesh, SamplingParams(150)
    groups = some_requests(seed=mesh.rank)
    pairs = enumerate((group.prompt, seed) for group in groups for seed in group.seeds)
    requests = [Request(key, ids, seed, sampling) for key, (ids, seed) in pairs]
    whole = [response.ids.tolist() for response in generate(engine, groups, sampling)]
    engine.run(feed := Pausing(requests, after=5))
    begun = [feed.responses[request.key].ids.tolist() for request in requests]
    assert all(5 <= len(ids) < 150 for ids in begun) and not any(
        r.finish_reason == "stop" for r in feed.responses.values()
    )

    requests, begun, whole = mesh.all_gather_object((requests, begun, whole))[(mesh.rank + 1) % mesh.size]
    engine.run(rest := FixedRequests(list(map(continued, requests, begun))))
    assert [ids + rest.responses[key].ids.tolist() for key, ids in enumerate(begun)] == whole
