"""The reference interpreter for tile IR, and the simulator for lowered kernels."""
