"""Single tokens as bytes, which differ even where the tokens are parts of a character and have no text."""

from functools import cached_property

from llguidance import LLTokenizer

from doppler_engine.text.tokenizer import Tokenizer


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._known: dict[int, bytes] = {}

    @cached_property
    def _pieces(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer.definition, eos_token=0)  # it insists on one, which is of no account here

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            [text] = self.tokenizer.texts([token])
            # llguidance keeps the byte 0xff as its mark for special tokens, and spells it as nothing.
            self._known[token] = (self._pieces.decode_bytes([token]) or b"\xff") if "\ufffd" in text else text.encode()
        return self._known[token]

    def name_of(self, token: int) -> str:
        """Its text, or as OpenAI writes a part of a character."""
        spelt = self.bytes_of(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
