"""Reshapes the calls and results in a chat, for templates that cannot show them as they are."""

from collections.abc import Iterator

from headrace.server.text.parsers.format import Message


def with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls, in the calls' order."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        places = {call.get("id"): n for n, call in enumerate(message.get("tool_calls", ()))}
        first = at
        while places and at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        results = messages[first:at]
        if all(result.get("tool_call_id") in places for result in results):
            results.sort(key=lambda result: places[result.get("tool_call_id")])
        yield message, results


def one_call_in_a_turn(messages: list[Message]) -> list[Message]:
    split: list[Message] = []
    for message, results in with_results(messages):
        calls = message.get("tool_calls", [])
        split += [message | {"tool_calls": calls[:1]} if calls else message, *results[:1]]
        for place, call in enumerate(calls[1:], 1):
            split.append({"role": message["role"], "content": "", "tool_calls": [call]})
            split += results[place : place + 1]
        split += results[len(calls) :]
    return split
