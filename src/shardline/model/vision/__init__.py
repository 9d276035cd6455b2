"""Images in the models of a run.

On the fast path, an image is encoded apart from the text, and its *features* are put into a pack:

- `features` gets them from the model's own forward pass, and hands them to the backbone.
- `tower.VisionTower` is a frozen tower with a cache. `sharing` spreads its work over the ranks.
- `positions` asks the model for multi-axis positions.

On the plain path, the model's own forward pass takes the pixels with each sequence, from `inputs`.
`vision.Vision` holds what the models of a rank share, and `probe/images.py` chooses the path.
"""
