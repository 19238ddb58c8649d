import json

import pytest
from google.protobuf.json_format import MessageToDict

from headrace.client import GenerateOptions, as_message, build_request
from headrace.v1 import inference_pb2 as pb


def as_dict(request):
    return MessageToDict(request, preserving_proto_field_name=True)


def test_every_field_of_the_api_is_an_option():
    messages = (pb.GenerateRequest, pb.Sampling, pb.Stopping, pb.Chat, pb.Constraint)
    fields = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    structure = {"text", "token_ids", "chat", "messages", "sampling", "stopping", "constraint"}
    assert GenerateOptions.__optional_keys__ == fields - structure


def test_zero_is_sent_and_none_is_not():
    request = build_request("hi", temperature=0, seed=0, top_k=None, logprobs=0, stop="\n\n")
    assert as_dict(request) == {
        "text": "hi",
        "sampling": {"temperature": 0, "seed": "0"},
        "stopping": {"stop": ["\n\n"]},
        "logprobs": 0,
    }


def test_each_kind_of_prompt():
    assert as_dict(build_request([0, 7]))["token_ids"] == {"ids": [0, 7]}
    assert as_dict(build_request(iter([0, 7])))["token_ids"] == {"ids": [0, 7]}
    assert build_request("").WhichOneof("prompt") == "text"
    messages = [{"role": "user", "content": "hi"}]
    variables = {"enable_thinking": False}
    chat = as_dict(build_request(messages, template_variables=variables))["chat"]
    assert chat == {"messages": messages, "template_variables": variables}


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("hi", {"temprature": 1}, "unknown option: temprature"),
        ("hi", {"template_variables": {"a": 1}}, "needs a list of messages"),
        (["hi", "ho"], {}, "not a list of str; several prompts need a call each"),
        ([[1, 2], [3]], {}, "not a list of list; several prompts"),
        ([{"role": "user", "content": "hi"}, "ho"], {}, "not a list of dict and str"),
        ([{"role": "user", "content": ["hi"]}], {}, "content is a str, or a list of parts"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "a text part needs a str"),
        ("hi", {"regex": "a", "choices": ["b"]}, "one constraint, not regex and choices"),
        ("hi", {"choices": "yes"}, "choices is a list"),
        ([{"role": "user"}], {"tools": {"name": "f"}}, "tools is a list, not a dict"),
        ([{"role": "user"}], {"tools": [print]}, "a tool is a dict"),
        ([{"role": "user", "tool_calls": [{"id": "1"}]}], {}, "a tool call is a dict"),
        (None, {}, "not NoneType"),
        (b"hi", {}, "a prompt is a str"),
        ({"role": "user", "content": "hi"}, {}, "a prompt is a str"),
    ],
)
def test_mistakes_are_named(prompt, options, message):
    with pytest.raises(TypeError, match=message):
        build_request(prompt, **options)


def test_text_parts_are_joined_and_other_parts_are_refused_by_name():
    parts = [{"type": "text", "text": "Look:"}, {"type": "text", "text": "a mill"}]
    chat = [{"role": "user", "content": parts}]
    assert build_request(chat).chat.messages[0].content == "Look:\na mill"
    parts.append({"type": "image_url", "image_url": {"url": "data:,"}})
    with pytest.raises(ValueError, match="type 'image_url' is not supported"):
        build_request(chat)


def test_each_constraint_and_openais_bias():
    schema = {"type": "object", "properties": {"b": {"maximum": 2**60 + 1}, "a": {}}}
    assert build_request("", json_schema=schema).constraint.json_schema == json.dumps(schema)
    assert build_request("", json_schema="{}").constraint.json_schema == "{}"
    assert build_request("", json_schema={}).constraint.json_schema == "{}"
    assert build_request("", regex="").constraint.WhichOneof("form") == "regex"
    assert build_request("", choices=[]).constraint.WhichOneof("form") == "choices"
    assert not build_request("").HasField("constraint")
    assert build_request("", logit_bias={"7": -100}).sampling.logit_bias == {7: -100}


def test_a_tool_keeps_the_order_of_its_keys():
    function = {"description": "Été", "parameters": {"b": 1, "a": 2}, "name": "f", "strict": True}
    tool = {"function": function, "type": "function"}
    choice = {"type": "function", "function": {"name": "f"}}
    chat = build_request([{"role": "user"}], tools=[tool, {"name": "g"}], tool_choice=choice).chat
    assert chat.tools[0].definition == json.dumps(tool, ensure_ascii=False)
    assert (chat.tools[0].parameters, chat.tools[0].strict) == ('{"b": 1, "a": 2}', True)
    assert (chat.tools[1], chat.tool_choice) == (pb.Tool(name="g"), "f")
    with pytest.raises(ValueError, match="type 'web_search' is not supported"):
        build_request([{"role": "user"}], tools=[{"type": "web_search"}])


def test_a_streamed_answer_goes_back_as_a_turn():
    first, second = pb.ToolCall(id="a", name="f", arguments="{"), pb.ToolCall(id="b", name="g")
    second.index, second.arguments = 1, "{}"
    stream = [
        pb.GenerateResponse(reasoning="Hm", text="On it", tool_calls=[first]),
        pb.GenerateResponse(tool_calls=[pb.ToolCall(arguments='"x": 1}'), second]),
        pb.GenerateResponse(finish_reason=pb.FINISH_REASON_TOOL_CALLS),
    ]
    turn = as_message(iter(stream)) | {"refusal": None, "annotations": []}
    assert as_dict(build_request([turn]))["chat"]["messages"] == [
        {
            "role": "assistant",
            "content": "On it",
            "reasoning": "Hm",
            "tool_calls": [
                {"id": "a", "name": "f", "arguments": '{"x": 1}'},
                {"id": "b", "name": "g", "arguments": "{}"},
            ],
        }
    ]
    stream[-1].finish_reason = pb.FINISH_REASON_LENGTH
    assert "tool_calls" not in as_message(stream)
    stream[-1].index = 1
    with pytest.raises(ValueError, match="exactly one sample"):
        as_message(stream)
