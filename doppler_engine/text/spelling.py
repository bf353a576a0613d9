"""Single tokens as bytes, which differ even where the tokens are parts of a character and have no text."""

from llguidance import LLTokenizer

from doppler_engine.text.tokenizer import Tokenizer


class Spelling:
    """Making one takes some tenths of a second. After that it neither waits nor grows by more than the vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._known = _parts_of_characters(tokenizer)

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            [text] = self.tokenizer.texts([token])
            self._known[token] = text.encode()
        return self._known[token]

    def name_of(self, token: int) -> str:
        """Its text, or as OpenAI writes a part of a character."""
        spelt = self.bytes_of(token)
        return spelt.decode() if _is_whole(spelt) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def _parts_of_characters(tokenizer: Tokenizer) -> dict[int, bytes]:
    try:
        pieces = LLTokenizer(tokenizer.definition, eos_token=0)  # it insists on one, which is of no account here
    except ValueError:
        return {}  # neither byte-level nor with byte fallback, so its tokens are whole characters
    spellings = {token: pieces.decode_bytes([token]) for token in range(pieces.vocab_size)}
    # llguidance keeps the byte 0xff as its mark for special tokens, and spells it as nothing.
    spellings |= {
        token: b"\xff" for token, spelt in spellings.items() if not spelt and tokenizer.decode([token]) == "\ufffd"
    }
    return {token: spelt for token, spelt in spellings.items() if not _is_whole(spelt)}


def _is_whole(spelt: bytes) -> bool:
    return spelt.decode(errors="ignore").encode() == spelt
