"""The GPT-2 example: on a tiny random model made here, and on the published one."""

import gc
import importlib
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from gpt2 import GPT2, Sampler, find_model
from support.models import assert_same_bits
from support.processes import ROOT, output_of, python

from graph import Builder, GraphError, ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
sample_gpt2 = pytest.importorskip("sample_gpt2")

SCRIPT = ROOT / "examples" / "finetune_gpt2.py"
TEXT = "It was the best of threads, it was the worst of threads; and so we pinned them. " * 9


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 64, "n_embd": 32, "n_layer": 3, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=256, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(params=["tiny", pytest.param("published", marks=pytest.mark.download)])
def folder(request):
    if request.param == "tiny":
        return request.getfixturevalue("tiny")
    return find_model("distilbert/distilgpt2")


def encoded(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


# Errors beside transformers in float64, as shares of a tensor's largest entry. Sums over 50,257
# words cancel in the published model's gradients: PyTorch's own float32 ones are off by 1.3e-3.
TOLERANCES = {"float64": (1e-12, 1e-10), "float32": (1e-5, 3e-3)}


def test_logits_loss_and_gradients_match_transformers(folder):
    ids = np.reshape(encoded(folder)[:66], (2, 33))
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder).double().eval()
    their_logits = theirs(torch.tensor(ids)).logits
    their_loss = torch.nn.functional.cross_entropy(
        their_logits[:, :-1].flatten(0, 1), torch.tensor(ids[:, 1:]).flatten()
    )
    their_loss.backward()
    twins = dict(theirs.transformer.named_parameters())

    def error(ours, reference):
        reference = reference.detach().numpy()
        return np.abs(ours - reference).max() / np.abs(reference).max()

    for dtype, (forward, backward) in TOLERANCES.items():
        model, b = GPT2(folder, dtype), Builder()
        x = b.input("x")
        output = model(x)
        g = b.build(ops.cross_entropy(output[:, :-1], x[:, 1:]), output)
        g.training = False
        loss, logits = g.compile(backward=True)(ids)
        assert error(logits, their_logits) <= forward
        assert error(loss, their_loss) <= forward
        ours = dict(model.named_parameters())
        assert [*ours] == [*twins]
        for name, twin in twins.items():
            assert error(ours[name].grad, twin.grad) <= backward, name


def sampled(sampler, prompt, count):
    return [token for token, _ in sampler.sample(prompt, count)]


def scores(model, tokens):
    """The log-probabilities that follow each token, from one pass with no cache."""
    b = Builder()
    g = b.build(ops.log_softmax(model(b.input("x"))))
    g.training = False
    return g.forward([tokens])[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sampling_has_the_bits_of_scoring_and_plans_twice(folder, dtype):
    model, prompt = GPT2(folder, dtype), encoded(folder)[:5]
    sampler, tokens, log_probs, plans = Sampler(model), [], [], set()
    for token, log_prob in sampler.sample(prompt, 20):
        tokens.append(token)
        log_probs.append(log_prob)
        plans.add(sampler.step.plan)
    assert len(plans) == 2  # the prompt's, and one for every token after it
    assert {str(it.dtype) for it in (*model.parameters(), *sampler.cache.rows.values())} == {dtype}
    assert_same_bits(np.array(log_probs), scores(model, prompt + tokens)[np.arange(4, 24), tokens])


def test_greedy_tokens_are_those_of_transformers(folder):
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    theirs.generation_config.eos_token_id = None
    sampler = Sampler(GPT2(folder), temperature=0)
    # The second starts on a cache that the first has filled further.
    for prompt, count in (encoded(folder)[:9], 30), (encoded(folder)[3:4], 12):
        expected = theirs.generate(
            torch.tensor([prompt]), max_new_tokens=count, do_sample=False, pad_token_id=255
        )
        assert prompt + sampled(sampler, prompt, count) == expected[0].tolist()


@pytest.mark.parametrize("top_k", [None, 3])
def test_draws_follow_the_temperature_and_top_k(tiny, top_k):
    model, prompt, draws = GPT2(tiny), encoded(tiny)[:3], 1000
    weights = np.exp(scores(model, prompt)[-1].astype(float) / 0.4)
    weights[np.argsort(-weights)[top_k or len(weights) :]] = 0
    chances = weights / weights.sum()
    sampler = Sampler(model, 0.4, top_k)
    counts = np.bincount([sampled(sampler, prompt, 1)[0] for _ in range(draws)], minlength=256)
    assert not counts[chances == 0].any()
    assert (abs(counts - draws * chances) <= 4 * np.sqrt(draws * chances * (1 - chances)) + 1).all()


def test_the_seed_fixes_the_sample(tiny):
    model = GPT2(tiny)
    first, again, other = (sampled(Sampler(model, seed=seed), [1], 12) for seed in (1, 1, 2))
    assert first == again != other


def test_what_the_sampler_refuses(tiny):
    model = GPT2(tiny)
    sampler = Sampler(model, temperature=0)
    whole = sampled(sampler, [1] * 60, 4)
    for call, cause in [
        (lambda: sampler.sample([1] * 60, 5), "the context is full at 64 tokens"),
        (lambda: sampler.sample([], 5), "the prompt is empty"),
        (lambda: sampled(sampler, [256], 1), "id 256 is out of range"),
        (lambda: Sampler(model, temperature=-1), "temperature must be at least 0"),
        (lambda: Sampler(model, top_k=257), "top_k must be from 1 to 256"),
    ]:
        with pytest.raises(GraphError, match=cause):
            call()
    assert sampled(sampler, [1] * 60, 4) == whole


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_sampling_script(tiny, monkeypatch, capsys, dtype):
    options = "--model", str(tiny), "--tokens", "40", "--dtype", dtype
    monkeypatch.setattr("sys.argv", ["", "It was", *options])
    sample_gpt2.main()
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    prompt = tokenizer.encode("It was").ids
    expected = tokenizer.decode(prompt + sampled(Sampler(GPT2(tiny, dtype), 0.8, 40), prompt, 40))
    assert capsys.readouterr().out == f"{expected}\n"


def test_the_sampling_benchmark(tiny, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("sys.argv", ["", "--model", str(tiny), "--tokens", "4", "--rounds", "1"])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)  # later tests keep theirs
    importlib.import_module("sampling").main()
    printed = capsys.readouterr().out
    assert all(f"| {row} |" in printed for row in ("pinarena", "transformers, a loop", "speed"))


def test_the_script_resumes_exactly_and_leaves_frozen_blocks(tiny, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-16")
    common = [SCRIPT, tmp_path / "text", "--model", tiny, "--context", 48, "--steps", 6]
    common += ["--tokens", 9, "--budget", "1MiB", "--checkpoint"]
    whole = output_of(*common, tmp_path / "whole")
    output_of(*common, tmp_path / "parts", "--stop-after", 3)
    resumed = output_of(*common, tmp_path / "parts")
    assert resumed == f"resumed from {tmp_path / 'parts'}, after 3 updates\n{whole}"
    paths = tmp_path / "whole", tmp_path / "parts", tiny / "model.safetensors"
    first, second, start = map(safetensors.numpy.load_file, paths)
    assert_same_bits([first[key] for key in first], [second[key] for key in first])
    changed = {key for key in start if (start[key] != first[key]).any()}
    assert changed == {key for key in start if ".h.0." not in key and ".h.1." not in key}

    too_small = python(*common, tmp_path / "other", "--budget", "1KiB")
    assert "smallest peak" in too_small.stderr
    assert "Traceback" not in too_small.stderr

    (tmp_path / "text").write_text(TEXT.upper())
    assert "trained on another text" in python(*common, tmp_path / "whole").stderr

    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "whole").rename(tmp_path / "model.safetensors")
    ours = GPT2(tmp_path).state_dict()
    theirs = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    for name, twin in theirs.transformer.named_parameters():
        expected = first[f"transformer.{name}"]
        assert_same_bits([ours[name], twin.detach().numpy()], [expected] * 2)


def test_the_script_trains_and_saves_only_adapters_on_a_bfloat16_base(tiny, tmp_path, monkeypatch):
    def run(name, *options):
        common = "--context 16 --steps 4 --tokens 2 --freeze 1 --adapters 2 --dtype bfloat16"
        files = tmp_path / "text", "--model", tiny, "--checkpoint", tmp_path / name
        monkeypatch.setattr("sys.argv", ["", *map(str, files), *common.split(), *options])
        importlib.import_module("finetune_gpt2").main()
        return safetensors.numpy.load_file(tmp_path / name)

    (tmp_path / "text").write_text(TEXT)
    run("parts", "--stop-after", "2")
    whole, resumed = run("whole"), run("parts")
    assert_same_bits([resumed[key] for key in whole], [*whole.values()])
    trained = {key: it for key, it in whole.items() if not key.startswith("pinarena/")}
    assert len(trained) == 2 * 4 * 2  # the upper blocks, their layers, and an adapter's matrices
    assert all(
        ".adapter." in k and it.dtype == "bfloat16" and it.any() for k, it in trained.items()
    )


def test_adapters_hold_a_bfloat16_base_once_at_two_bytes_a_weight(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    sizes = {"vocab_size": 4096, "n_positions": 8, "n_embd": 256, "n_layer": 1, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path)
    trainer_of = importlib.import_module("dtypes.adapters").ours
    tracemalloc.start()
    step, base, plan_bytes = trainer_of(tmp_path, "bfloat16")
    losses = [step(np.arange(5)[None]) for _ in range(9)]
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    weights = sum(it.size for it in base)
    assert losses[-1] < losses[0] and sum(it.nbytes for it in base) == 2 * weights
    # A widened copy of the token table alone would add over two bytes for each weight.
    assert held + plan_bytes() < 3.5 * weights


def test_a_model_that_would_be_misread_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    arrays = safetensors.numpy.load_file(tiny / "model.safetensors")
    del arrays["transformer.ln_f.bias"]
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match=r"lacks the weight ln_f\.bias"):
        GPT2(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 9000)
    with pytest.raises(SystemExit, match="truncated"):
        GPT2(tmp_path)
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": false}')
    with pytest.raises(SystemExit, match="tie_word_embeddings is False"):
        GPT2(tmp_path)


@pytest.mark.download
def test_the_script_with_its_defaults(tmp_path):
    command = SCRIPT, "--steps", 2, "--tokens", 5
    assert output_of(*command, "--stop-after", 1, cwd=tmp_path).startswith("The")
    assert "after 1 updates\nThe" in output_of(*command, cwd=tmp_path)
    (tmp_path / "finetuned.safetensors").unlink()  # pytest keeps its folders, and this is 830 MiB
