"""From a conversation to tokens, for prompts and for training.

A template is a program, and may leave out any text. To see what it kept, the conversation is rendered a second time,
with numbered marks in its texts. Marks are digits, so they outlast trimming, escaping and changes of case.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from doppler_engine.errors import InputError
from doppler_engine.text.chat import REASONING_KEYS, ROLES, TAG, ChatTemplate, Message, normalised
from doppler_engine.text.tokenizer import Tokenizer, shared_length
from doppler_engine.text.tool_calls import Json, ToolFormat

Marked = tuple[list[int], list[slice]]  # tokens, and those that count towards the loss

# Digits that no ordinary text has. The first two stand for one place each, and the third begins a numbered mark.
_MARK = "90817263544536271805"
_THOUGHT = "81726354453627180936"
_NUMBER = "71625344352617081937"
_NUMBERED = re.compile(_NUMBER + "([0-9]{8})")
_USUAL_KEYS = {"role", "content", "name", "weight", "tool_calls", "tool_call_id", *REASONING_KEYS}


class _Part(NamedTuple):
    message: int
    key: str


def is_continued(messages: Sequence[Message]) -> bool:
    """Whether the model goes on with the last message. One that calls a tool is complete."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


@dataclass(frozen=True)
class ChatEncoder:
    template: ChatTemplate
    tokenizer: Tokenizer
    date: str | None
    variables: Mapping[str, Any]

    def encode(self, text: str) -> list[int]:
        """The template writes the start token itself, if the model has one."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Json] = (), form: ToolFormat | None = None) -> str:
        """The text that the model continues. `form` writes earlier calls for a template that cannot."""
        is_open, messages = is_continued(messages), self._prepared(messages, form)
        chat = self._offering(tools, messages, opens_answer=not is_open) if tools else self
        return chat._continued(messages) if is_open else chat._asked(messages)

    def _prepared(self, messages: Sequence[Message], form: ToolFormat | None) -> list[Message]:
        if form and form.in_content and "tool_calls" not in self.template.source:
            return [form.with_calls_in_content(normalised(message)) for message in messages]
        return list(map(normalised, messages))

    def _offering(self, tools: Sequence[Json], messages: Sequence[Message], opens_answer: bool) -> "ChatEncoder":
        if "tools" in self.variables:
            raise InputError("`tools` are given twice, since they are among the chat template's variables too")
        marked = [
            {**tool, "function": {**tool["function"], "name": f"{_NUMBER}{number:08}"}}
            for number, tool in enumerate(tools)
        ]
        text = self.template.render(messages, self.date, {**self.variables, "tools": marked}, opens_answer=opens_answer)
        if lost := set(range(len(tools))) - set(map(int, _NUMBERED.findall(text))):
            raise InputError(f"the chat template drops tools[{min(lost)}]; give another in model.chat_template")
        return replace(self, variables={**self.variables, "tools": list(tools)})

    def _continued(self, messages: Sequence[Message]) -> str:
        # The space after the mark shows whether the template trims.
        text = self._answered(_with_content(messages, -1, messages[-1]["content"] + _MARK + " "))
        before, mark, after = text.rpartition(_MARK)
        if not mark:
            raise _dropped(messages, _Part(len(messages) - 1, "content"))
        return before if after.startswith(" ") else before.rstrip()

    def examples(
        self,
        messages: Sequence[Message],
        end_tokens: Collection[int],
        tools: Sequence[Json] = (),
        form: ToolFormat | None = None,
    ) -> list[Marked]:
        """Some templates rewrite a turn once another follows. Its answer then gets an example of its own."""
        messages, examples = self._prepared(messages, form), list[Marked]()
        turns = _trained_turns(messages)
        chat = self._offering(tools, messages[: turns[0]], opens_answer=True) if tools else self
        for turn in reversed(turns):
            tokens, targets = chat._example(messages[: turn + 1], end_tokens)
            if not examples or examples[-1][0][: len(tokens)] != tokens:
                examples.append((tokens, []))
            examples[-1][1].extend(targets)
        return examples[::-1]

    def _example(self, messages: Sequence[Message], end_tokens: Collection[int]) -> Marked:
        """Of the last answer alone. Where the template marks its target, that holds."""
        asked, answered = self._asked(messages[:-1]), self._answered(messages)
        if not self._follows(messages[:-1], asked, answered):
            answered = self._after_prompt(messages, asked)
        tokens, shared = self.encode(answered), shared_length(asked, answered)
        start = shared_length(self.encode(asked), tokens)  # a token that spans the join counts
        ends = [at + 1 for at in range(start, len(tokens)) if tokens[at] in end_tokens]
        spans = self.template.generation_spans(messages, self.date, self.variables, answered)
        if not (spans := [span for span in spans if span.stop > shared]):
            tokens = tokens[: max(ends, default=None)]
            return tokens, [slice(start, len(tokens))]
        targets = [self.tokenizer.tokens_of(answered, span) for span in spans]
        unmarked = _unmarked_texts(messages[-1], answered[shared:], "".join(answered[span] for span in spans))
        for part in [*unmarked, *["the end token"] * bool(ends and ends[0] > targets[-1].stop)]:
            self.template.warn_once(
                part,
                f"the chat template's `generation` tags leave {part} of messages[{len(messages) - 1}] out of the loss",
            )
        return tokens[: targets[-1].stop], targets

    def end_of_turn(self, end_tokens: Collection[int]) -> int | None:
        """The token with which the template closes an answer, unless one of `end_tokens` does that."""
        question = {"role": "user", "content": _NUMBER}
        answer = normalised({"role": "assistant", "reasoning": _THOUGHT, "content": _MARK})
        try:
            last, earlier = (self._render(each, False) for each in ([question, answer], [question, answer, question]))
        except InputError:  # a conversation that meets the same fault reports it
            return None
        tag = TAG.match(last.partition(_MARK)[2].lstrip())
        # In some formats one token closes every part of a message, and so would stop the model after its thought.
        if not tag or tag[0] in _between(last, _THOUGHT, _MARK):
            return None
        is_ended = any(token in end_tokens for token in self.encode(_between(earlier, _MARK, _NUMBER)))
        return None if is_ended else self.tokenizer.token_id(tag[0])

    def _render(self, messages: Sequence[Message], opens_answer: bool) -> str:
        return self.template.render(messages, self.date, self.variables, opens_answer=opens_answer)

    def _asked(self, messages: Sequence[Message]) -> str:
        """The conversation, and the opening of a new answer."""
        text, lost = self._checked(messages, opens_answer=True)
        if lost:
            raise _dropped(messages, lost[0])
        return text

    def _answered(self, messages: Sequence[Message]) -> str:
        """A conversation that ends in an answer, with all of that answer and all of its prompt."""
        (text, lost), last = self._checked(messages, opens_answer=False), len(messages) - 1
        if own := [part for part in lost if part.message == last]:
            if not last or not _is_plain(messages[-1]) or not TAG.search(messages[-1]["content"]):
                raise _dropped(messages, own[0])
            return self._as_written(messages, self._asked(messages[:-1]))
        if last and _is_plain(messages[-1]) and _reopens(text, messages[-1]["content"]):
            return self._as_written(messages, self._asked(messages[:-1]))
        return self._after_prompt(messages, self._asked(messages[:-1])) if lost else text

    def _follows(self, earlier: Sequence[Message], asked: str, answered: str) -> bool:
        """Whether `answered` has the prompt's messages as `asked` has them. The answer's opening may differ."""
        if answered.startswith(asked):
            return True
        closed = self._render(earlier, opens_answer=False)
        return answered.startswith(asked[: shared_length(asked, closed)].rstrip())

    def _after_prompt(self, messages: Sequence[Message], asked: str) -> str:
        """For a template that writes the prompt differently once it is answered: the two, joined after the question."""
        marked = _with_content(messages, -2, _marked_at_end(messages[-2]["content"], _MARK))
        _, found, opening = self._render(marked[:-1], opens_answer=True).rpartition(_MARK)
        *before, answer = self._render(marked, opens_answer=False).split(_MARK, 1)
        text = asked.removesuffix(opening) + answer
        if found and before and asked.endswith(opening) and self._follows(messages[:-1], asked, text):
            self.template.warn_once(
                "rewritten",
                f"the chat template rewrites what precedes messages[{len(messages) - 1}] once it is answered; "
                "the answer follows the prompt that generation renders instead",
            )
            return text
        if not _is_plain(messages[-1]):
            turn = len(messages) - 1
            raise InputError(f"the chat template rewrites what precedes messages[{turn}], so its answer is not found")
        return self._as_written(messages, asked)

    def _as_written(self, messages: Sequence[Message], asked: str) -> str:
        """The prompt, the last message as the model would have written it, and what the template ends it with."""
        content, turn = messages[-1]["content"], len(messages) - 1
        _, found, closing = self._render(_with_content(messages, -1, _MARK), opens_answer=False).rpartition(_MARK)
        if not found:
            raise _dropped(messages, _Part(turn, "content"))
        if tag := TAG.match(content.lstrip()):
            if asked.rstrip().endswith(_closing(tag[0])):
                raise InputError(
                    f"messages[{turn}] begins with {tag[0]}, but the chat template has already closed that part; "
                    "switch thinking on in task.chat_variables, or remove the reasoning"
                )
            if asked.rstrip().endswith(tag[0]):  # the prompt has opened the thought
                content = content.lstrip().removeprefix(tag[0])
                content = content.lstrip() if asked[-1].isspace() else content
        self.template.warn_once(
            "as written",
            f"the chat template would alter messages[{turn}] or what precedes it, as by cutting its thought or adding "
            "an empty one; it follows the prompt as it was written instead",
        )
        return f"{asked}{content}{closing}"

    def _checked(self, messages: Sequence[Message], opens_answer: bool) -> tuple[str, list[_Part]]:
        """The text, and the parts that it must have and lacks, in whole or in part."""
        text, marks = self._render(messages, opens_answer), _Marks()
        answer = None if opens_answer else len(messages) - 1
        marked = [marks.put(message, number, number == answer) for number, message in enumerate(messages)]
        try:
            lost = marks.missing(self._render(marked, opens_answer))
        except InputError:  # the template insists on certain texts, so only they can be looked for
            lost = [part for part in dict.fromkeys(marks.parts) if not _is_quoted(messages, part, text)]
        # Many formats have no place for words beside a call, and others take them for reasoning.
        asides = [
            part
            for part in lost
            if part.key == "content" and part.message != answer and messages[part.message].get("tool_calls")
        ]
        if asides:
            self.template.warn_once(
                "aside", f"the chat template drops the `content` beside the tool calls of messages[{asides[0].message}]"
            )
        self._warn_of_unread_keys(messages, opens_answer, text)
        return text, [part for part in lost if part not in asides]

    def _warn_of_unread_keys(self, messages: Sequence[Message], opens_answer: bool, text: str) -> None:
        for key in sorted({key for message in messages for key in message} - _USUAL_KEYS - self.template.warned):
            without = [{name: value for name, value in message.items() if name != key} for message in messages]
            try:
                is_read = self._render(without, opens_answer) != text
            except InputError:
                is_read = True
            if not is_read:
                number = next(number for number, message in enumerate(messages) if key in message)
                self.template.warn_once(key, f"`{key}` in messages[{number}] has no effect under this chat template")


class _Marks:
    def __init__(self) -> None:
        self.parts: list[_Part] = []  # by a mark's number

    def put(self, message: Message, number: int, is_answer: bool) -> Message:
        """Templates remove the reasoning of earlier answers by design, so those need only have a place."""
        marked, content = dict(message), _Part(number, "content")
        if message["content"].strip():
            is_earlier_answer = message["role"] == "assistant" and not is_answer
            marked["content"] = self._new(content) if is_earlier_answer else self._within(message["content"], content)
        if is_answer and isinstance(thought := message.get("reasoning_content"), str) and thought.strip():
            thought = self._within(thought, _Part(number, "reasoning_content"))
            marked |= {key: thought for key in REASONING_KEYS if key in message}
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, _Part(number, "tool_calls")) for call in message["tool_calls"]]
        return marked

    def missing(self, text: str) -> list[_Part]:
        found = set(map(int, _NUMBERED.findall(text)))
        return list(dict.fromkeys(part for number, part in enumerate(self.parts) if number not in found))

    def _new(self, part: _Part) -> str:
        self.parts.append(part)
        return f"{_NUMBER}{len(self.parts) - 1:08}"

    def _within(self, text: str, part: _Part) -> str:
        """One mark at the start of each stretch between tags, and one at the end."""
        pieces = TAG.split(text)
        for at in range(0, len(pieces), 2):
            if words := pieces[at].lstrip():
                pieces[at] = pieces[at].removesuffix(words) + self._new(part) + words
        return _marked_at_end("".join(pieces), self._new(part))

    def _call(self, call: Any, part: _Part) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return {**call, "function": self._call(call["function"], part)}
        is_named = isinstance(call, dict) and isinstance(call.get("name"), str)
        return {**call, "name": call["name"] + self._new(part)} if is_named else call


def _marked_at_end(text: str, mark: str) -> str:
    """After its last words. Templates look for the tags and the white space that follow those."""
    pieces = TAG.split(text)
    at = next((at for at in range(len(pieces) - 1, -1, -2) if pieces[at].strip()), -1)
    words = pieces[at].rstrip()
    pieces[at] = words + mark + pieces[at].removeprefix(words)
    return "".join(pieces)


def _between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]


def _with_content(messages: Sequence[Message], at: int, content: str) -> list[Message]:
    changed = list(messages)
    changed[at] = {**messages[at], "content": content}
    return changed


def _is_plain(message: Message) -> bool:
    return not message.get("tool_calls") and not message.get("reasoning_content")


def _is_quoted(messages: Sequence[Message], part: _Part, text: str) -> bool:
    given = messages[part.message][part.key]
    return not isinstance(given, str) or given.strip() in text


def _unmarked_texts(answer: Message, rendered: str, marked: str) -> list[str]:
    """Which of an answer's texts have words that were rendered, and not marked for training."""
    return [
        f"some of the `{key}`"
        for key in ("reasoning_content", "content")
        if any(
            words in rendered and words not in marked
            for words in map(str.strip, TAG.split(str(answer.get(key, "")))[::2])
        )
    ]


def _closing(tag: str) -> str:
    return f"{tag[0]}/{tag[1:]}"


def _reopens(text: str, content: str) -> bool:
    """Whether the template wrote an empty thought of its own before the one that the answer begins with."""
    tag = TAG.match(content := content.strip())
    return bool(tag and content in text and text.rpartition(content)[0].rstrip().endswith(_closing(tag[0])))


def _trained_turns(messages: Sequence[Message]) -> list[int]:
    for number, message in enumerate(messages):
        if message.get("weight") and message["role"] != "assistant":
            raise InputError(f"messages[{number}] has `weight` 1, but only an assistant's message can be trained on")
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0]
    if not turns or turns[0] == 0:
        raise InputError(
            "`messages` needs an assistant's message without `weight` 0, and another message before the first of those"
        )
    return turns


def _dropped(messages: Sequence[Message], part: _Part) -> InputError:
    role = messages[part.message]["role"]
    if part.key == "reasoning_content":
        cure = "write it into `content` as the model would"
    elif role == "developer":
        cure = "give it the role 'system'"
    elif role not in ROLES:
        cure = "the usual roles are system, user, assistant and tool"
    elif role == "system":
        cure = "join its text to the first system message, or to a user's"
    else:
        cure = "leave that out"
    return InputError(
        f"the chat template drops all or part of the `{part.key}` of messages[{part.message}], whose role is {role!r}; "
        f"{cure}, or give another template in model.chat_template"
    )
