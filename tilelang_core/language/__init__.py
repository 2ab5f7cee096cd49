"""The operations of `T`, and the tracer that turns a Python function which uses them into tile IR."""
