"""Pipeline parallelism: each rank holds a range of layers."""
