"""The layouts on which whole runs are compared, by their number of ranks."""

TINY_BUDGET = {"train.max_tokens_per_rank": 4, "train.max_tokens_no_grad": 4}


def parallel(**sizes):
    return {f"parallel.{name}": size for name, size in sizes.items()}


LAYOUTS = {
    1: [("qwen2", TINY_BUDGET)],
    2: [
        ("qwen2", parallel(tensor=2)),
        ("qwen2", parallel(pipeline=2)),
        ("qwen3_moe", parallel(tensor=2)),
        ("qwen3_moe", parallel(pipeline=2)),
        ("mixtral", parallel(expert=2)),
        ("deepseek_v3", parallel(expert=2)),
    ],
    3: [("qwen2", {})],
    4: [("qwen2", parallel(shard=2, sequence=2)), ("qwen3_moe", parallel(tensor=2, pipeline=2))],
}
