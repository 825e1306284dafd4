"""Into how many bands of workers a gather or a scatter is cut, to run under its matrix products."""

MOST_BANDS = 4  # one band's messages stay exposed, and each band costs a collective
LEAST_TOKENS = 512  # with fewer, a product waits for its weight
LEAST_BYTES = 2 << 20  # with fewer, a collective's time is its latency


def count_bands(tokens: int, token_bytes: int, workers: int) -> int:
    """Alike in all workers."""
    large = min(tokens // LEAST_TOKENS, tokens * token_bytes // LEAST_BYTES)
    return max(1, min(MOST_BANDS, workers, large))
