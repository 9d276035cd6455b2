"""Start-up time for rows with images of many sizes, beside running the processor on every row.

python benchmarks/image_loading.py [--rows 20000] [--model NAME]
"""

import argparse
import io
import random
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from shardline.config.schema import DataConfig, ParallelConfig
from shardline.data.image_setup import open_image_store
from shardline.data.prompts import load_prompts
from shardline.parallel.mesh import Mesh
from shardline.rendering.pictures import decode_image
from shardline.rendering.tokenizer import load_tokenizer

EAGER_ROWS = 10  # The plain way is measured on this many rows.


def random_row(dice):
    size = (dice.randint(200, 640), dice.randint(200, 640))
    picture = Image.frombytes("RGB", (16, 16), dice.randbytes(16 * 16 * 3)).resize(size, Image.NEAREST)
    file = io.BytesIO()
    picture.save(file, "JPEG")
    return {"prompt": "<image>What does the picture show?", "images": [{"bytes": file.getvalue()}]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    options = parser.parse_args()
    mesh = Mesh(ParallelConfig())
    config = DataConfig(max_prompt_tokens=4096)
    tokenizer = load_tokenizer(options.model)
    store = open_image_store(options.model, config, tokenizer)
    dice = random.Random(0)
    rows = [random_row(dice) for _ in range(options.rows)]
    files = [row["images"][0]["bytes"] for row in rows]
    print(f"JPEG files of {sum(map(len, files)) / len(files) / 1000:.0f} kB, in parquet. CPU time:")

    with tempfile.TemporaryDirectory() as folder:
        for count in (options.rows // 4, options.rows):
            path = Path(folder, f"{count}.parquet")
            pq.write_table(pa.Table.from_pylist(rows[:count]), path)
            start = time.process_time()
            load_prompts([str(path)], config, tokenizer, mesh, store=store)
            seconds = time.process_time() - start
            print(f"start-up with {count:,} rows: {seconds:.1f} s, {1000 * seconds / count:.2f} ms a row")

    start = time.process_time()
    for data in files[:EAGER_ROWS]:
        store.processor.process(decode_image(data))
    print(f"the processor: {1000 * (time.process_time() - start) / EAGER_ROWS:.0f} ms a row")


if __name__ == "__main__":
    main()
