"""A small tokenizer with a chat template, and chats for it."""

import tokenizers
import transformers

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat_tokenizer(template=CHATML):
    """One token for each byte, and three special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", "<|stop|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|stop|>", chat_template=template
    )


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def sums(count):
    """Of unequal lengths."""
    return [chat(f"{n}+{n}?", f"{2 * n}", *("sure?", "yes") * (n % 3 == 0)) for n in range(count)]
