"""Runs the images of a run through its models.

A vision-language model has a *tower*, which is its vision encoder, and a *backbone*, which is its language
model without the head. In the token ids, an image is a series of *placeholders*. The tower and its projector
compute the image's *features*: the embeddings that the backbone reads in place of the placeholders' own.

`probe/images.py` chooses one of two paths for each model. On the *packed path*, each image is encoded apart
from the text, and its features are put into a pack:

- `features` gets them from the model's own forward pass, and hands them to the backbone.
- `tower.VisionTower` is a frozen tower with a cache. `sharing` spreads its work over the ranks.
- `positions` asks the model for multi-axis positions (M-RoPE).

On the *plain path*, the model's own forward pass runs one sequence at a time, with the pixels from `inputs`.

Start with `model_images.ModelImages`, which serves one model on either path. `vision.Vision` holds what the
models and the engine of a rank share.
"""
