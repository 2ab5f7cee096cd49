"""Times one compilation of a plain kernel in this process, and prints the figures as JSON. `host.py` runs it."""

from __future__ import annotations

import json
import sys
import time

from examples.plain_kernels import add_into, attention, gemm


def main() -> None:
    if "--after-imports" in sys.argv:
        add_into(256)  # A small kernel brings in the prover and the toolchain.
    wall, cpu = time.perf_counter(), time.process_time()
    kernel = attention(4, 16, 4096, 128, True) if "attention" in sys.argv else gemm(4096, 4096, 4096)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(json.dumps({"wall": wall, "cpu": cpu, "from_cache": kernel.from_cache, "tvm": "tvm" in sys.modules}))


if __name__ == "__main__":
    main()
