"""Constrained decoding: masks of the tokens that a grammar allows next, with a bit for each row of the head."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from doppler_engine.arrays import Words, ceil_div
from doppler_engine.errors import InputError, refuse
from doppler_engine.text.forms import Form, InvalidOutputError, gist
from doppler_engine.text.tokenizer import Tokenizer

# Room in the parser for each property, since any optional one may come next.
_ROW_ITEMS, _STEP_ITEMS = 8, 200
_JSON_SPACE = b" \t\n\r"


class Vocabulary:
    """A model's tokens as bytes. Rows that only pad its head are in no mask."""

    def __init__(self, tokenizer: Tokenizer, head_rows: int, stop_token_ids: tuple[int, ...]) -> None:
        if not stop_token_ids:
            raise refuse("sampling.stop_token_ids", "is empty, but a constrained output needs a token to end with")
        try:
            # llguidance 1.6, the last with wheels for glibc 2.28, knows one stop token. It stands for them all.
            self.tokens = LLTokenizer(tokenizer.definition, eos_token=max(stop_token_ids))
        except ValueError as error:
            problem = "a grammar needs a byte-level or SentencePiece tokenizer that has the stop tokens"
            raise refuse("model.tokenizer", f"{problem} ({gist(str(error))})") from error
        special = set(filter(self.tokens.is_special_token, range(self.tokens.vocab_size)))
        if ordinary := sorted(set(stop_token_ids) - special):
            problem = f"token {ordinary[0]} is ordinary text, so it could end an output half-way; name special tokens"
            raise refuse("sampling.stop_token_ids", problem)
        self.nul, self.space = (self.tokens.tokenize_bytes(text) for text in (b"\0", b" "))
        self.special_texts = [tokenizer.decode([token]) for token in special]
        self._words = ceil_div(head_rows, 32)
        self._real = self.mask_of(range(min(head_rows, self.tokens.vocab_size)))
        self.stop_token_ids = stop_token_ids
        self.stops = self._real & self.mask_of(stop_token_ids)
        self.all_but_stops = self._real & ~self.stops

    @cached_property
    def by_last_spaces(self) -> dict[tuple[int, bool], list[int]]:
        """Tokens by the length of the white space that they end in, and by whether that is all of them."""
        groups = defaultdict(list)
        for token in range(min(32 * self._words, self.tokens.vocab_size)):
            if (ending := self.last_spaces(token))[0]:
                groups[ending].append(token)
        return dict(groups)

    def last_spaces(self, token: int) -> tuple[int, bool]:
        text = self.tokens.decode_bytes([token])
        return len(text) - len(rest := text.rstrip(_JSON_SPACE)), not rest

    def mask_of(self, token_ids: Iterable[int]) -> Words:
        bits = np.zeros(32 * self._words, bool)
        bits[list(token_ids)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def fitted(self, bitmask: bytes) -> Words:
        """Resizes a mask over the tokenizer's vocabulary, which may be narrower or wider than the head."""
        size = 4 * self._words
        return np.frombuffer(bitmask[:size].ljust(size, b"\0"), np.uint32) & self._real


# Building one takes some tenths of a second, and the jobs of a sweep nearly always have the same one.
vocabulary_of = lru_cache(maxsize=1)(Vocabulary)


class Grammar:
    """A form, compiled for a vocabulary."""

    def __init__(self, form: Form, vocabulary: Vocabulary) -> None:
        self.form = form
        self.vocabulary = vocabulary
        # Where the text is fixed, llguidance allows only the tokenizer's own spelling of it, which a model knows best.
        # That spelling could be a special token, which the grammar would then reject.
        unescaped = form.lark.replace("\\", "")
        spells_special = any(text in unescaped for text in vocabulary.special_texts if text)
        source = ('%llguidance {"no_forcing": true}\n' if spells_special else "") + form.lark
        # Verbose errors hold timings, and an error can become part of a result.
        stock = LLParserLimits()
        limits = LLParserLimits(
            max_items_in_row=stock.max_items_in_row + _ROW_ITEMS * form.breadth,
            step_max_items=stock.step_max_items + _STEP_ITEMS * form.breadth,
            verbose_errors=False,
        )
        self.start = LLMatcher(vocabulary.tokens, source, log_level=0, limits=limits)
        try:
            Matcher(self).mask()
        except InvalidOutputError as error:
            raise InputError(f"cannot be enforced: {error}") from error


class Matcher:
    """One output's position in a grammar. It shares no state, so llguidance's limits apply alike in any batch."""

    def __init__(self, grammar: Grammar) -> None:
        self._vocabulary = grammar.vocabulary
        self._matcher = grammar.start.deep_copy()
        self._most_spaces = grammar.form.json_whitespace
        self._spaces = 0  # at the end of the text

    def push(self, token: int) -> None:
        ends = token in self._vocabulary.stop_token_ids and self._matcher.is_accepting()
        self._matcher.consume_token(self._vocabulary.tokens.eos_token if ends else token)
        spaces, is_blank = self._vocabulary.last_spaces(token)
        self._spaces = spaces + self._spaces * is_blank

    def masks_along(self, tokens: list[int], mask: Words) -> list[Words]:
        """The mask after each of some drafted tokens, for as long as they are allowed and the text goes on."""
        fork, masks = copy(self), [mask]
        fork._matcher = self._matcher.deep_copy()
        with suppress(InvalidOutputError):
            for token in tokens:
                if not masks[-1][token // 32] >> token % 32 & 1:
                    break
                fork.push(token)
                if fork.is_finished:
                    break
                masks.append(fork.mask())
        return masks[1:]

    @property
    def is_finished(self) -> bool:
        """Whether the text is complete and nothing could be added to it."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def mask(self) -> Words:
        """The tokens allowed next. Stop tokens are among them only where the text is complete."""
        mask = self._vocabulary.fitted(self._matcher.compute_bitmask())
        # In a state of error llguidance raises nothing, and allows the stop tokens.
        if (error := self._matcher.get_error()) and not error.startswith("NoExtension"):
            raise InvalidOutputError(f"the grammar gave up: {gist(error)}")
        if self._most_spaces and not error:
            for token in self._dead_ends(mask):
                mask[token // 32] &= ~np.uint32(1 << token % 32)
        if error or not mask.any():
            raise InvalidOutputError("no token leads to a text that fits")
        return mask | self._vocabulary.stops if self._matcher.is_accepting() else mask

    def _dead_ends(self, mask: Words) -> list[int]:
        """The tokens that end in one space too many for a `JsonForm`, whose grammar then allows only a NUL."""
        vocabulary, too_many = self._vocabulary, self._most_spaces + 1

        def allows(*tokens: int) -> bool:
            return self._matcher.validate_tokens(list(tokens)) == len(tokens)

        if vocabulary.nul and allows(*vocabulary.nul):  # free text
            return []
        endings = ((too_many, False), (too_many - self._spaces, True))
        return [
            token
            for ending in endings
            for token in vocabulary.by_last_spaces.get(ending, ())
            if mask[token // 32] >> token % 32 & 1
            and allows(token, *vocabulary.nul)
            and not allows(token, *vocabulary.space)
        ]
