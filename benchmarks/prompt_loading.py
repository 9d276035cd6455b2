"""Start-up time and memory for a large prompt file, beside a rank that reads and tokenizes all of it.

torchrun --nproc_per_node=2 benchmarks/prompt_loading.py [--rows 1000000] [--model NAME]
"""

import argparse
import json
import random
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from shardline.config.schema import DataConfig, ModelConfig, ParallelConfig
from shardline.data.prompts import load_prompts
from shardline.data.stream import PromptStream
from shardline.parallel.mesh import Mesh
from shardline.rendering.tokenizer import load_tokenizer

WORDS = "how many apples does she have left after selling half of them in May and 12 more each day".split()  # noqa: SIM905
EAGER_ROWS = 20_000  # the plain way is measured on this many rows, and scaled


def write_files(folder, count):
    rng = random.Random(0)
    schema = None
    with open(folder / "prompts.jsonl", "w") as lines:
        for start in range(0, count, 10_000):
            numbers = range(start, min(count, start + 10_000))
            texts = {n: " ".join(rng.choices(WORDS, k=rng.randint(20, 80))) for n in numbers}
            lines.writelines(
                json.dumps({"prompt": text, "answer": str(n)}) + "\n" for n, text in texts.items()
            )
            table = pa.Table.from_pylist([verl_row(n, text) for n, text in texts.items()])
            if schema is None:
                schema = table.schema
                parquet = pq.ParquetWriter(folder / "verl.parquet", schema)
            parquet.write_table(table)
    parquet.close()


def verl_row(number, text):
    return {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": text}],
        "reward_model": {"style": "rule", "ground_truth": str(number)},
        "extra_info": {"split": "train", "index": number},
    }


def measured(work):
    """Returns the result of `work`, its CPU seconds, and the megabytes that it adds to this rank alone."""

    def private():
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 1e6

    before = private()
    start = time.process_time()
    result = work()
    return result, time.process_time() - start, private() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default=ModelConfig.path)
    options = parser.parse_args()
    mesh = Mesh(ParallelConfig())
    tokenizer = load_tokenizer(options.model)
    tokenizer.apply_chat_template([{"role": "user", "content": "warm up"}])

    def start(path):
        stream = PromptStream(load_prompts([str(path)], DataConfig(), tokenizer, mesh), 0, True)
        return stream, stream.take(256)

    def eager(path):
        with open(path) as lines:
            rows = [json.loads(line) for line in islice(lines, EAGER_ROWS)]
        for row in rows:
            message = {"role": "user", "content": row["prompt"]}
            row["ids"] = tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
        return rows

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(mesh.all_gather_object(temporary)[0])
        if mesh.is_rank0:
            write_files(folder, options.rows)
        mesh.all_gather_object(None)
        retained, seconds, megabytes = measured(lambda: eager(folder / "prompts.jsonl"))
        # Results stay in `retained`, so that the next measurement cannot reuse their memory.
        scale = options.rows / len(retained)
        results = {
            "every rank tokenizes the JSONL (scaled)": mesh.all_gather_object(
                (seconds * scale, megabytes * scale)
            )
        }
        for name in ("prompts.jsonl", "verl.parquet"):
            stream, seconds, megabytes = measured(lambda name=name: start(folder / name))
            retained.append(stream)
            results[f"shardline, {name}"] = mesh.all_gather_object((seconds, megabytes))
    if mesh.is_rank0:
        print(f"{options.rows:,} prompts. Per rank: CPU seconds until the first step's prompts, private MB.")
        for name, ranks in results.items():
            print(f"{name:42}", "   ".join(f"{seconds:6.1f} s {size:6.0f} MB" for seconds, size in ranks))


if __name__ == "__main__":
    main()
