"""The autotuner's search. `runtime.autotune` is its face; start reading at `search.py`."""
