"""A conversation in a cell of a table: OpenAI's messages, ShareGPT's turns, or MT-Bench's questions."""

import json
from itertools import groupby
from typing import Any

Message = dict[str, Any]
Text = str | list[Message]
"""A prompt, or the messages of a chat."""

_FIELDS = ("content", "name", "tool_calls", "tool_call_id", "function_call", "reasoning_content")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    "system": "system",
    "developer": "developer",
}


def conversation(cell: str, *, of_questions: bool = False, whole: bool = False) -> list[Message] | None:
    """The messages of the one request that a cell gives, or None if it holds no conversation.

    OpenAI's are a request already, but for an answer at their end. A transcript gives its first question.
    If `whole`, both give all their messages, with the answers.
    """
    try:
        turns = json.loads(cell) if cell.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(turns, list):
        return None
    if of_questions and all(isinstance(turn, str) for turn in turns):
        asked = [[{"role": "user", "content": turn}, {"role": "assistant"}] for turn in turns if turn.strip()]
        messages = [message for pair in asked for message in pair]
        return messages if whole else messages[:1]
    if not all(isinstance(turn, dict) and isinstance(_speaker(turn), str) for turn in turns):
        return None
    if all("role" in turn and turn.keys() & {"content", "tool_calls"} for turn in turns):
        messages = [_message(turn) for turn in turns]
        while not whole and messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages
    messages = [{"role": role(turn), "content": _said(turn)} for turn in turns]
    for at, message in enumerate(messages):
        if message["role"] == "user" and words(message):
            return [*instructions(messages[:at]), *(_alternating(messages[at:]) if whole else [message])]
    return []


def turns_of(messages: list[Message]) -> list[tuple[list[Message], str]]:
    """The messages that each request of a whole conversation adds, and the answer that it had.

    A call of a tool begins the next request, in place of the server's answer, since the result refers to it.
    """
    turns: list[tuple[list[Message], str]] = []
    said: list[Message] = []
    for message in messages:
        if message["role"] != "assistant":
            said.append(message)
            continue
        calls = message.get("tool_calls") or message.get("function_call")
        if _asks(said):
            turns.append((said, words(message) + (json.dumps(calls) if calls else "")))
            said = []
        if calls or (not turns and words(message)):
            said.append(message)
    return [*turns, (said, "")] if _asks(said) else turns


def _asks(said: list[Message]) -> bool:
    return any(message["role"] not in ("system", "developer", "assistant") for message in said)


def _alternating(transcript: list[Message]) -> list[Message]:
    """As chat templates want it. A tool's result is a person's words to the model."""
    spoken = (message for message in transcript if message["content"])
    sides = groupby(spoken, lambda message: message["role"] in ("assistant", "function_call"))
    return [
        {"role": "assistant" if answers else "user", "content": "\n\n".join(map(words, messages))}
        for answers, messages in sides
    ]


def role(turn: Message) -> str:
    return _ROLES.get(speaker := str(_speaker(turn)).strip().lower(), speaker)


def instructions(messages: list[Message]) -> list[Message]:
    """The system prompts at the start."""
    count = next((at for at, m in enumerate(messages) if m["role"] not in ("system", "developer")), None)
    return messages[:count]


def first_words(messages: list[Message]) -> str:
    """The person's, or nothing."""
    return next(filter(None, (words(message) for message in messages if message["role"] == "user")), "")


def words(message: Message) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str)).strip()


def _message(turn: Message) -> Message:
    """Without what a data set notes beside it, which a server may refuse."""
    return {"role": role(turn)} | {key: turn[key] for key in _FIELDS if turn.get(key) is not None}


def _speaker(turn: Message) -> Any:
    return turn.get("role") or turn.get("from") or turn.get("speaker")


def _said(turn: Message) -> str:
    return words({"content": next(filter(None, map(turn.get, ("value", "content", "text", "parts"))), "")})
