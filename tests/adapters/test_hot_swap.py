"""Signed manifests. Whatever is refused, the old adapters keep serving."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.artifacts.adapters.signing import is_signed_by, read_public_key
from tests.support import tiny
from tests.support.adapters import using, write_peft

TRUST = ("hot_swap=signed", "hot_swap.trusted_signers=[{id:team,public_key:team.public.jwk}]")
WEBCRYPTO = json.loads(Path(__file__).with_name("webcrypto.json").read_text(encoding="utf-8"))


@pytest.fixture
def release(doppler):
    assert doppler("keygen", "team")[0] == doppler("keygen", "stranger")[0] == 0

    def release(version, seed, key="team", signer="team", bundle="styles", name="poet"):
        manifest = Path(f"site/v{version}/manifest.json")
        options = ("--bundle", bundle, "--version", version, "--signer", signer, "--key", f"{key}.private.jwk")
        assert doppler("sign", manifest, write_peft(manifest.parent / name, seed), *options)[0] == 0
        return manifest

    return release


@pytest.fixture
def site(tmp_path):
    """The URL of the folder `site`, on loopback."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def refusal(configure, release):
    """With version 2 active: why a manifest is refused."""

    def refusal(manifest, *overrides):
        with de.Engine(configure(*TRUST, f"hot_swap.manifest={release('2', 1)}", *overrides)) as engine:
            before = engine.generate(["Hello"])
            with pytest.raises(de.InputError) as refused:
                engine.hot_swap(manifest)
            assert (engine.adapters, engine.generate(["Hello"])) == (["poet"], before)
        return str(refused.value)

    return refusal


def edited(manifest, **changes):
    content = json.loads(manifest.read_text()) | changes
    tiny.write_json(manifest, {key: value for key, value in content.items() if value is not None})
    return manifest


def test_a_signed_manifest_replaces_the_last_ones_adapters_and_no_others(configure, release, site):
    own = write_peft("own", 9)
    with de.Engine(configure(*TRUST, using(own))) as engine:
        assert engine.hot_swap(release("1.9", 1)) == ["poet"]
        assert engine.generate(["Hello"]) == tiny.generate(configure(using(own, "site/v1.9/poet")), ["Hello"])
        release("1.10", 2, name="my critic")
        assert engine.hot_swap(f"{site}/v1.10/manifest.json") == engine.hot_swap("site/v1.10/manifest.json")
        assert engine.adapters == ["own", "my critic"]
        assert engine.generate(["Hello"]) == tiny.generate(configure(using(own, "site/v1.10/my critic")), ["Hello"])


def test_a_tampered_file_is_refused(refusal, release):
    write_peft((manifest := release("3", 2)).parent / "poet", 3)
    assert "poet/adapter_model.safetensors has the digest" in refusal(manifest)


def test_a_tampered_manifest_a_wrong_key_and_a_stranger_are_refused(refusal, release):
    assert "signature is not team's" in refusal(edited(release("1", 2), version="3"))
    assert "signature is not team's" in refusal(edited(release("3", 2), signature="not base64"))
    assert "signature is not team's" in refusal(release("3", 2, key="stranger"))
    assert "'stranger' is not among" in refusal(release("3", 2, key="stranger", signer="stranger"))


def test_unsigned_is_accepted_only_from_a_path_and_only_if_allowed(refusal, release, site, configure):
    manifest, allowed = edited(release("3", 2), signature=None), "hot_swap.allow_unsigned_local=true"
    assert "allow_unsigned_local" in refusal(manifest)
    assert "one from a URL must be" in refusal(f"{site}/v3/manifest.json", allowed)
    with de.Engine(configure(*TRUST, allowed)) as engine:
        assert engine.hot_swap(manifest) == ["poet"]


def test_no_way_leads_back_to_an_older_version(refusal, release):
    assert "older than the active version, 2" in refusal(release("1.99", 2))
    assert "that version is active, with other adapters" in refusal(release("2.0", 2))
    assert "the active bundle is styles" in refusal(release("7", 2, bundle="retired"))


def test_files_that_are_missing_unlisted_too_large_or_outside_are_refused(refusal, release, site):
    allowed = "hot_swap.allow_unsigned_local=true"
    config, weights = json.loads(release("3", 2).read_text())["artifacts"]
    for artifacts, problem in (
        ([config], "lacks the file adapter_model.safetensors"),
        ([weights], "belongs to no adapter"),
        ([config | {"path": "../v2/poet/adapter_config.json"}], "outside"),
    ):
        assert problem in refusal(edited(release("3", 2), signature=None, artifacts=artifacts), allowed)
    (release("3", 2).parent / weights["path"]).write_bytes(bytes(200_000))
    assert "hot_swap.max_bytes" in refusal(f"{site}/v3/manifest.json", "hot_swap.max_bytes=100000")
    assert "404" in refusal(f"{site}/v4/manifest.json")


def test_a_manifest_signed_by_webcrypto_verifies():
    """Node.js made it, with `crypto.subtle` and keys sorted as JavaScript sorts them."""
    tiny.write_json(key := Path("node.jwk"), WEBCRYPTO["key"])
    assert is_signed_by(WEBCRYPTO["manifest"], read_public_key(key))
    assert not is_signed_by(WEBCRYPTO["manifest"] | {"version": "2"}, read_public_key(key))


def test_keys_are_private_and_never_overwritten_or_mixed_up(doppler, release, configure):
    assert Path("team.private.jwk").stat().st_mode & 0o077 == 0
    status, _, error = doppler("keygen", "team")
    assert (status, "never overwritten" in error) == (2, True)
    with pytest.raises(de.InputError, match="must be a public key"):
        de.Engine(configure(*TRUST, "hot_swap.trusted_signers.0.public_key=team.private.jwk"))


def test_hot_swap_needs_its_section_and_a_run_refuses_it(configure):
    with de.Engine(configure()) as engine, pytest.raises(de.ConfigError, match="hot_swap=signed"):
        engine.hot_swap("manifest.json")
    with pytest.raises(de.ConfigError, match="hot_swap: is for an Engine"):
        de.run(configure("hot_swap=signed"))
