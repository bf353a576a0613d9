"""The Python API, stopping, and what a prompt may be."""

import tempfile

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.artifacts.digests import file_sha256
from doppler_engine.engine.speculation.drafters import NgramDrafter
from tests.support import tiny
from tests.support.adapters import write_peft

# The tiny model then speaks in printable ASCII.
PRINTABLE = "sampling.logit_bias={" + ",".join(f"{token}:30" for token in range(48, 123)) + "}"


def test_streamed_pieces_join_to_the_text(backend, configure):
    with de.Engine(
        configure(backend, "sampling.max_tokens=60", "sampling.temperature=1.0", "sampling.stop_token_ids=[]")
    ) as engine:
        pieces = list(engine.stream("Hello"))
        [result] = engine.generate(["Hello"])
    assert len(pieces) > 10
    assert "".join(pieces) == result.text
    assert (result.prompt, result.prompt_token_ids) == ("Hello", [tiny.BOS, *b"Hello"])
    assert (len(result.token_ids), len(result.logprobs), result.finish_reason) == (60, 60, "length")


def test_stop_tokens_and_texts(backend, configure):
    def sample(*overrides):
        return tiny.generate(configure(backend, PRINTABLE, "sampling.temperature=1.0", *overrides), ["Hello"])[0]

    free = sample()
    assert len(set(free.text[:7])) == 7
    by_token = sample(f"sampling.stop_token_ids=[{free.token_ids[4]}]")
    assert (by_token.token_ids, by_token.logprobs, by_token.text) == (
        free.token_ids[:4],
        free.logprobs[:4],
        free.text[:4],
    )
    by_text = sample(f"sampling.stop=['{free.text[3:6]}']")
    assert (by_text.token_ids, by_text.text) == (free.token_ids[:6], free.text[:3])
    assert by_token.finish_reason == by_text.finish_reason == "stop"
    assert sample(f"sampling.stop=['{free.text[-2:]}~']") == free


def test_stop_tokens_are_the_union_of_what_the_checkpoint_names(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", eos_token_id=[5, 6])
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": 7, "temperature": 0.6, "top_k": 3})
    with de.Engine(tiny.config(folder, "sampling.logit_bias={7:100}")) as engine:
        assert engine.config.sampling.stop_token_ids == (5, 6, 7, tiny.EOS)
        assert (engine.config.sampling.temperature, engine.config.sampling.top_k) == (0, None)
        [result] = engine.generate(["Hi"])
    assert (result.token_ids, result.text, result.finish_reason) == ([], "", "stop")


def test_a_full_context_ends_with_length_and_a_longer_prompt_is_refused(backend, configure):
    with de.Engine(configure(backend, "kv_cache.max_seq_len=1000", "sampling.stop_token_ids=[]")) as engine:
        assert engine.config.kv_cache.max_seq_len == 256
        results = engine.generate([tiny.token_prompt(250), tiny.token_prompt(255)])
        assert [(len(result.token_ids), result.finish_reason) for result in results] == [(6, "length"), (1, "length")]
        with pytest.raises(de.InputError, match=r"prompt 1: .*300 tokens.*256"):
            engine.generate(["fine", tiny.token_prompt(300)])


def test_top_logprobs_are_ranked_and_hold_the_greedy_token(backend, configure):
    [result] = tiny.generate(configure(backend, "sampling.top_logprobs=2"), ["Hello"])
    assert [top[0] for top in result.top_logprobs] == [
        {"token_id": token, "logprob": logprob}
        for token, logprob in zip(result.token_ids, result.logprobs, strict=True)
    ]
    assert all(first["logprob"] > second["logprob"] for first, second in result.top_logprobs)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ({"promt": "x"}, "did you mean prompt?"),
        ({"prompt": "x", "token_ids": [1]}, "exactly one"),
        ({"token_ids": [277]}, "token 277 is outside"),
        ({"token_ids": []}, "token_ids must be"),
        ({"messages": [{"content": "x"}]}, "messages.0.role is missing"),
        ({"messages": [{"role": "user", "contents": "x"}]}, "needs `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "parts of type text"),
        ({"prompt": "x", "metadata": [float("nan")]}, "metadata.0"),
        ("\ud800", "not valid Unicode"),
        ({"prompt": "x", 1: "y"}, "keys must be texts"),
        (7, "not int"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_prompt_is_named(prompt, words, configure):
    with pytest.raises(de.InputError, match=f"prompt 0: .*{words}"):
        tiny.generate(configure(), [prompt])


def test_a_chat_template_is_never_guessed(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    tiny.write_json(folder / "tokenizer_config.json", {"bos_token": {"content": "<s>"}})
    with pytest.raises(de.InputError, match=r"no chat template; set task\.chat=false"):
        tiny.generate(tiny.config(folder, "task.chat=true"), ["Hi"])
    (tmp_path / "mine.jinja").write_text("{{ bos_token }}{{ strftime_now('%Y') }} {{ messages[0].content }}")
    config = tiny.config(folder, "task.chat=true", "model.chat_template=mine.jinja", "task.chat_date=1999-12-31")
    assert tiny.generate(config, ["Hi"])[0].prompt_token_ids == [tiny.BOS, *b"1999 Hi"]


def test_a_tokenizer_without_a_start_token_gets_none(configure, tmp_path):
    tiny.write_json(tmp_path / "plain.json", tiny.byte_tokenizer() | {"post_processor": None})
    with de.Engine(configure("model.tokenizer=plain.json")) as engine:
        assert engine.generate(["Hi"])[0].prompt_token_ids == list(b"Hi")
        with pytest.raises(de.InputError, match="no tokens"):
            engine.generate([""])


def test_streams_can_be_interleaved_and_abandoned(backend, configure):
    with de.Engine(configure(backend, PRINTABLE, "kv_cache.num_pages=16")) as engine:
        expected = [result.text for result in engine.generate(["one", "two"])]
        pairs = list(zip(engine.stream("one"), engine.stream("two"), strict=True))
        assert ["".join(side) for side in zip(*pairs, strict=True)] == expected
        for _ in range(20):  # more than there are slots or pages
            next(engine.stream("one"))
        assert len(engine.generate([tiny.token_prompt(255)])) == 1
    with pytest.raises(de.RunError, match="closed"):
        engine.generate(["one"])


def test_a_closed_engine_loads_no_adapter(configure):
    lora = write_peft("lora")
    with de.Engine(configure()) as engine:
        for name in ("", 3):
            with pytest.raises(de.InputError, match="name must be a text"):
                engine.load_adapter(lora, 1.0, name)
    with pytest.raises(de.RunError, match="closed"):
        engine.load_adapter(lora, 1.0)
    assert engine.adapters == []


def test_a_hot_swap_writes_only_to_our_cache_folder(configure, tmp_path, monkeypatch):
    files = sorted(write_peft("poet").iterdir())
    artifacts = [{"path": f"poet/{file.name}", "hash": file_sha256(file)} for file in files]
    tiny.write_json(tmp_path / "manifest.json", {"bundleId": "styles", "version": "1", "artifacts": artifacts})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with de.Engine(configure("hot_swap=signed", "hot_swap.allow_unsigned_local=true")) as engine:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "manifest.json"))
        with pytest.raises(de.RunError, match=r"cannot write .*doppler-engine.*XDG_CACHE_HOME"):
            engine.hot_swap("manifest.json")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        assert engine.hot_swap("manifest.json") == ["poet"]
    assert not list((tmp_path / "cache" / "doppler-engine" / "bundles").iterdir())


def test_a_stream_may_be_collected_while_a_step_is_being_built(configure, monkeypatch):
    with de.Engine(configure(PRINTABLE, "speculative=ngram")) as engine:
        expected = engine.generate(["two"])
        next(stream := engine.stream("one"))
        propose = NgramDrafter.propose
        monkeypatch.setattr(NgramDrafter, "propose", lambda *arguments: stream.close() or propose(*arguments))
        assert engine.generate(["two"]) == expected


def scaled(name, factor):
    return lambda tensors: tensors.update({name: tensors[name] * np.float32(factor)})


def test_nan_logits_end_the_run(backend, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", edit=scaled("model.layers.1.mlp.down_proj.weight", np.nan))
    with de.Engine(tiny.config(folder, backend)) as engine:
        for _ in range(2):
            with pytest.raises(de.RunError, match="NaN or infinite"):
                engine.generate(["Hi"])


def test_residuals_may_pass_the_range_of_f16_but_an_f16_cache_may_not(backend, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "residual", edit=scaled("model.layers.0.mlp.down_proj.weight", 1e6))
    [half], [full] = (
        tiny.generate(tiny.config(folder, backend, f"kv_cache.dtype={dtype}"), ["Hi"]) for dtype in ("f16", "f32")
    )
    assert half.token_ids == full.token_ids
    for part in "kv":
        folder = tiny.write_checkpoint(
            tmp_path / part, edit=scaled(f"model.layers.0.self_attn.{part}_proj.weight", 1e6)
        )
        assert tiny.generate(tiny.config(folder, backend, "kv_cache.dtype=f32"), ["Hi"])[0].token_ids
        with pytest.raises(de.RunError, match=r"kv_cache\.dtype=f32"):
            tiny.generate(tiny.config(folder, backend), ["Hi"])
