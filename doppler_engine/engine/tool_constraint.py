"""The completion whose tool calls are drawn under a grammar."""

import json
from dataclasses import dataclass
from functools import lru_cache

from doppler_engine.arrays import Words, all_bits
from doppler_engine.config.root import decided
from doppler_engine.engine.outputs import Completion
from doppler_engine.engine.request import Request
from doppler_engine.engine.results import FinishReason
from doppler_engine.loading.model import ResolvedModel
from doppler_engine.text.chat import TAG
from doppler_engine.text.forms import InvalidOutputError
from doppler_engine.text.grammar import Grammar, Matcher, Vocabulary, vocabulary_of
from doppler_engine.text.reasoning import ReasoningFormat, formats
from doppler_engine.text.tokenizer import Tokenizer
from doppler_engine.text.tool_calls import Parsed, tool_formats
from doppler_engine.text.tool_form import ToolCallForm


@dataclass(frozen=True)
class ToolGrammars:
    calls: Grammar  # from where a call may begin or, if one is required, from the end of a thought
    first: Grammar | None  # only if one is required: from the output's start, where a thought may open instead

    def completion(self, model: ResolvedModel, request: Request) -> Completion:
        return ToolCallCompletion(model, request, self)


def grammars_of(model: ResolvedModel, schemas: str, is_parallel: bool, is_required: bool) -> ToolGrammars:
    """`schemas` is JSON, so that the records and requests that offer the same tools share their grammars."""
    sampling = model.sampling
    vocabulary = vocabulary_of(model.tokenizer, model.spec.vocabulary, decided(sampling.stop_token_ids))
    thought = formats()[sampling.reasoning_format].start if sampling.reasoning_format else None
    return _compiled((model.tokenizer, vocabulary), sampling.tool_format, thought, schemas, is_parallel, is_required)


@lru_cache(maxsize=8)
def _compiled(
    tokens: tuple[Tokenizer, Vocabulary],
    name: str,
    thought: str | None,
    schemas: str,
    is_parallel: bool,
    is_required: bool,
) -> ToolGrammars:
    form = tool_formats()[name]

    def grammar(lead: str, instead: str | None) -> Grammar:
        calls = ToolCallForm(form, json.loads(schemas), tokens, is_parallel=is_parallel, lead=lead, instead=instead)
        return Grammar(calls, tokens[1])

    if not is_required:
        return ToolGrammars(grammar("", None), None)
    return ToolGrammars(grammar(form.leads.get("header", ""), None), grammar(form.leads.get("opening", ""), thought))


class ToolCallCompletion(Completion):
    """The model thinks freely. A required call follows at once; any other is constrained from its marker on."""

    def __init__(self, model: ResolvedModel, request: Request, grammars: ToolGrammars) -> None:
        self._grammars = grammars
        super().__init__(model, request)
        self._tokenizer = model.tokenizer
        self._parser = self._new_parser()  # the stop filter holds text back from `message`
        self._free = grammars.calls.vocabulary.all_but_stops if grammars.first else all_bits(model.spec.vocabulary)
        self._matcher = Matcher(grammars.first) if grammars.first and not self._parser.is_reasoning else None
        self._error: str | None = None
        self.sequence.foresee = self._foresee
        self._set_mask()

    def _closing(self, form: ReasoningFormat) -> str:
        """The usual one may go on to open an answer, in which no call can stand."""
        tools = self.request.prompt.tools
        return form.end if self._grammars.first and tools and tools.format.leads else form.closing

    def _foresee(self, tokens: list[int]) -> list[Words]:
        if not self._matcher:
            return [self._free] * len(tokens)  # a guess, which fails only where the calls begin
        assert self.sequence.mask is not None
        return self._matcher.masks_along(tokens, self.sequence.mask)

    def _set_mask(self) -> None:
        if not (self._limit and self._limit.is_forcing):
            self.sequence.mask = self._matcher.mask() if self._matcher else self._free

    def _take(self, token: int, piece: str) -> FinishReason | None:
        if reason := super()._take(token, piece):
            return reason
        self._parser.push(piece)
        if self._parser.is_reasoning or (self._limit and self._limit.is_forcing):
            self._matcher = None
        elif self._matcher:
            self._matcher.push(token)
        elif self._grammars.first or self._parser.call_text:
            self._matcher = Matcher(self._grammars.calls)
            for begun in self._tokens_of(self._parser.call_text):
                self._matcher.push(begun)
        if self._matcher and self._matcher.is_finished:
            return "stop"
        try:
            self._set_mask()
        except InvalidOutputError as error:
            self._error = str(error)
            return "invalid"
        return None

    def _tokens_of(self, text: str) -> list[int]:
        """A marker need not begin where a token does. Some tokenizers put a space before a text on its own."""
        tokens = []
        for part in filter(None, TAG.split(text)):
            own = self._tokenizer.token_id(part) if TAG.fullmatch(part) else None
            tokens += self._grammars.calls.vocabulary.tokens.greedy_tokenize(part) if own is None else [own]
        return tokens

    def _calls(self) -> Parsed:
        """The grammar is not taken on trust, and a limit or a stop text may have cut the calls short."""
        parsed, text = super()._calls(), self.message.call_text
        if not text:
            return Parsed([], "", self._error or "no tool was called") if self._grammars.first else parsed
        try:
            self._grammars.calls.form.value_of(text)
        except InvalidOutputError as error:
            return Parsed([], text, self._error or str(error))
        return parsed
