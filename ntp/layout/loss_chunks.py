"""Into how many chunks of tokens the head and the loss are cut."""

MOST_CHUNKS = 16  # each reads the head's weight three times, and rounds its gradient once
LEAST_TOKENS = 256  # with fewer, a product waits for its weight


def count_chunks(tokens: int, width: int) -> int:
    """Alike in all workers. With few tokens, the head's gradient outweighs the logits."""
    least = max(LEAST_TOKENS, width // 16)
    return max(1, min(MOST_CHUNKS, tokens // least)) if 2 * tokens > width else 1
