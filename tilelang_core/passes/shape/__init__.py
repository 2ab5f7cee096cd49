"""Before the stages: recuts the work of a launch that sums products, so that it keeps every core busy."""
