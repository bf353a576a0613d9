"""ECDSA P-256 signatures of hot-swap manifests, as WebCrypto makes them, and keys as JWK."""

import base64
import json
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature, encode_dss_signature
from cryptography.hazmat.primitives.hashes import SHA256

from doppler_engine.errors import InputError
from doppler_engine.textfile import read_json_object

_NUMBER_BYTES = 32


def new_key() -> dict[str, str]:
    """A new private key as a JWK. Without its `d`, it is the public key."""
    private = ec.generate_private_key(ec.SECP256R1()).private_numbers()
    numbers = {"x": private.public_numbers.x, "y": private.public_numbers.y, "d": private.private_value}
    return {"kty": "EC", "crv": "P-256"} | {
        name: base64.urlsafe_b64encode(number.to_bytes(_NUMBER_BYTES)).decode().rstrip("=")
        for name, number in numbers.items()
    }


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    key = _read_key(path, "public")
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return key


def _read_key(path: Path, kind: str) -> ec.EllipticCurvePublicKey | ec.EllipticCurvePrivateKey:
    jwk = read_json_object(path)
    if ("d" in jwk) != (kind == "private"):
        raise InputError(f"{path} must be a {kind} key, and is not")
    try:
        if (jwk["kty"], jwk["crv"]) != ("EC", "P-256"):
            raise ValueError
        x, y, *secret = (int.from_bytes(base64.urlsafe_b64decode(jwk[name] + "==")) for name in "xyd" if name in jwk)
        public = ec.EllipticCurvePublicNumbers(x, y, ec.SECP256R1())
        return ec.EllipticCurvePrivateNumbers(secret[0], public).private_key() if secret else public.public_key()
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a P-256 key in JWK form") from error


def _signed_bytes(manifest: dict[str, Any]) -> bytes:
    def ordered(node: Any) -> Any:
        if isinstance(node, dict):  # JavaScript sorts by UTF-16 units
            return {key: ordered(node[key]) for key in sorted(node, key=lambda key: key.encode("utf-16-be"))}
        return list(map(ordered, node)) if isinstance(node, list) else node

    content = {key: value for key, value in manifest.items() if key != "signature"}
    return json.dumps(ordered(content), ensure_ascii=False, separators=(",", ":")).encode()


def signature_of(manifest: dict[str, Any], private_key: Path) -> str:
    key = _read_key(private_key, "private")
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    numbers = decode_dss_signature(key.sign(_signed_bytes(manifest), ec.ECDSA(SHA256())))
    return base64.b64encode(b"".join(number.to_bytes(_NUMBER_BYTES) for number in numbers)).decode()


def is_signed_by(manifest: dict[str, Any], key: ec.EllipticCurvePublicKey) -> bool:
    try:
        raw = base64.b64decode(manifest["signature"], validate=True)
        signature = encode_dss_signature(int.from_bytes(raw[:_NUMBER_BYTES]), int.from_bytes(raw[_NUMBER_BYTES:]))
        key.verify(signature, _signed_bytes(manifest), ec.ECDSA(SHA256()))
    except (InvalidSignature, ValueError):
        return False
    return len(raw) == 2 * _NUMBER_BYTES
