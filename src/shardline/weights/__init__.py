"""Builds models without weights, and fills them from a checkpoint or from another layout.

Weights are passed around as `Shard`s. A shard is the rectangular part of a named tensor that one rank holds,
with the shape of the whole tensor, the part's offsets in it, and any LoRA update that is still to be added.

building.py      transformers models on the meta device, and their backbone, blocks and head
formats.py       how the tensors of a checkpoint map to those of a model
loading.py       reads each rank's slices of a checkpoint
quantization.py  scales and rotates rows for 8 bits, and reshards matrices a slice at a time
fbgemm_layout.py limits the padding of the int8 matrices of one CPU kernel
reshard.py       moves weights between layouts, with `regions.py`, `reshard_plan.py` and `transfer.py`
tracing.py       finds where SGLang or vLLM keeps each weight, and checks that all were written
"""
