"""Ways to spread one model over many ranks.

`mesh` arranges the ranks, and `collectives` has the differentiable operations between them. Each kind of
parallelism has its own module: `fsdp`, `tensor`, `pipeline`, `expert` and `ulysses` (sequence parallelism).
`shards` describes the piece of a parameter that a rank holds, and `traffic` measures communication.
"""
