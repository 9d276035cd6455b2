"""Runs unmodified transformers models, sharded over the ranks from outside their code.

A pass goes through these layers, from the outside in:

- `sharded.ShardedModel` is one role, such as the actor. It splits a batch into packs and runs them.
- `base.BaseModel` holds the sharded weights, which several roles share when they train LoRA adapters.
- `network.Network` is the root module. It runs the backbone and then the role's head.
- `blocks.BlockRunner` compiles and recomputes the transformer blocks.
- `kernels` has the attention, recurrent layers and log-probs that understand a pack.
- `vision` turns images into the features that take the place of their placeholder tokens.

At start-up, `probe` tests which of these paths a model supports.

A *pack* is a micro-batch laid out as one row of tokens without padding, in which shared prefixes occur once
(see `shardline.data.packing`). A *prediction* is a position whose output is needed, such as the position
before each token of a response. A model's outputs have one entry per prediction.
"""
