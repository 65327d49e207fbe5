"""One pass over photos as training reads them, at two sizes: `scale.py DATA` makes the pass."""

import functools
import itertools
import json
import sys
import time
from pathlib import Path

import pyarrow as pa
from measuring import Bench, Cases, Figures, script
from pyarrow import parquet

from skipless.data.images import split
from skipless.data.preprocessing import IMAGENET, Preprocessing
from skipless.data.sources import find_data
from skipless.training.loader import TrainLoader

SHARD_ROWS, GROUP_ROWS = 2500, 100


def cases(bench: Bench) -> Cases:
    for form, count in itertools.product(("folders", "parquet"), (5000, 50_000)):
        yield f"{form}-{count}", functools.partial(one_pass, bench, form, count)


def one_pass(bench: Bench, form: str, count: int, folder: Path) -> Figures:
    data = bench.linked(f"photos-{count}", count, bench.imagenet_mini / "val", bench.imagenet_mini / "train")
    if form == "parquet":
        folder.mkdir(parents=True, exist_ok=True)
        source, data = find_data(str(data)), folder
        for name, listing in (("train", source.train), ("validation", source.validation)):
            for start in range(0, len(listing), SHARD_ROWS):
                rows = range(start, min(len(listing), start + SHARD_ROWS))
                images = [{"bytes": Path(listing.place(row)).read_bytes()} for row in rows]
                table = pa.table({"image": images, "label": list(map(listing.label, rows))})
                parquet.write_table(table, folder / f"{name}-{start}.parquet", GROUP_ROWS, use_dictionary=False)
    return script("scale.py", data)


if __name__ == "__main__":
    images = split(find_data(sys.argv[1]), Preprocessing((224, 224), *IMAGENET, 0.875), None, 0, 0).train
    began = time.perf_counter()
    read = sum(len(x) for x, _ in itertools.islice(TrainLoader(images, 24, True), len(images) // 24))
    print(json.dumps({"images_a_second": read / (time.perf_counter() - began)}))
