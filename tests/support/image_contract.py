"""What an engine promises in a run with images, with plain transformers and its processor as the judge."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from shardline.config.resources import Resources
from shardline.config.schema import Config, DataConfig, ModelConfig, RolloutConfig
from shardline.data.image_store import ImageStore
from shardline.engine.fixed_requests import FixedRequests
from shardline.engine.interface import Request, SamplingParams
from shardline.engine.start import start_engine
from shardline.model.vision.vision import Vision
from shardline.parallel.mesh import Mesh
from shardline.parallel.shards import local_shards
from shardline.rendering.image_processor import ImageProcessor
from support.engine_contract import InPieces
from support.tiny_vision import random_picture

TOLERANCE = 1e-4
# The first three have one size, and so the same placeholders.
PICTURES = {
    "A": random_picture(0),
    "B": random_picture(1),
    "C": random_picture(2),
    "D": random_picture(3, width=16, height=32),
}
# A capital letter stands for that picture. The opening is longer than a block of vLLM's cache.
OPENING = "look at this picture, please: "
PROMPTS = [
    f"{OPENING}A what does it show, and why?",
    f"{OPENING}B what does it show, and why?",
    f"{OPENING}A how many?",
    f"{OPENING}there is none",
    "A or B?",
    "B or A?",
    "then D, CA!",
    "so",
]


class Prompt(NamedTuple):
    ids: np.ndarray
    images: tuple


class Judge:
    """Starts an engine, and holds a plain model that stands in for the actor."""

    def __init__(self, path, engine="torch", train_vision=False, dtype="auto", resources=None, **rollout):
        rollout = {"engine": engine, "max_new_tokens": 160, "bucket_mb": 0.004, **rollout}
        config = Config(
            model=ModelConfig(path, dtype, vision=True, train_vision=train_vision),
            data=DataConfig(max_prompt_tokens=160),
            rollout=RolloutConfig(**rollout),
        )
        self.path = path
        self.mesh = Mesh(config.parallel)
        self.processor = AutoProcessor.from_pretrained(path)
        self.model = AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager")
        self.model.requires_grad_(False)
        self.placeholders = [
            getattr(self.model.config, name)
            for name in ("image_token_id", "video_token_id")
            if hasattr(self.model.config, name)
        ]
        self.store = ImageStore(ImageProcessor.load(path))
        self.pictures = {self.store.add(picture).digest: picture for picture in PICTURES.values()}
        self.vision = Vision(self.store, self.mesh.device_kind.compute_dtype(dtype), self.mesh.device)
        tokenizer = self.processor.tokenizer
        self.engine = start_engine(config, self.mesh, tokenizer, resources or Resources(), self.vision)
        self.update_weights()

    def update_weights(self):
        """Each weight comes from one rank only."""
        shards = local_shards(self.model.named_parameters())
        self.engine.update_weights(shards[self.mesh.rank :: self.mesh.size])

    def prompt(self, text):
        in_template = self.processor.tokenizer.apply_chat_template(
            [{"role": "", "content": [{"type": "image"}]}],
            chat_template=self.processor.chat_template,
            tokenize=False,
        )
        marker = in_template.removeprefix("<s>:").removesuffix("</s>")
        pictures = [PICTURES[letter] for letter in text if letter in PICTURES]
        text = "".join(marker if letter in PICTURES else letter for letter in text)
        return Prompt(*self.store.encode(text, pictures))

    def requests(self, sampling, samples=2):
        prompts = [prompt for prompt in map(self.prompt, PROMPTS) for _ in range(samples)]
        return [
            Request(key, prompt.ids, 100 + key, sampling, images=prompt.images)
            for key, prompt in enumerate(prompts)
        ]

    def run(self, feed):
        """Returns the feed as the engine's first rank has it."""
        self.engine.run(feed)
        if self.engine.ranks == 1:
            return feed
        return self.mesh.all_gather_object(feed)[self.mesh.rank // self.engine.ranks * self.engine.ranks]

    def generate(self, requests):
        responses = self.run(FixedRequests(requests)).responses
        return [responses[request.key] for request in requests]

    @torch.no_grad()
    def log_probs(self, request, response, model=None):
        model = model or self.model
        ids = torch.tensor([[*request.ids, *response.ids]])
        inputs = {}
        if request.images:
            pictures = [self.pictures[image.digest] for image in request.images]
            text = " ".join([self.processor.image_token] * len(pictures))
            inputs = dict(self.processor(text=[text], images=[pictures], return_tensors="pt"))
            del inputs["attention_mask"]
            for name in {"token_type_ids", "mm_token_type_ids"} & set(inputs):
                inputs[name] = (ids == self.placeholders[0]).long()
            for name in [name for name in inputs if name.startswith("pixel_values")]:
                inputs[name] = inputs[name].to(model.dtype)
        logits = model(**inputs | {"input_ids": ids}).logits[0, len(request.ids) - 1 : -1].float()
        logits[:, self.placeholders] = -torch.inf
        log_probs = (logits / (request.sampling.temperature or 1)).log_softmax(-1)
        return log_probs[range(len(response.ids)), response.ids.tolist()]

    def gaps(self, requests, responses):
        pairs = zip(requests, responses, strict=True)
        return [np.abs(self.log_probs(*pair).numpy() - pair[1].log_probs).max() for pair in pairs]


def check_prompts(judge):
    """Equal texts with different images, several images, and none, all in one batch."""
    requests = judge.requests(SamplingParams(12, temperature=0.7))
    responses = judge.generate(requests)
    assert [len(response.ids) for response in responses] == [12] * len(requests)
    assert max(judge.gaps(requests, responses)) < TOLERANCE
    assert np.array_equal(requests[0].ids, requests[2].ids)
    assert judge.gaps([requests[2]], [responses[0]])[0] > 10 * TOLERANCE, "the wrong image would pass too"

    # These find their prompts in the prefix cache, if the engine keeps one.
    for sampling in (SamplingParams(3, temperature=0), SamplingParams(3, top_k=5, top_p=0.9)):
        requests = judge.requests(sampling, samples=1)
        assert max(judge.gaps(requests, judge.generate(requests))) < TOLERANCE

    # Without the ban, about one token in 128 would be each of the placeholders.
    responses = judge.generate(judge.requests(SamplingParams(40, temperature=50)))
    sampled = np.concatenate([response.ids for response in responses])
    assert len(set(sampled)) > 115 and not np.isin(sampled, judge.placeholders).any()


class Conversations:
    """Each turn keeps the last request and its response, or rewrites one image, and appends a new part."""

    def __init__(self, scripts):
        self.scripts = scripts  # for each key, a list of (part to append, the last image's replacement)
        self.last = {}
        self.requests = []
        self.responses = []

    def poll(self, finished, progress, free):
        if not self.last:
            return [self.next_turn(key, np.zeros(0, np.int32), ()) for key in range(len(self.scripts))], []
        requests = []
        for response in finished:
            request = self.last[response.key]
            self.requests.append(request)
            self.responses.append(response)
            if self.scripts[response.key]:
                requests.append(
                    self.next_turn(request.key, np.append(request.ids, response.ids), request.images)
                )
        return requests, []

    def next_turn(self, key, history, images):
        part, replacement = self.scripts[key].pop(0)
        if replacement:
            images = (*images[:-1], images[-1]._replace(digest=replacement.images[0].digest))
        images += tuple(image.shifted(len(history)) for image in part.images)
        ids = np.append(history, part.ids)
        sampling = SamplingParams(3 + key)
        self.last[key] = Request(key, ids, key, sampling, continues=bool(self.scripts[key]), images=images)
        return self.last[key]


def check_turns(judge):
    """Images arrive in later turns, and a turn may replace one without changing a token."""
    scripts = [
        [("see A.", ""), (" and B.", ""), (" again", "C"), (" DA.", "")],
        [("see A.", ""), (" no, this", "B"), (" text", "")],
        [("no image yet", ""), (" now D.", ""), (" text", "")],
        [("never", ""), (" any", "")],
    ]
    feed = Conversations(
        [[(judge.prompt(text), new and judge.prompt(new)) for text, new in script] for script in scripts]
    )
    feed = judge.run(feed)
    assert len(feed.responses) == sum(map(len, scripts))
    assert max(judge.gaps(feed.requests, feed.responses)) < TOLERANCE


def check_pauses(judge):
    """Responses that are paused and resumed, as with carry-over, get the tokens of unbroken ones."""
    requests = judge.requests(SamplingParams(12), samples=1)
    expected = [response.ids.tolist() for response in judge.generate(requests)]
    assert judge.run(InPieces(requests, piece=2)).ids == expected

    # All resume in one poll, so the two equal texts could be mistaken for one prompt.
    resumed = [
        replace(request, ids=np.append(request.ids, ids[:4]).astype(np.int32), offset=4)
        for request, ids in zip(requests, expected, strict=True)
    ]
    responses = judge.generate(resumed)
    assert [response.ids.tolist() for response in responses] == [ids[4:] for ids in expected]
    assert max(judge.gaps(resumed, responses)) < TOLERANCE


def check_new_tower_weights(judge):
    """Only the tower changes, and the prompts repeat, so stale features or keys would show."""
    requests = judge.requests(SamplingParams(4), samples=1)
    generator = torch.Generator().manual_seed(0)
    language_model = {*judge.model.get_decoder().parameters(), *judge.model.lm_head.parameters()}
    responses = judge.generate(requests)
    for _ in range(2):
        judge.engine.sleep()
        for weight in judge.model.parameters():
            if weight not in language_model:
                weight += 0.1 * torch.randn(weight.shape, generator=generator)
        assert judge.gaps(requests, responses)[0] > 10 * TOLERANCE, "a stale engine would pass too"
        judge.update_weights()
        responses = judge.generate(requests)
        assert max(judge.gaps(requests, responses)) < TOLERANCE


def check_images(judge):
    check_prompts(judge)
    check_turns(judge)
    check_pauses(judge)
