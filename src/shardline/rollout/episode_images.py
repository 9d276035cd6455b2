"""Keeps the images of episodes for as long as their samples or their carried groups need them.

A carried group is one that `rollout.carry_over` continues in the next step. It records its tools' results,
and a resumed run replays its episodes from those records. So checkpoints must hold the images in them.
"""

import base64
from collections.abc import Sequence

from shardline.data.batch import Batch
from shardline.data.image_store import ImageStore
from shardline.parallel.mesh import Mesh
from shardline.rendering import image_tags
from shardline.rollout.carried import GroupState, RecordedCalls


def retain_images(store: ImageStore, batch: Batch, carried: Sequence[GroupState], mesh: Mesh) -> None:
    """After a rollout, frees the images that neither its batch nor a carried group has. All ranks call it.

    Rank 0 writes the checkpoints, so it gets a copy of the images in the carried groups' records.
    """
    recorded = [digest for group in carried for digest in _recorded_digests(group)]
    if recorded:
        store.fetch(recorded if mesh.is_rank0 else (), mesh)
    for group in carried:
        store.retain(group.prompt, _recorded_digests(group))
    for sample in batch.samples:
        digests = [image.digest for image in (*sample.prompt.images, *sample.images)]
        digests += [image.digest for image in image_tags.images_in(sample.prompt.tagged_content)]
        store.retain(sample.prompt, digests)
    store.release()


def images_to_json(store: ImageStore, groups: Sequence[GroupState]) -> dict[str, str]:
    """Returns the files that a replay of the groups needs, as far as this rank has them.

    A replay cannot make them again, because a tool may return another image each time.
    """
    digests = {digest for group in groups for digest in _recorded_digests(group)}
    return {
        digest: base64.b64encode(store.file(digest)).decode()
        for digest in sorted(digests)
        if digest in store and not store.is_in_data(digest)
    }


def restore_images(store: ImageStore, groups: Sequence[GroupState], saved: dict[str, str]) -> None:
    store.add_files({digest: base64.b64decode(text) for digest, text in saved.items()})
    for group in groups:
        store.retain(group.prompt, _recorded_digests(group))


def _recorded_digests(group: GroupState) -> list[str]:
    """Returns the digests of the images in the recorded results of a group's calls."""
    calls = [
        entry for record in group.records for entry in record.history if isinstance(entry, RecordedCalls)
    ]
    values = [result.value for entry in calls for result in entry.results]
    return [image.digest for image in image_tags.images_in(values)]
