"""From the WGSL that our kernels use to CUDA C++. Types are left to the C++ compiler and kernels/cuda/wgsl.cuh.

A kernel becomes one struct, with its bindings as members and its functions as methods, so their order cannot matter.
"""

import re
from collections.abc import Callable
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

# In a kernel of kernels/cuda/, what follows this line is C++: further methods of the struct.
NATIVE = "#pragma cuda\n"
# `>` stands alone, since it may close a type. Two of them in an expression are a shift.
_TOKEN = re.compile(
    r"0x[\da-f]+(?:p[-+]?\d+)?\w?|\d[\d.]*(?:e[-+]?\d+)?\w*|\w+|->|<<=?|&&|\|\||\+\+|--|[-+*/%&|^<>=!]=|\S"
)
_TEMPLATES = {"vec2", "vec3", "vec4", "array", "atomic", "bitcast"}
_SCALARS = {"bool", "u32", "i32", "f32", "u64", "f64"}
# From the loosest to the tightest. WGSL demands parentheses wherever C++ has another order.
_LEVELS = ["||", "&&", "|", "^", "&", "== != < > <= >=", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators.split()}
# C++ leaves these undefined for some operands, and WGSL does not.
_GUARDED = {"<<": "shift_left", ">>": "shift_right", "/": "quotient", "%": "remainder"}
_CPP_WORDS = {
    "and",
    "char",
    "double",
    "float",
    "int",
    "long",
    "not",
    "or",
    "short",
    "signed",
    "unsigned",
    "void",
    "xor",
}
_BUILTINS = {"workgroup_id": "blockIdx", "num_workgroups": "gridDim"}
# No kernel writes these, so they can be read while the kernel before is still running.
_FROM_THE_HOST = {"batch", "weights"}


class _Binding(NamedTuple):
    name: str
    type: str
    qualifier: str


class _Parser:
    """Expressions, types and statements. Each method consumes one, and returns it as C++."""

    def __init__(self, wgsl: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(re.sub("//.*", "", wgsl)))]
        self._types = _SCALARS | set(re.findall(r"^(?:struct|alias) (\w+)", wgsl, re.MULTILINE))
        self.renamed: dict[str, str] = {}  # the arrays that end a bound struct, which are members of their own

    @property
    def next(self) -> str:
        return self._tokens[-1]

    def take(self, *expected: str) -> str:
        if not self.next or (expected and self.next not in expected):
            raise SyntaxError(f"cannot translate the WGSL at: {' '.join(self._tokens[:-12:-1])}")
        return self._tokens.pop()

    def skip(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def name(self) -> str:
        return f"{name}_" if (name := self.take()) in _CPP_WORDS else name

    def listed(self, item: Callable[[], str], end: str) -> list[str]:
        items = []
        while not self.skip(end):
            items.append(item())
            if self.next != end:
                self.take(",")
        return items

    def type(self) -> str:
        if (name := self.name()) not in _TEMPLATES or not self.skip("<"):
            return name
        inner = self.type()
        size = f", {self.expression(_PRECEDENCE['+'])}" if self.skip(",") else ""
        self.take(">")
        return f"{'unsized' if name == 'array' and not size else name}<{inner}{size}>"

    def expression(self, loosest: int = 0) -> str:
        left = self._operand()
        while _PRECEDENCE.get(operator := self._operator(loosest), -1) >= loosest:
            self.take()
            left = _combined(left, operator, self.expression(_PRECEDENCE[operator] + 1))
        return left

    def _operator(self, loosest: int) -> str:
        if loosest <= _PRECEDENCE[">>"] and self.next == ">" and self._tokens[-2] in (">", ">="):
            self._tokens.append(self.take() + self.take())
        return self.next

    def _operand(self) -> str:
        if self.next in ("-", "!", "~", "&"):
            return f"({self.take()}{self._operand()})"
        value = self._primary()
        while self.next in (".", "["):
            if self.take() == "[":
                value += f"[{self.expression()}{self.take(']')}"
            elif re.fullmatch("[xyzw]{2,4}", field := self.name()):
                value = f"wgsl::swizzle<{', '.join(str('xyzw'.index(part)) for part in field)}>({value})"
            else:
                value = self.renamed.get(f"{value}.{field}", f"{value}.{field}")
        return value

    def _primary(self) -> str:
        if self.skip("("):
            return (self.expression(), self.take(")"))[0]
        if self.next[:1].isdigit():
            return _literal(self.take())
        if not (name := self.type())[0].isalpha():
            raise SyntaxError(f"cannot translate the WGSL at: {name} {self.next}")
        if not self.skip("("):
            return name
        if name in _TEMPLATES:  # without its parameters, which follow from the arguments
            name = f"wgsl::{name}_of"
        elif name in self._types or name.startswith(("vec2<", "vec3<", "vec4<", "array<")):
            name = f"wgsl::make<{name}>"
        return f"{name}({', '.join(self.listed(self.expression, ')'))})"

    def block(self) -> str:
        self.take("{")
        lines = []
        while not self.skip("}"):
            lines.append(self._statement())
        return "\n".join(["{", *lines, "}"])

    def _statement(self) -> str:
        if self.next == "{":
            return self.block()
        if self.skip("loop"):
            return f"for (;;) {self.block()}"
        if self.next in ("if", "while"):
            branch = f"{self.take()} ({self.expression()}) {self.block()}"
            return f"{branch} else {self._statement()}" if self.skip("else") else branch
        if self.skip("for"):
            self.take("(")
            return f"for ({self._simple(';')} {self._simple(';')} {self._simple(')')} {self.block()}"
        return (
            f"{self.take()} {self._simple(';')}" if self.next in ("return", "break", "continue") else self._simple(";")
        )

    def _simple(self, end: str) -> str:
        """A declaration, an assignment, a call or nothing, and the token that ends it."""
        if self.next == end:
            return self.take()
        if self.next in ("let", "var", "const"):
            return self.declaration("" if self.take() == "var" else "const ") + self.take(end)
        target = self.expression()
        if self.next in ("++", "--"):
            target += self.take()
        elif self.next.endswith("="):
            operator, value = self.take()[:-1], self.expression()
            target += f" = {_combined(target, operator, value) if operator else value}"
        return target + self.take(end)

    def declaration(self, qualifier: str) -> str:
        name, type = self.name(), self.type() if self.skip(":") else "auto"
        if not self.skip("="):
            return f"{type} {name}{{}}"
        if re.search(rf"(?<![.:])\b{name}\b", value := self.expression()):  # C++ would see the new one of that name
            return f"const auto {name}_outer = {value}; {qualifier}{type} {name} = {name}_outer"
        return f"{qualifier}{type} {name} = {value}"

    def attributes(self) -> dict[str, str]:
        found = {}
        while self.skip("@"):
            name = self.take()
            found[name] = self._primary() if self.next == "(" else ""
        return found


def _combined(left: str, operator: str, right: str) -> str:
    return f"wgsl::{_GUARDED[operator]}({left}, {right})" if operator in _GUARDED else f"({left} {operator} {right})"


def _literal(token: str) -> str:
    """A float is rounded as WGSL rounds it, through float64, and written exactly."""
    if token.endswith("lf"):
        return float(token[:-2]).hex()
    is_hex = token.startswith("0x")
    if not re.search("p" if is_hex else "[.ef]", token):
        return token.removesuffix("i")
    return f"{float(np.float32((float.fromhex if is_hex else float)(token.removesuffix('f')))).hex()}f"


class _Module:
    def __init__(self, wgsl: str) -> None:
        self._parser = parser = _Parser(wgsl)
        self._globals: dict[str, str] = {}
        self._last_fields: dict[str, tuple[str, str]] = {}
        self._builtins: dict[str, list[str]] = {}  # by struct, or by function: the values of its built-in fields
        self._bindings: list[_Binding] = []
        self._shared: set[str] = set()
        self._methods: list[str] = []
        self._threads = ""
        # A function may come before the binding that it reads.
        for name, struct in re.findall(r"var<storage, \w+> (\w+): (\w+);", wgsl):
            if tail := re.search(rf"struct {struct} {{[^}}]*?(\w+): array<[^,\n]*>,[^}}\n]*\s*}}", wgsl):
                parser.renamed[f"{name}.{tail[1]}"] = f"{name}_{tail[1]}"
        readers = {"struct": self._struct, "fn": self._function, "var": self._variable}
        while parser.next:
            self._threads = parser.attributes().get("workgroup_size", self._threads)
            if (kind := parser.take("const", "alias", *readers)) in readers:
                readers[kind]()
            elif kind == "const":
                name = parser.next
                self._globals[name] = f"static {parser.declaration('constexpr ')}{parser.take(';')}"
            else:
                name, _ = parser.name(), parser.take("=")
                self._globals[name] = f"using {name} = {parser.type()}{parser.take(';')}"

    def _fields(self, owner: str, end: str) -> list[str]:
        parser, values = self._parser, self._builtins.setdefault(owner, [])

        def field() -> str:
            builtin, name, _, type = parser.attributes().get("builtin"), parser.name(), parser.take(":"), parser.type()
            if builtin == "local_invocation_index":
                values.append("threadIdx.x")
            elif builtin:
                values.append("{{{0}.x, {0}.y, {0}.z}}".format(_BUILTINS[builtin]))
            elif self._builtins.get(type):
                values.append(f"{{{', '.join(self._builtins[type])}}}")
            self._last_fields[owner] = name, type
            return f"{type} {name}"

        return parser.listed(field, end)

    def _struct(self) -> None:
        name, _ = self._parser.name(), self._parser.take("{")
        self._globals[name] = f"struct {name} {{ {'; '.join(self._fields(name, '}'))}; }};"

    def _function(self) -> None:
        parser = self._parser
        name, _ = parser.name(), parser.take("(")
        parameters, result = self._fields(name, ")"), parser.type() if parser.skip("->") else "void"
        body = parser.block()
        if name != "await_inputs":
            self._methods.append(f"INLINE {result} {name}({', '.join(parameters)}) {body}")

    def _variable(self) -> None:
        parser = self._parser
        parser.take("<")
        space, name, _, type, _ = (
            parser.listed(parser.take, ">"),
            parser.name(),
            parser.take(":"),
            parser.type(),
            parser.take(";"),
        )
        if space == ["workgroup"]:
            self._globals[name] = f"static __shared__ {type} {name};"
            self._shared.add(name)
        else:
            self._bindings.append(_Binding(name, type, "const " * (space[1] == "read")))

    def _members(self) -> dict[str, str]:
        """Each member's declaration, with its value from the entry point's parameters."""
        members = {}
        for name, type, qualifier in self._bindings:
            start, size = f"{name}_start", f"{name}_bytes"
            if not type.startswith("unsized<"):
                members[f"{qualifier}{type}& {name}"] = f"*({qualifier}{type}*){start}"
                field, tail = self._last_fields.get(type, ("", ""))
                if not tail.startswith("unsized<"):
                    continue
                start = f"({qualifier}char*)&(({qualifier}{type}*){start})->{field}"
                name, type, size = f"{name}_{field}", tail, f"{size} - ({start} - {name}_start)"
            members[f"wgsl::view<{qualifier}{type.removeprefix('unsized<')} {name}"] = f"{{{start}, {size}}}"
        return members

    def source(self, native: str) -> str:
        # WGSL lets a declaration come after its use.
        words = {name: set(re.findall(r"\w+", text)) - {name} for name, text in self._globals.items()}
        mentions = {name: sorted(own & self._globals.keys() - self._shared) for name, own in words.items()}
        members, inputs = self._members(), [each for each in self._bindings if each.name not in _FROM_THE_HOST]
        views = [f"{name}.first += delay;" for name, type, _ in inputs if type.startswith("unsized<")]
        waits_late = "await_inputs()" in "".join([*self._methods, native])
        parameters = [
            f"{each.qualifier}char* __restrict__ {each.name}_start, u64 {each.name}_bytes" for each in self._bindings
        ]
        return "\n".join(
            [
                '#include "wgsl.cuh"',
                "namespace wgsl::kernel {",
                *(self._globals[name] for name in TopologicalSorter(mentions).static_order()),
                "struct Kernel {",
                *(f"{member};" for member in members),
                "u32 opaque_zero;",
                "INLINE void await_inputs() {",
                "const u32 delay = await_previous(opaque_zero);",
                *views,
                "allow_next(); }",
                *self._methods,
                native,
                "};",
                f'extern "C" __global__ void __launch_bounds__({self._threads}) entry({", ".join(parameters)}) {{',
                f"const u32 opaque_zero = {self._bindings[0].name}_bytes >> 62;",
                *["allow_next();", "const u32 delay = await_previous(opaque_zero);"] * (not waits_late),
                *(f"{each.name}_start += delay;" for each in inputs if not waits_late),
                f"Kernel{{{', '.join(members.values())}, opaque_zero}}.main({', '.join(self._builtins['main'])});",
                "}}\n",
            ]
        )


def translate(source: str) -> str:
    """Its entry point takes the address and the size in bytes of each binding."""
    wgsl, _, native = source.partition(NATIVE)
    return _Module(wgsl).source(native)
