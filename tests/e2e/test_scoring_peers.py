"""Against lm-eval and sentence-transformers. Each test skips unless its package is installed."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from headrace.client import Client
from tests.checkpoints import as_embedder, real_checkpoint, tiny_checkpoint
from tests.e2e.serving import Served

QUESTIONS = [
    ("One, two, three, four,", ["five", "turnip", "five, six"]),
    ("The capital of France is Paris. The capital of Italy is", ["Rome", "Rome.", "a café"]),
    ("Water flows to the mill along a channel that is called the", ["headrace", "river", "sky"]),
    ("Monday, Tuesday, Wednesday,", ["Thursday, Friday", "Sunday", "Thursday, never"]),
]
TEXTS = ["The mill", "A headrace brings the water to the wheel. " * 3, "é", " spaces \n"]


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"not installed: {package}")


def lm_eval(folder, model, arguments):
    """The log-likelihood of each choice of each question, and whether it is the greedy answer."""
    command = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments]
    command += ["--tasks", "mill", "--include_path", folder, "--device", "cpu", "--batch_size", "4"]
    command += ["--log_samples", "--output_path", folder / model]
    local = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder), "no_proxy": "127.0.0.1"}
    subprocess.run(command, check=True, env=os.environ | local)
    (samples,) = (folder / model).rglob("samples_*.jsonl")
    lines = map(json.loads, samples.read_text().splitlines())
    pairs = [pair for line in lines for pair in line["filtered_resps"]]
    return [float(value) for value, _ in pairs], [str(greedy) == "True" for _, greedy in pairs]


@needs("lm_eval")
def test_lm_eval_gets_what_its_transformers_backend_gets(real, tmp_path):
    data = tmp_path / "mill.jsonl"
    data.write_text("\n".join(json.dumps({"text": q, "choices": c}) for q, c in QUESTIONS))
    task = {"task": "mill", "dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "text"}
    task |= {"doc_to_choice": "choices", "doc_to_target": 0, "metric_list": [{"metric": "acc"}]}
    (tmp_path / "mill.yaml").write_text(json.dumps(task))
    folder, url = real_checkpoint(), f"{real.url}/v1/completions"
    ours = lm_eval(tmp_path, "local-completions", f"model=smol,base_url={url},tokenizer={folder}")
    values, greedy = lm_eval(tmp_path, "hf", f"pretrained={folder},dtype=float32")
    assert len(values) == 12 and any(greedy) and not all(greedy)
    assert ours == (pytest.approx(values, abs=1e-3), greedy)


@needs("sentence_transformers")
@pytest.mark.parametrize("pooling", ["lasttoken", "mean_tokens", "weightedmean_tokens"])
def test_embeddings_are_sentence_transformers(tmp_path, pooling):
    from sentence_transformers import SentenceTransformer

    folder = tiny_checkpoint(tmp_path / "old", tie_word_embeddings=pooling == "lasttoken")
    as_embedder(folder, pooling, normalize=pooling != "mean_tokens")
    theirs = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    theirs.tokenizer.pad_token = "<|endoftext|>"
    if pooling == "weightedmean_tokens":  # as the package itself saves a folder
        theirs.save(str(folder := tmp_path / "new"), create_model_card=False)
    with Served(folder, max_batch_tokens=32) as server, Client(server.target) as client:
        ours = client.embed(TEXTS).embeddings
    for one, other in zip(ours, theirs.encode(TEXTS), strict=True):
        assert [*one.values] == pytest.approx(other.tolist(), abs=1e-5)
