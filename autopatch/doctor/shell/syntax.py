"""Parses bash. Redirections are read and left out, as they give a command no argument."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NoReturn

from autopatch.doctor.shell.text import Place, ScriptError, Text, plain, unknown


@dataclass
class Part:
    """Is a piece of a word. ``kind`` is "text", "parameter", "arithmetic" or "command"."""

    kind: str
    source: Text
    is_quoted: bool = False
    name: str = ""  # of a parameter, after any "#" or "!"
    index: Word | None = None
    operator: str = ""
    operand: Word = field(default_factory=list)
    body: list[Node] = field(default_factory=list)


Word = list[Part]


@dataclass
class Assignment:
    name: str
    values: list[Word]
    is_array: bool
    appends: bool
    index: Word | None


@dataclass
class Node:
    """Is a command. ``kind`` is "simple", "pipe", "function", or bash's own word, such as "if", "&&" or "[["."""

    kind: str
    place: Place
    words: list[Word] = field(default_factory=list)
    blocks: list[list[Node]] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    name: str = ""
    document: Word = field(default_factory=list)  # its here-document


DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_END = r"(?=[\s;&|()<>]|\Z)"
_CLOSERS = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;|;&|`|\Z"
_BLANKS = r"(?:[ \t]|\\\n|\\\Z)*(?:#.*)?"
# Examples leave these for the user to fill in. To bash they are syntax errors.
_PLACEHOLDER = r"<[^\s<>(&][^<>\n]*>(?=/\S|[ \t]*(?:[\n#\\]|\Z))"


def parse(source: Text) -> list[Node]:
    parser = _Parser(source)
    nodes = parser.block()
    parser.expect(r"\Z", "a command")
    return nodes


class _Parser:
    def __init__(self, source: Text) -> None:
        self._source = tuple(char for char in source if char.text)
        self._text = "".join("\0" if char.doubt else char.text for char in self._source)
        self._at = 0
        self._documents: list[tuple[Node, Word]] = []  # here-documents that begin after this line, by their end marks
        self._backquote = ""  # "`" between a pair of them

    def block(self) -> list[Node]:
        nodes = []
        while not self._skip_lines()._sees(_CLOSERS if self._backquote else _CLOSERS.replace("|`", "")):
            node = self._pipeline()
            while operator := self._skip()._take(r"&&|\|\|"):
                node = Node(operator[0], node.place, blocks=[[node], [self._skip_lines()._pipeline()]])
            nodes.append(node)
            self._take(r";(?![;&])|&")
        return nodes

    def expect(self, pattern: str, what: str = "") -> re.Match[str]:
        return self._take(pattern) or self._fail(what or f'"{pattern}"'.replace("\\", ""))

    def _pipeline(self) -> Node:
        place = self._place()
        if self._take(r"!(?=\s)"):
            return Node("!", place, blocks=[[self._skip()._pipeline()]])
        stages = [[self._command()]]
        while self._skip()._take(r"\|(?!\|)&?"):
            stages.append([self._skip_lines()._command()])
        return Node("pipe", place, blocks=stages) if stages[1:] else stages[0][0]

    def _command(self) -> Node:
        place = self._place()
        if name := self._take(r"function[ \t]+([\w.:-]+)(?:[ \t]*\(\))?|([\w.:-]+)[ \t]*\([ \t]*\)"):
            return Node("function", place, name=name[1] or name[2], blocks=[[self._skip_lines()._command()]])
        if not (opener := self._take(rf"(?:if|while|until|for|case|\{{|\[\[){_END}|\(\(?")):
            return self._simple(Node("simple", place))
        node = Node(opener[0], place)
        if node.kind in ("{", "("):
            node.blocks = [self._block_until(r"\}" if node.kind == "{" else r"\)")]
        elif node.kind == "((":
            node.words = [self._arithmetic()]
        elif node.kind == "[[":
            while not self._skip_lines()._take(rf"\]\]{_END}"):
                node.words.append(self._literal(r"&&|\|\||[()<>|]") or self._needed_word('"]]"'))
        elif node.kind == "if":
            self._if(node)
        elif node.kind == "case":
            self._case(node)
        else:
            self._loop(node)
        while self._skip()._redirection(node):
            pass
        return node

    def _if(self, node: Node) -> None:
        """Its blocks are each condition and its branch in turn, and then any ``else``."""
        while not node.blocks or self._take("elif"):
            node.blocks += [self._block_until("then"), self.block()]
        if self._take("else"):
            node.blocks.append(self.block())
        self.expect("fi")

    def _case(self, node: Node) -> None:
        """Its one block has a node for each choice, with the patterns as words."""
        node.words, node.blocks = [self._skip()._needed_word("a word")], [[]]
        self._skip_lines().expect("in")
        while not self._skip_lines()._take(f"esac{_END}"):
            choice = Node("choice", self._place())
            while (not choice.words and self._take(r"\(?")) or self._skip()._take(r"\|"):
                choice.words.append(self._skip()._needed_word('"esac"'))
            self.expect(r"\)")
            choice.blocks = [self.block()]
            self._take(r";;&?|;&")
            node.blocks[0].append(choice)

    def _loop(self, node: Node) -> None:
        if node.kind != "for":
            node.blocks = [self._block_until("do"), self._block_until("done")]
            return
        if self._skip()._take(r"\(\("):
            node.kind, node.words = "for ((", [self._arithmetic()]
        else:
            node.name = self.expect(r"\w+", "a name")[0]
            if not self._skip_lines()._take(f"in{_END}"):
                node.words = [[Part("parameter", self._source[self._at - 1 : self._at], True, "@")]]
            else:
                node.words = list(iter(lambda: self._skip()._word(), []))
        self._skip()._take(";")
        self._skip_lines().expect("do")
        node.blocks = [self._block_until("done")]

    def _block_until(self, closer: str) -> list[Node]:
        nodes = self.block()
        self.expect(closer)
        return nodes

    def _simple(self, node: Node) -> Node:
        start = self._at
        while True:
            may_assign = not node.words or plain(node.words[0][0].source) in DECLARATIONS
            if self._skip()._redirection(node):
                continue
            if may_assign and self._sees(r"[A-Za-z_]\w*(?:\[[^\]\n]*\])?\+?="):
                node.assignments.append(self._assignment())
            elif word := self._word():
                node.words.append(word)
            else:
                return node if self._at > start else self._fail("a command")

    def _assignment(self) -> Assignment:
        name, index = self.expect(r"\w+")[0], self._index()
        appends = self.expect(r"\+?=")[0] == "+="
        if not self._take(r"\("):
            return Assignment(name, [self._word()], False, appends, index)
        values = []
        while not self._skip_lines()._take(r"\)"):
            values.append(self._needed_word('")"'))
        return Assignment(name, values, True, appends, index)

    def _index(self) -> Word | None:
        if not self._take(r"\["):
            return None
        index = self._parts(r"\]", is_quoted=True)
        self.expect(r"\]")
        return index

    def _redirection(self, node: Node) -> bool:
        if self._sees(_PLACEHOLDER) or not (operator := self._take(r"\d*(?:<<<|<<-?|&>>?|[<>]&|>[>|]?|<>?)(?!\()")):
            return False
        target = self._skip()._needed_word("a file name")
        if operator[0].lstrip("0123456789") in ("<<", "<<-"):
            self._documents.append((node, target))
        return True

    def _needed_word(self, what: str) -> Word:
        return self._word() or self._fail(what)

    def _word(self) -> Word:
        word: Word = []
        while True:
            place = self._place()
            if blank := self._take(_PLACEHOLDER):
                word.append(Part("text", unknown(place, blank[0], "is a placeholder, to be filled in")))
            elif self._take(r"[<>]\("):
                self._block_until(r"\)")
                word.append(Part("text", unknown(place, "<(...)", "is a pipe")))
            elif parts := self._parts(rf"[\s;&|()<>{self._backquote}]", is_quoted=False):
                word += parts
            else:
                return word

    def _parts(self, end: str, *, is_quoted: bool, is_document: bool = False) -> Word:
        """Reads the parts of a word, up to a character that matches ``end``."""
        parts: Word = []
        while not self._sees(rf"{end}|\\?\Z"):
            start = self._at
            if self._take(r"\\\n"):
                continue
            if self._take(r"\\[$`\\]" if is_document else r'\\[$`"\\]' if is_quoted else r"\\."):
                parts.append(Part("text", self._source[start + 1 : self._at], True))
            elif not is_quoted and self._take("'"):
                self.expect("[^']*'", "the end of this quote")
                parts.append(Part("text", self._source[start + 1 : self._at - 1], True))
            elif not is_document and self._take('"'):
                parts += self._parts('"', is_quoted=True) or [Part("text", (), True)]
                if not self._take('"'):
                    self._at = start
                    self._fail("the end of this quote")
            elif not is_quoted and (odd := self._take(r"\$'(?:\\.|[^'\\])*'|\{[^\s{}$]*(?:,|\.\.)[^\s{}]*\}")):
                parts.append(Part("text", unknown(self._source[start].place, odd[0], "is not expanded here")))
            elif part := self._expansion():
                part.source, part.is_quoted = self._source[start : self._at], is_quoted
                parts.append(part)
            else:
                self.expect(r"(?s)[\w./,:=+-]+|.")
                parts.append(Part("text", self._source[start : self._at], is_quoted))
        return parts

    def _expansion(self) -> Part | None:
        if self._take(r"\$\(\("):
            return Part("arithmetic", (), operand=self._arithmetic())
        if opener := self._take(r"\$\(|`"):
            outer, self._backquote = self._backquote, "`" * (opener[0] == "`")
            body = self._block_until(self._backquote or r"\)")
            self._backquote = outer
            return Part("command", (), body=body)
        if name := self._take(r"\$([A-Za-z_]\w*|[\d@*#?$!-])"):
            return Part("parameter", (), name=name[1])
        if not (name := self._take(r"\$\{([#!]?(?:\w+|[@*])|[#?$!-]?)")):
            return None
        index, operator = self._index(), self.expect(r":?[-=+?]|##?|%%?|[^\w}$]?")[0]
        part = Part("parameter", (), False, name[1], index, operator, self._parts(r"\}", is_quoted=False))
        self.expect(r"\}")
        return part

    def _arithmetic(self) -> Word:
        """Reads what is between ``((`` and its ``))``."""
        word, depth = [], 0
        while True:
            word += self._parts(r"[()]", is_quoted=True)
            if not depth and self._take(r"\)\)"):
                return word
            word += self._literal(r"[()]" if depth else r"\(") or self._fail('"))"')
            depth += 1 if self._text[self._at - 1] == "(" else -1

    def _literal(self, pattern: str) -> Word:
        found = self._take(pattern)
        return [Part("text", self._source[found.start() : found.end()])] if found else []

    def _skip(self) -> _Parser:
        self._take(_BLANKS)
        return self

    def _skip_lines(self) -> _Parser:
        while self._skip()._take("\n"):
            while self._documents:
                self._document(*self._documents.pop(0))
        return self

    def _document(self, node: Node, mark: Word) -> None:
        last = re.escape("".join(plain(part.source) for part in mark))
        body = self._source[slice(*self.expect(rf"(?ms)(.*?)(?:^\t*{last}$|\Z)").span(1))]
        node.document = [Part("text", body, True)]
        if body and not any(part.is_quoted for part in mark):
            node.document = _Parser(body)._parts(r"\Z", is_quoted=True, is_document=True)

    def _sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._text, self._at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._sees(pattern):
            self._at = found.end()
        return found

    def _place(self) -> Place:
        return self._source[min(self._at, len(self._source) - 1)].place

    def _fail(self, wanted: str) -> NoReturn:
        found = plain(self._source[self._at : self._at + 30]).partition("\n")[0]
        found = repr(found) if found else "the end of the " + ("line" if self._at < len(self._text) else "file")
        raise ScriptError(f"{self._place()}: expected {wanted}, and found {found}.")
