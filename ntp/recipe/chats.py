"""Chats: their messages, their text by the tokenizer's template, and the assistant's part of it."""

import json
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from ntp import UsageError
from ntp.decoding import is_text

CHAT_FIELDS = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_STAND_IN = "\ue000"  # for a message's content; of private use, so no template has it
_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any
    where: str


def parse_chat(messages: list[Any], tools: Any, where: str) -> Chat:
    """In OpenAI's form, or in ShareGPT's."""
    found = []
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict) and "role" not in message and "value" in message:
            message = message | {"role": message.get("from"), "content": message["value"]}
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise UsageError(
                f"{where}: item {number} is no message. The field must be text, or a list of "
                'objects like {"role": "user", "content": "..."}.'
            )
        content = message.get("content")
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if content is None and message.get("tool_calls"):
            content = ""
        if not (isinstance(content, str) and is_text(content)):
            raise UsageError(f"{where}: the content of message {number} is not text. Mend it.")
        typed = unicodedata.normalize("NFKC", message["role"]).strip(" .:").lower()
        if typed == "function_call" or message.get("weight") not in (None, 0, 1):
            raise UsageError(
                f"{where}: message {number} has the role function_call, or a weight other than 0 "
                "or 1. Write a call as an assistant's message with tool_calls."
            )
        found.append(message | {"role": _ROLES.get(typed, message["role"]), "content": content})
    if not any(message["role"] == "assistant" for message in found):
        roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in found)) or "none"
        raise UsageError(
            f"{where}: the chat has no assistant turn, so nothing in it would be trained on. Its "
            f"roles are: {roles}. Mend or remove it."
        )
    try:
        return Chat(found, json.loads(tools) if tools and isinstance(tools, str) else tools, where)
    except (ValueError, RecursionError):
        raise UsageError(f"{where}: its tools are not JSON. Mend or remove them.") from None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _common_start(one: str, other: str) -> str:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, len(other))]


class Template:
    """A tokenizer's chat template. Labelled is what the model would generate after each prompt."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        if tokenizer is None or not tokenizer.chat_template:
            raise UsageError(
                f"{name} has chats, and the tokenizer has no chat template. Name a tokenizer that "
                "has one in data.tokenizer, such as that of the model's instruct version."
            )
        if not tokenizer.is_fast:
            raise UsageError(f"{name} has chats, which need a tokenizer with a tokenizer.json.")
        self._tokenizer, self._special = tokenizer, set(tokenizer.added_tokens_decoder)
        self.identity = repr((tokenizer.chat_template, tokenizer.special_tokens_map))

    def encode(self, chat: Chat) -> tuple[list[int], np.ndarray]:
        """Its ids, and for each whether it is the assistant's."""
        template = self._tokenizer.get_chat_template(None, chat.tools or None)
        if _GENERATION.search(template):  # the template marks them itself
            offsets = {"return_offsets_mapping": True}
            found = self._apply(chat, return_assistant_tokens_mask=True, tokenizer_kwargs=offsets)
            ids, labelled = found["input_ids"], np.array(found["assistant_masks"], bool)
            starts, stops = np.array(found["offset_mapping"]).reshape(-1, 2).T
            # transformers 5.17 marks only the first token of a turn's last character.
            for place in np.flatnonzero(starts[1:] < stops[:-1]):
                labelled[place + 1] |= labelled[place]
        else:
            text = self._text(chat, chat.messages)
            options = {"add_special_tokens": False, "verbose": False}
            found = self._tokenizer(text, return_offsets_mapping=True, **options)
            ids, labelled = found["input_ids"], np.zeros(len(found["input_ids"]), bool)
            starts, stops = np.array(found["offset_mapping"]).reshape(-1, 2).T
            for turn, message in enumerate(chat.messages):
                if message["role"] == "assistant":
                    labelled |= self._turn(chat, turn, text, ids, starts, stops)
        for turn, message in enumerate(chat.messages):
            if message["role"] == "assistant" and message.get("weight") == 0:
                text = self._text(chat, chat.messages)
                labelled &= ~self._turn(chat, turn, text, ids, starts, stops)
        if not labelled[1:].any():
            raise UsageError(f"{chat.where}: the template leaves out the assistant's turns.")
        return ids, labelled

    def _turn(
        self,
        chat: Chat,
        turn: int,
        text: str,
        ids: list[int],
        starts: np.ndarray,
        stops: np.ndarray,
    ) -> np.ndarray:
        """Its tokens. If no special one closes it, one that follows does, as a role's."""
        start, stop = self._span(chat, turn, text)
        begun = (stops > start) | (starts >= start)  # a space may have no width
        found: np.ndarray = begun & (starts < stop) & (stops <= stop)
        for last in np.flatnonzero(found[:-1] & ~found[1:]):
            closed = not self._special.isdisjoint(np.array(ids)[found][-3:].tolist())
            found[last + 1] = not closed and ids[last + 1] in self._special
        return found

    def _span(self, chat: Chat, turn: int, text: str) -> tuple[int, int]:
        """From the end of its prompt to the end of the turn, in the whole chat's text."""
        messages = chat.messages
        prompt = self._text(chat, messages[:turn], add_generation_prompt=True) if turn else ""
        so_far = self._text(chat, messages[: turn + 1]) if messages[turn + 1 :] else text
        prompted = bool(prompt) and text.startswith(prompt)
        if prompted and text.startswith(so_far):
            return len(prompt), len(so_far)
        # Some write a turn in another way once others follow it, as by dropping its reasoning.
        other = [*messages[:turn], {"role": "assistant", "content": _STAND_IN}]
        before, _, after = self._text(chat, other + messages[turn + 1 :]).rpartition(_STAND_IN)
        closing = _common_start(self._text(chat, other).rpartition(_STAND_IN)[2], after)
        if not (before and closing and text.endswith(after)):
            raise UsageError(
                f"{chat.where}: ntp cannot tell where message {turn + 1} lies in the template's "
                "text. Put {% generation %} and {% endgeneration %} around the assistant's part."
            )
        start = len(prompt) if prompted else len(_common_start(before, text))
        return start, len(text) - len(after) + len(closing)

    def _text(self, chat: Chat, messages: list[Message], **options: Any) -> str:
        return self._apply(chat._replace(messages=messages), tokenize=False, **options)

    def _apply(self, chat: Chat, **options: Any) -> Any:
        try:
            tools = chat.tools or None
            return self._tokenizer.apply_chat_template(chat.messages, tools=tools, **options)
        except Exception as error:
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise UsageError(f"{chat.where}: the chat template fails: {reason}.") from None
