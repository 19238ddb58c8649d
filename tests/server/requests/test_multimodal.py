"""What the gate makes of a multimodal model's folder, of which only text is served."""

import json

import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headrace.client import build_request
from headrace.server.refusal import Refusal, Status
from headrace.server.requests.gate import Gate
from headrace.server.requests.sampling_options import read_generation_config
from headrace.server.rpc.vllm_messages import our_request
from headrace.server.settings import ServerSettings
from headrace.server.text.tokenizer import Tokenizer
from tests.checkpoints import byte_tokenizer
from tests.server.requests.harness import CAPACITY

END_OF_TEXT, END_OF_TURN, OPENING, IMAGE, VIDEO = 256, 258, 259, 260, 261
SHOWN = "a<|vision_start|><|image_pad|>"


@pytest.fixture
def folder(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|vision_start|>", "<|image_pad|>", "<|video_pad|>"], True)
    tokenizer.save_pretrained(tmp_path)
    marks = {"vision_start_token_id": OPENING, "image_token_id": IMAGE, "video_token_id": VIDEO}
    config = marks | {"text_config": {"eos_token_id": END_OF_TEXT}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def gate_of(folder, allow_special_tokens=False):
    tokenizer, config = Tokenizer(folder, allow_special_tokens), read_generation_config(folder)
    return Gate(ServerSettings(model="m"), 0, CAPACITY, tokenizer, config)


def test_images_and_videos_are_refused_by_name_on_every_route(folder):
    gate, chat = gate_of(folder, allow_special_tokens=True), [{"role": "user", "content": SHOWN}]
    tokenized = vllm.GenerateRequest(tokenized={"input_ids": [OPENING, IMAGE, IMAGE]})
    for request, cause in [
        (build_request(SHOWN), "text holds an image"),
        (build_request([OPENING, 7, OPENING, VIDEO]), "token_ids holds a video"),
        (build_request(chat), "chat holds an image"),
        (our_request(tokenized), "token_ids holds an image"),
    ]:
        with pytest.raises(Refusal, match=cause) as refused:
            gate.admit(request)
        assert refused.value.status is Status.UNIMPLEMENTED
    with pytest.raises(Refusal, match="does not implement mm_inputs"):
        our_request(vllm.GenerateRequest(text="a", mm_inputs={}))
    with pytest.raises(ValueError, match="'image_url' is not supported"):
        build_request([{"role": "user", "content": [{"type": "image_url"}]}])


def test_marks_that_are_typed_in_a_chat_or_stand_alone_are_served(folder):
    gate = gate_of(folder)
    assert gate.admit(build_request([{"role": "user", "content": SHOWN}])).prompt_tokens > 30
    assert gate.admit(build_request([IMAGE, OPENING, 7, VIDEO, OPENING])).prompt_tokens == 5


def test_both_stop_ids_end_an_answer_with_or_without_a_generation_config(folder):
    both = END_OF_TEXT, END_OF_TURN
    assert gate_of(folder).admit(build_request("a")).sampling.stop_ids == both
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": both[::-1]}))
    assert gate_of(folder).admit(build_request("a")).sampling.stop_ids == both
