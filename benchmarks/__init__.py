"""Speed and memory targets, each a ratio measured side by side. See docs/benchmarks.md."""
