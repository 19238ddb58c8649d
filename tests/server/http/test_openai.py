"""Chat completions, completions, models and vLLM's routes, through OpenAI's own client."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from headrace.server.http.bodies import ABSENT
from headrace.server.http.chats import new_chat
from tests.e2e.agents import CHAT_TOOL, QUESTION, SCHEMA
from tests.server.http.rig import CACHED, CONTEXT, FAIL
from tests.server.http.turns import ARGUMENTS, CALLING, CUT, REPLAYED

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ASK = {"model": "mill/m", "messages": [QUESTION]}


@pytest.mark.parametrize("tokens_at_once", [1, 7, 1000])
def test_a_stream_joins_to_the_whole_answer_which_can_be_sent_back(rig, tokens_at_once):
    rig.tokens_at_once, ask = tokens_at_once, ASK | {"tools": [CHAT_TOOL], "logprobs": True}
    rig.script += [CALLING, CALLING]
    whole = ChatCompletion.model_validate(rig.post(CHAT, ask)[1])
    _, (*chunks, done) = rig.post(
        CHAT, ask | {"stream": True, "stream_options": {"include_usage": True}}
    )
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    assert done == "[DONE]"
    for answer in (whole, state.get_final_completion()):
        (choice,), usage = answer.choices, answer.usage
        message, tokens = choice.message, choice.logprobs.content
        assert (message.reasoning, message.content) == ("Två städer.", "I will look.")
        assert [call.function.arguments for call in message.tool_calls] == ARGUMENTS
        assert choice.finish_reason == "tool_calls" and len(tokens) == usage.completion_tokens
        assert bytes(b for each in tokens for b in each.bytes).decode() == f"{CALLING}<|im_end|>"
        assert usage.prompt_tokens_details.cached_tokens == CACHED
        assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens

        ids = [call.id for call in message.tool_calls]
        results = [{"role": "tool", "tool_call_id": id, "content": "4 °C"} for id in ids]
        messages = [QUESTION, message.model_dump(), *results]
        assert rig.post(CHAT, ask | {"messages": messages, "max_tokens": 1})[0] == 200
        assert REPLAYED in rig.prompt


def test_a_call_that_was_cut_in_a_stream_can_be_sent_back(rig):
    rig.script.append(CUT)
    with rig.openai.chat.completions.stream(**ASK, tools=[CHAT_TOOL]) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.finish_reason, choice.message.content) == ("stop", CUT)
    (call,) = choice.message.tool_calls
    messages = [QUESTION, choice.message.model_dump(), QUESTION]
    assert rig.post(CHAT, {"messages": messages, "tools": [CHAT_TOOL], "max_tokens": 1})[0] == 200
    assert json.dumps({"INVALID_JSON": call.function.arguments}) in rig.prompt


def test_the_template_sees_the_callers_own_json(rig):
    tool = {"function": {"parameters": {"z": 10**20, "a": 1.0}, "name": "f"}, "type": "function"}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "<think>"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    ask = {"messages": messages, "tools": [tool], "max_tokens": 1, "reasoning_effort": "none"}
    _, answer = rig.post(CHAT, ask | {"return_token_ids": True})
    assert json.dumps(tool) in rig.prompt and "system\nBe brief." in rig.prompt
    assert "user\na\n<think><|im_end|>" in rig.prompt and rig.prompt.endswith("</think>\n\n")
    (think,) = rig.tokenizer.encode("<think>")
    assert answer["prompt_token_ids"].count(think) == 1  # the template's own
    same = {"messages": messages, "tools": [tool]}
    _, tokenized = rig.post(
        "/tokenize", same | {"chat_template_kwargs": {"enable_thinking": False}}
    )
    assert tokenized["tokens"] == answer["prompt_token_ids"]
    assert rig.post("/detokenize", {"tokens": tokenized["tokens"]})[1] == {"prompt": rig.prompt}


@pytest.mark.parametrize("text", ["null", "5", "true"])
def test_a_text_that_looks_like_another_value_stays_text(rig, text):
    rig.post(CHAT, {"messages": [{"role": "user", "content": text}], "max_tokens": "1"})
    assert f"user\n{text}<|im_end|>" in rig.prompt


def test_each_option_reaches_the_engine(rig):
    same = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "min_tokens": 2}
    same |= {"repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 2}
    more = {"seed": -1, "logit_bias": {"70": -100}, "stop_token_ids": [9], "ignore_eos": True}
    more |= {"priority": -3, "cache_salt": "s", "max_tokens": 9, "max_completion_tokens": 3.0}
    _, answer = rig.post(CHAT, ASK | same | more | {"logprobs": True, "top_logprobs": 2})
    request, sampling = rig.submitted[-1], rig.submitted[-1].sampling
    assert {name: getattr(sampling, name) for name in same} == same
    assert (sampling.seed, sampling.stop_ids, sampling.logprobs) == (2**64 - 1, (9,), 2)
    assert (request.priority, request.cache_salt, request.max_tokens) == (-3, "s", 3)
    assert dict(sampling.logit_bias) == {70: -100} and not sampling.grammar
    assert answer["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("fields", "trace"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, "metric"),
        ({"response_format": {"type": "json_object"}}, "object"),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, "metric"),
        ({"structured_outputs": {"json_object": True}}, "object"),
        ({"structured_outputs": {"regex": "mill+"}}, "mill+"),
        ({"structured_outputs": {"choice": ["weir", "dam"]}}, "weir"),
        ({"structured_outputs": {"grammar": 'start: "sluice"'}}, "sluice"),
        ({"guided_json": SCHEMA}, "metric"),
        ({"guided_regex": "mill+"}, "mill+"),
        ({"guided_choice": ["weir", "dam"]}, "weir"),
        ({"guided_grammar": 'start: "sluice"'}, "sluice"),
    ],
)
def test_each_spelling_of_a_constraint_becomes_a_grammar(rig, fields, trace):
    assert rig.post(COMPLETIONS, {"prompt": "a", "max_tokens": 1, **fields})[0] == 200
    assert trace in rig.submitted[-1].sampling.grammar


def test_what_changes_no_answer_is_accepted(rig):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto"}
    harmless |= {"prompt_cache_key": "k", "modalities": ["text"], "skip_special_tokens": True}
    harmless |= {"audio": None, "made_up": None, "stop": [], "tools": [], "tool_choice": "auto"}
    harmless |= {"top_k": -1, "n": 1, "response_format": {"type": "text"}, "logit_bias": {}}
    assert rig.post(CHAT, ASK | harmless | {"max_tokens": 1})[0] == 200


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        ({"messages": [QUESTION | {"weight": 1}]}, "weight"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [CHAT_TOOL], "tool_choice": "weather"}, "tool_choice"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"best_of": 2}, "best_of"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"temperature": 1e300}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2**31}, "max_tokens"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_choice": []}, "choices"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rig, fields, named):
    status, body = rig.post(CHAT, ASK | {"max_tokens": 1, "stream": True} | fields)
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert named in body["error"]["message"]


def test_errors_are_those_that_clients_act_on(rig):
    create = rig.openai.chat.completions.create
    with pytest.raises(openai.NotFoundError) as caught:
        create(**ASK | {"model": "other"})
    assert caught.value.code == "model_not_found" and caught.value.request_id
    with pytest.raises(openai.BadRequestError) as caught:
        create(model="mill/m", messages=[{"role": "user", "content": "a" * CONTEXT}])
    assert caught.value.code == "context_length_exceeded"
    rig.script += [FAIL, f"Well{FAIL}"]
    with pytest.raises(openai.InternalServerError):
        create(**ASK, stream=True)
    stream = create(**ASK, stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_lists_of_prompts_with_samples_and_echo(rig, stream, as_ids):
    texts = ["Å ", "bb "]
    rig.script += ["één!", "two", "three", "four"]
    prompt = [*map(rig.tokenizer.encode, texts)] if as_ids else texts
    ask = {"prompt": prompt, "n": 2, "echo": True, "stop": "!", "stream": stream}
    _, body = rig.post(COMPLETIONS, ask | {"stream_options": {"include_usage": True}})
    chunks, joined = body[:-1] if stream else [body], [""] * 4
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        joined[choice["index"]] += choice["text"]
    assert joined == ["Å één", "Å two", "bb three", "bb four"]
    assert (chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["total_tokens"]) == (6, 27)


def test_echo_with_logprobs(rig):
    ask = {"prompt": "aéb", "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2}
    for choice in rig.post(COMPLETIONS, ask)[1]["choices"]:
        assert choice["logprobs"] == {
            "tokens": ["a", "bytes:\\xc3", "bytes:\\xa9", "b", "x", "x"],
            "token_logprobs": [None, -0.5, -0.5, -0.5, -0.25, -0.25],
            "text_offset": [0, 1, 2, 2, 3, 4],
            "top_logprobs": [
                None,
                *({"B": -0.125, own: -0.5} for own in ("bytes:\\xc3", "bytes:\\xa9", "b")),
                *[{"!": -1, "x": -0.25}] * 2,
            ],
        }
    _, alone = rig.post(COMPLETIONS, ask | {"max_tokens": 0})
    assert alone["choices"][0]["text"] == "aéb" and alone["usage"]["completion_tokens"] == 0
    assert len(alone["choices"][0]["logprobs"]["tokens"]) == 4


def test_token_ids_go_in_and_come_out(rig):
    ask = {"prompt": [70, 71], "logprobs": 0, "return_tokens_as_token_ids": True}
    answer = Completion.model_validate(rig.post(COMPLETIONS, ask | {"return_token_ids": True})[1])
    (choice,), (x,) = answer.choices, rig.tokenizer.encode("x")
    assert (choice.prompt_token_ids, choice.token_ids) == ([70, 71], [x] * 16)
    assert choice.logprobs.tokens == [f"token_id:{x}"] * 16


@pytest.mark.parametrize(
    "prompt", ["", [], [[]], [1, "a"], ["a", 1], [[1], 2], [-1], [2**31], 7, {}, [[1]] * 3000]
)
def test_a_bad_prompt_is_refused(rig, prompt):
    status, body = rig.post(COMPLETIONS, {"prompt": prompt})
    assert status == 400 and ("prompt" in str(body) or "token_ids" in str(body))


@pytest.mark.parametrize("text", ["", "Tromsø<|im_end|>"])
def test_a_text_is_tokenized_and_comes_back(rig, text):
    _, answer = rig.post("/tokenize", {"prompt": text})
    assert answer["count"] == len(answer["tokens"]) == len(rig.tokenizer.encode(text))
    assert rig.post("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": text})


def test_both_clients_find_the_model(rig):
    for client in (rig.openai, rig.anthropic):
        assert [model.id for model in client.models.list()] == ["mill/m"]
        assert client.models.retrieve("mill/m").max_model_len == CONTEXT
    assert rig.post("/v1/models/other", method="GET")[0] == 404


def test_an_effort_of_none_reaches_templates_that_read_only_the_effort():
    variables = json.loads(new_chat(ABSENT, "none").template_variables_json)
    assert variables == {"enable_thinking": False, "reasoning_effort": "none"}
