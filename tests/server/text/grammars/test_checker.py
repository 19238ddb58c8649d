"""A grammar is tried in a process that may fail, within limits, and only once."""

import json
import threading

import pytest
from msgspec import structs

from headrace.server.refusal import Refusal, Status
from headrace.server.text.grammars.checker import Checker
from headrace.server.text.grammars.lark import constraint_grammar, serialize
from headrace.v1.inference_pb2 import Constraint
from tests.grammars import byte_vocabulary


@pytest.fixture(scope="module")
def checker():
    checker = Checker(byte_vocabulary())
    yield checker
    checker.close()


def trial_of(checker, **form):
    grammar = serialize(constraint_grammar(Constraint(**form)))
    schemas = {"unused": '{"not": true, "if": true}', "schema": form.get("json_schema", "{}")}
    return checker.trial(grammar, "constraint", schemas)


def refusal_of(checker, **form):
    with pytest.raises(Refusal) as caught:
        trial_of(checker, **form)()
    assert caught.value.status is Status.INVALID_ARGUMENT
    return caught.value.details


def chain(length, link):
    parts = {str(i): link(f"#/$defs/{i + 1}") for i in range(length)} | {str(length): {}}
    return json.dumps({"$ref": "#/$defs/0", "$defs": parts})


def test_verdicts_are_remembered(checker):
    trial_of(checker, regex="a+")()
    assert trial_of(checker, regex="a+") is None
    assert "unclosed group" in refusal_of(checker, regex="(a")
    with pytest.raises(Refusal):
        trial_of(checker, regex="(a")


@pytest.mark.parametrize(
    ("part", "keyword", "cause"),
    [
        ({"type": "string", "minLength": 1, "pattern": "(?!a)"}, "pattern", "look-around"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 1}]}, "oneOf", "might fit two"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum", "Unsatisfiable"),
        ({"type": "text"}, "type", "Invalid type"),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "maxProperties": 2}, "maxProperties", "only"),
    ],
)
def test_what_llguidance_refuses_is_traced_to_its_place(checker, part, keyword, cause):
    schema = {"properties": {"a": {"pattern": "a"}, "b": {"$ref": "#/x/y"}}, "x": {"y": part}}
    details = refusal_of(checker, json_schema=json.dumps(schema))
    assert details.startswith(f'schema: "{keyword}"')
    assert f"#/x/y/{keyword}: " in details and cause in details


def test_a_schema_that_nothing_fits_is_refused(checker):
    assert "Unsatisfiable" in refusal_of(checker, json_schema="false")
    assert "no text fits" in refusal_of(checker, json_schema='{"$ref": "#"}')


def test_the_deepest_schema_fits_the_stack(checker):
    trial_of(checker, json_schema='{"properties": {"a":' * 40 + "{}" + "}}" * 40)()
    trial_of(checker, json_schema=chain(40, lambda to: {"properties": {"a": {"$ref": to}}}))()


def test_a_thousand_integers_are_not_too_many(checker):
    properties = {str(key): {"type": "integer", "minimum": 0} for key in range(1000)}
    trial_of(
        checker, json_schema=json.dumps({"properties": properties, "required": [*properties]})
    )()


def test_a_chain_that_overflows_the_stack_harms_nothing(checker):
    assert "too complex" in refusal_of(checker, json_schema=chain(5000, lambda to: {"$ref": to}))
    trial_of(checker, regex="b+")()


def test_a_schema_that_explodes_is_stopped_and_holds_nobody_up(checker):
    def doubling(to):
        return {"properties": {key: {"$ref": to, "type": "object"} for key in "ab"}}

    details = []
    slow = threading.Thread(
        target=lambda: details.append(refusal_of(checker, json_schema=chain(30, doubling)))
    )
    slow.start()
    trial_of(checker, regex="c+")()
    assert not details
    slow.join()
    assert "too complex" in details[0]


def test_the_process_is_started_again_if_it_was_killed(checker):
    checker._process.kill()
    checker._process.wait()
    trial_of(checker, regex="d+")()


def test_a_vocabulary_that_cannot_be_read_gives_its_cause():
    vocabulary = byte_vocabulary()
    spoiled = json.dumps(json.loads(vocabulary.tokenizer_json) | {"decoder": None})
    with pytest.raises(ValueError, match="decoder"):
        Checker(structs.replace(vocabulary, tokenizer_json=spoiled))
