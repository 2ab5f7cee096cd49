"""The one pipeline that takes tile IR to lowered kernels on every target."""
