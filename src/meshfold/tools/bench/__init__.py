"""The benchmark: contenders take turns in one run, and must agree."""
