"""Long rows: cut into parts that registers can hold, each of which starts on a vector boundary."""
