"""Real chat templates over small vocabularies with the markers of their families."""

import functools
import json
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from headrace.server.text.grammars.vocabulary import make_vocabulary
from headrace.server.text.parsers.pieces import Call, Reasoning, Text
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.grammar import build_tokenizer, new_matcher
from tests.e2e.serving import lacking

TRL = Path(sys.prefix, "packers/trl/chat_templates")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The special tokens, of which the first is the EOS, and then the other added tokens.
MARKERS = {
    "qwen": (
        "<|im_end|> <|im_start|>",
        "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think> <|file_sep|>",
    ),
    "llama": ("<|eot_id|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>", ""),
    "mistral": (
        "</s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
        "[TOOL_CALLS] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] [/THINK] [SYSTEM_PROMPT] "
        "[/SYSTEM_PROMPT] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
        "",
    ),
    "gptoss": ("<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>", ""),
    "gemma": (
        "<turn|> <|turn> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> "
        '<tool_response|> <|"|> <|channel> <channel|> <|think|>',
        "",
    ),
    "granite": ("<|end_of_text|> <|start_of_role|> <|end_of_role|> <|tool_call|>", ""),
}
# These make tokens that reach across the borders within a call.
WORDS = ['":', '",', '{"', '"}', "}}", ">Ċ", "Ċ<", "ĊĊ", "</", 'Ġ"', "],", "}]", "e>", "er", "am"]


def trl(*names):
    return [name for each in names for name in each.split()]


TEMPLATES = {
    "qwen3": trl(
        "qwen3 qwen3_v2 qwen2_5 qwen2_5_base qwen2_5_v2 qwen3_instruct_2507",
        "qwen3_instruct_2507_v2 qwen3_thinking_2507 qwen3_vl",
    ),
    "qwen3_xml": trl(
        "qwen3_6 qwen3_5_nothink qwen3_5_think qwen3_6_v2 qwen3_8 qwen3_8_v2 qwen3_coder",
        "qwen3_coder_next qwen3_coder_v2",
    ),
    "llama3": trl("llama3_1 llama3_2"),
    "mistral": trl(
        "mistral_large_4 mistral_large_4_v2 mistral_medium_3_5 mistral_medium_3_5_v2",
        "mistral-v11 mistral-v13",
    ),
    "mistral_list": trl("mistral-v7 mistral-v3"),
    "gpt_oss": trl("gptoss"),
    "gemma4": ["gemma4_v10", "gemma4", *(f"gemma4_v{n}" for n in range(2, 10))],
    "granite": trl("granite"),
}
EVERY_TEMPLATE = [name for names in TEMPLATES.values() for name in names]
ONE_OF_EACH = [names[0] for names in TEMPLATES.values()]


def template_text(name):
    if name == "granite":
        config = Path(hf_hub_download(GRANITE, "tokenizer_config.json"))
        return json.loads(config.read_text())["chat_template"]
    if name.startswith("mistral-"):
        return _mistral_template(name.removeprefix("mistral-"))
    if not TRL.exists():
        lacking("TRL's chat templates, which `make test` fetches")
    return (TRL / f"{name}.jinja").read_text()


def _mistral_template(version):
    from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    off = dict.fromkeys(["spm", "image_support", "audio_support", "plain_thinking_support"], False)
    unset = dict.fromkeys(["default_system_prompt", "model_settings_fields"])
    unset |= dict.fromkeys(["reasoning_effort_values", "reasoning_effort_default"])
    return generate_chat_template(
        tokenizer_version=TokenizerVersion(version),
        thinking_support=version == "v13",
        use_special_token_variables=True,
        **off | unset,
    )


def save(folder, family, template):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + WORDS
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [tuple(word) for word in WORDS]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special, plain = map(str.split, MARKERS[family])
    backend.add_special_tokens([*special, "<bos>"])
    backend.add_tokens(plain)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    config |= {"eos_token": special[0], "bos_token": "<bos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    sent: list = field(default_factory=list)  # the name and arguments of each announced call
    called: bool = False
    reasoning_tokens: int = 0

    @property
    def calls(self):
        return [(name, json.loads(text)) for name, text in self.sent] if self.called else []


class Model:
    def __init__(self, name):
        self.name = name
        self.family = re.match("|".join(MARKERS), name)[0]
        self._folder = tempfile.TemporaryDirectory()
        self.folder = save(Path(self._folder.name), self.family, template_text(name))
        self.tokenizer = Tokenizer(self.folder)
        self.eos = self.tokenizer.eos_token_id

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def spell(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def prompt(self, chat):
        return self.spell(self.tokenizer.chat.encode(chat))

    def answer(self, chat, constraint=None, limit=None):
        prompt = self.tokenizer.chat.encode(chat)
        return self.tokenizer.chat.answer(chat, prompt, constraint, limit, {self.eos})

    def parse(self, answer, ids, cut=False, rng=None):
        """With `rng`, the text arrives in other chunks than its tokens."""
        parser, detokenizer = answer.new_parser(), self.tokenizer.new_detokenizer()
        pieces, held = [], ""
        for token in self.ids(ids) if isinstance(ids, str) else ids:
            held += "" if token == self.eos else detokenizer.push(token)
            at = len(held)
            if rng and token not in self.tokenizer.marker_ids:
                at = rng.randint(0, at) if rng.random() < 0.3 else 0
            pieces += parser.push(token, held[:at])
            held = held[at:]
        pieces += parser.finish(held + detokenizer.unsettled(), cut)
        parsed = Parsed(called=parser.called, reasoning_tokens=parser.reasoning_tokens)
        for piece in pieces:
            match piece:
                case Text(text):
                    parsed.text += text
                case Reasoning(text):
                    parsed.reasoning += text
                case Call(index, id, name, arguments):
                    assert bool(id) == bool(name) and index == len(parsed.sent) - (not id)
                    parsed.sent += [[name, ""]] if id else []
                    parsed.sent[index][1] += arguments
        return parsed

    @functools.cached_property
    def _vocabulary(self):
        tokenizer = self.tokenizer
        return build_tokenizer(
            make_vocabulary(tokenizer.to_json(), tokenizer.marker_ids, {self.eos})
        )

    def matcher(self, answer):
        matcher = new_matcher(self._vocabulary, answer.grammar)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, answer, ids):
        matcher, ids = self.matcher(answer), self.ids(ids) if isinstance(ids, str) else ids
        ids = ids[:-1] if ids[-1:] == [self.eos] else ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


model = functools.cache(Model)


def tool(name, parameters=None, **fields):
    parameters = "" if parameters is None else json.dumps(parameters)
    return api.Tool(name=name, **{"description": "Does it."} | fields, parameters=parameters)


def chat(*later, tools=(), **fields):
    return api.Chat(messages=[{"role": "user", "content": "Go."}, *later], tools=tools, **fields)


def calling(calls, **fields):
    calls = [
        {"id": f"call_{n}", "name": name, "arguments": json.dumps(arguments)}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": calls, **fields}
