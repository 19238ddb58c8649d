"""Reshapes the calls and results in a chat, for templates that cannot show them as they are."""

from collections.abc import Iterator

from headrace.server.text.parsers.format import Message


def with_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    at = 0
    while at < len(messages):
        message, first, at = messages[at], at + 1, at + 1
        while "tool_calls" in message and at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        yield message, messages[first:at]


def in_order_of(calls: list[Message], results: list[Message]) -> list[Message]:
    places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
    if all(result.get("tool_call_id") in places for result in results):
        return sorted(results, key=lambda result: places[result["tool_call_id"]])
    return results


def one_call_in_a_turn(messages: list[Message]) -> list[Message]:
    split: list[Message] = []
    for message, results in with_results(messages):
        calls = message.get("tool_calls", [])
        results = in_order_of(calls, results)
        split += [message | {"tool_calls": calls[:1]} if calls else message, *results[:1]]
        for place, call in enumerate(calls[1:], 1):
            split.append({"role": message["role"], "content": "", "tool_calls": [call]})
            split += results[place : place + 1]
        split += results[len(calls) :]
    return split
