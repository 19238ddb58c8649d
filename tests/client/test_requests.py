import pytest
from google.protobuf.json_format import MessageToDict

from headrace.client import GenerateOptions, build_request
from headrace.v1 import inference_pb2 as pb


def as_dict(request):
    return MessageToDict(request, preserving_proto_field_name=True)


def test_every_field_of_the_api_is_an_option():
    messages = (pb.GenerateRequest, pb.Sampling, pb.Stopping, pb.Chat)
    fields = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    structure = {"text", "token_ids", "chat", "messages", "sampling", "stopping"}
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
