"""Random packs with images, against each sequence laid out alone."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from shardline.data.balance import micro_batches
from shardline.data.packing import Pack
from shardline.data.sequences import TokenSequence
from shardline.model.vision.positions import image_layout
from shardline.rendering.types import Fork, ImageRef
from shardline.weights.building import empty_model

CPU = torch.device("cpu")
GRIDS = {"cat": (1, 4, 6), "dog": (1, 4, 6), "tower": (1, 8, 2)}  # Two by two patches make a token.


@pytest.fixture(scope="module")
def model(tiny_vision):
    return empty_model(AutoConfig.from_pretrained(tiny_vision("qwen2_5_vl")), torch.float32, None).model


def random_tokens(random, placeholder_id, offset):
    """Returns text from a small alphabet, so that prefixes often agree, with up to two images in it."""
    ids = [5] * random.choice([1, 9])
    images = []
    for digest in random.choice(list(GRIDS), random.integers(3)):
        count = int(np.prod(GRIDS[digest])) // 4
        start = offset + len(ids)
        images.append(
            ImageRef(str(digest), start, start + count, count, (("image_grid_thw", (GRIDS[digest],)),))
        )
        ids += [placeholder_id] * count + random.integers(5, 7, 2).tolist()
    return np.array(ids, np.int32), tuple(images)


def random_sequence(random, placeholder_id):
    """A prompt and two turns. The second may continue from the prompt, as if the first were dropped."""
    prompt, images = random_tokens(random, placeholder_id, 0)
    first, first_images = random_tokens(random, placeholder_id, len(prompt))
    second, second_images = random_tokens(random, placeholder_id, len(prompt) + len(first))
    continuation = np.concatenate([first, second])
    return TokenSequence(
        prompt,
        continuation,
        loss_mask=np.ones(len(continuation) + 1, bool),
        targets=np.zeros(len(continuation) + 1, np.int32),
        forks=(Fork(len(first), len(prompt)),) if random.integers(2) else (),
        images=images + first_images + second_images,
    )


def features_of(image):
    """One number that tells the image and the row apart."""
    return 100.0 * (1 + list(GRIDS).index(image.digest)) + torch.arange(image.num_placeholders)[None, :, None]


def alone(model, sequence):
    """Returns the model's own positions [3, tokens], and each token's feature or id."""
    ids = torch.from_numpy(np.concatenate([sequence.prompt, sequence.continuation])).long()
    is_image = ids == model.config.image_token_id
    grids = torch.tensor([GRIDS[image.digest] for image in sequence.images]).view(-1, 3)
    positions, _ = model.get_rope_index(ids[None], is_image.long()[None], grids)
    contents = ids.float()
    for image in sequence.images:
        contents[image.start : image.end] = features_of(image).flatten()
    return positions[:, 0], contents


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_finds_its_own_images_and_positions(model, seed):
    random = np.random.default_rng(seed)
    layout = image_layout(model, model.config.image_token_id, "all")
    sequences = [random_sequence(random, layout.placeholder_id) for _ in range(6)]
    num_shards = int(random.integers(1, 5))
    shards = [Pack(sequences, CPU, shard, num_shards, layout) for shard in range(num_shards)]
    positions = torch.cat([shard.position_ids.expand(3, 1, -1)[:, 0] for shard in shards], 1)
    contents = []
    for shard in shards:
        contents.append(shard.ids.float())
        if shard.images:
            contents[-1][shard.images.indices] = shard.images.features(features_of).flatten()
    contents = torch.cat(contents)

    whole = Pack(sequences, CPU, layout=layout)
    paths = whole.key_indices.split(whole.seqlens_k)
    spans = whole.two_way
    runs = zip(
        spans.query_indices.split(spans.seqlens_q), spans.key_indices.split(spans.seqlens_k), strict=True
    )
    keys_by_run = {tuple(queries.tolist()): keys.tolist() for queries, keys in runs}
    num_predictions = 0
    unforked = [piece for sequence in sequences for piece in sequence.unforked()]
    for sequence in unforked:
        num_predictions += sequence.predictions
        last_token = whole.prediction_indices[num_predictions - 1]
        path = next(path for path in paths if path[-1] == last_token)
        expected_positions, expected_contents = alone(model, sequence)
        assert torch.equal(positions[:, path], expected_positions)
        assert torch.equal(contents[path], expected_contents)
        for image in sequence.images:
            assert keys_by_run[tuple(path[image.start : image.end].tolist())] == path[: image.end].tolist()


def test_equal_texts_share_tokens_only_up_to_the_first_image_that_differs():
    prompt = np.array([5] * 9 + [7] * 6 + [5] * 9, np.int32)
    response = np.array([8, 8], np.int32)
    sequences = [
        TokenSequence(prompt, response, images=(ImageRef(digest, 9, 15, 6),))
        for digest in ("cat", "cat", "dog")
    ]
    assert Pack(sequences, CPU).length == 9 + 2 * 15 + 3 * 2
    [[micro_batch]] = micro_batches(sequences, ranks=1, budget=1000)
    assert micro_batch.load.tokens == 2 * 24 + 3 * 2
