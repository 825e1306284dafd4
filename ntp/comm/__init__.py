"""Abortable groups, built among their members alone, on gloo and NCCL."""
