"""Tools, calls and replies in OpenAI's form, whichever form the file has. A call's arguments are an object."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.record import Message
from loftshard.data.rows import parse_json_cell
from loftshard.data.schema.cells import cell_object

_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_ENCODED_TWICE = re.compile(r'[\s\[]*"')
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def call_id(number: int) -> str:
    """Nine letters and digits, which the strictest templates demand."""
    return f"call{number % 100_000:05d}"


def wrapped_tools(items: Sequence[Any], where: str) -> tuple[dict[str, Any], ...]:
    tools = []
    for item in items:
        tool = cell_object(item, "tools", where)
        if "function" in tool:
            tool = {**tool, "function": cell_object(tool["function"], "function", where)}
            tool = tool if "type" in tool else {"type": "function", **tool}
        elif "name" in tool:
            schema = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            if schema.get("type") == "function":
                del schema["type"]
            tool = {"type": "function", "function": schema}
        if isinstance(tool.get("function", {}).get("parameters"), str):
            parameters = cell_object(tool["function"]["parameters"], "parameters", where)
            tool["function"] = {**tool["function"], "parameters": parameters}
        tools.append(tool)
    return tuple(tools)


def wrapped_call(item: Any, where: str) -> dict[str, Any]:
    call = cell_object(item, "tool_calls", where)
    if "function" in call:
        function = cell_object(call["function"], "function", where)
    else:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: value for key, value in call.items() if key == "id"}
    if not isinstance(function.get("name"), str):
        raise UserError(f"{where}: a tool call has no `name`. Add it.")
    key = next((key for key in _ARGUMENT_KEYS if key in function), "arguments")
    function = {"arguments" if name == key else name: value for name, value in function.items()}
    function["arguments"] = cell_object(function.get("arguments"), key, where)
    return {**call, "type": call.get("type") or "function", "function": function}


def typed_calls(text: str) -> tuple[str, list[Any], str]:
    """ShareGPT and ms-swift hold calls as JSON in the turn's text: after any reasoning, or in LLaMA-Factory's tags.

    Returns the other text, the calls, and the whole as it is learned under a template that prints no calls.
    """
    if bodies := _TAGGED_CALL.findall(text):
        other = _TAGGED_CALL.sub("", text).rstrip()
    else:
        other = match[0] if (match := _THOUGHT.match(text)) else ""
        bodies = [text[len(other) :]]
    calls = list(_decoded(bodies))
    if not (
        calls and all(isinstance(each, dict) and ("name" in each or "function" in each) for each in calls)
    ):
        return text, [], text
    if _ENCODED_TWICE.match(bodies[0]):
        text = other + json.dumps(calls if calls[1:] else calls[0], ensure_ascii=False)
    return other, calls, text


def _decoded(value: Any) -> Iterator[Any]:
    """The values in lists and in lines of JSON, however often they were encoded. None for a text that is no JSON."""
    if isinstance(value, str):
        try:
            value = parse_json_cell(value.strip(), "content", "a call")
        except UserError:
            lines = [line for line in value.split("\n") if line.strip()]
            value = lines if lines[1:] else None
        yield from _decoded(value)
    elif isinstance(value, list):
        for item in value:
            yield from _decoded(item)
    else:
        yield value


def link_calls(messages: list[dict[str, Any]]) -> tuple[Message, ...]:
    """Give each call an id, and each reply that of its call: the one with its name, or else the next in order."""
    waiting: list[Mapping[str, Any]] = []
    count = 0
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = message["tool_calls"]
            for number, call in enumerate(calls):
                if not call.get("id"):
                    # Where only the replies have ids, they answer the calls in order.
                    reply = messages[index + 1 + number : index + 2 + number]
                    call["id"] = (reply and reply[0].get("tool_call_id")) or call_id(count + number)
            waiting, count = list(calls), count + len(calls)
        elif waiting and message["role"] in ("tool", "ipython"):
            by_id = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            by_name = (call for call in waiting if call["function"]["name"] == message.get("name"))
            answered = next(by_id, None) or next(by_name, waiting[0])
            message.setdefault("tool_call_id", answered["id"])
            if len(waiting) > 1:
                waiting.remove(answered)
    return tuple(messages)
