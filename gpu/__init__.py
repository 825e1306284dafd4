"""What `make gpu-demo`, `make gpu-test` and `make gpu-bench` run. See docs/gpu.md."""
