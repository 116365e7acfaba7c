"""A source file, or a range of its lines, as one piece."""

import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher

from headlong.editing.briefs import Brief
from headlong.editing.code_answers import check_whole, code_of
from headlong.editing.piece import Piece, Revision, UnusableError
from headlong.editing.stand_ins import StandIns, fresh_names
from headlong.editing.words import LINE_END, split_lines


def source_piece(
    text: str, span: tuple[int, int], language: str, brief: Brief, stand_ins: StandIns
) -> Piece | None:
    """Without the blank lines around it, and without the last line's end."""
    start, end = span
    lines = split_lines(text[start:end])
    filled = [at for at, line in enumerate(lines) if line.strip()]
    if not filled:
        return None
    start += sum(map(len, lines[: filled[0]]))
    lines = lines[filled[0] : filled[-1] + 1]
    lines[-1] = lines[-1].rstrip("\r\n")
    margin = _margin(lines)
    bare = "\n".join(line.rstrip("\r\n").removeprefix(margin) for line in lines)

    names = fresh_names(bare)
    hidden = {
        word: next(names) for word in dict.fromkeys(bare.split()) if not stand_ins.can_write(word)
    }
    shown = re.sub(r"\S+", lambda found: hidden.get(found[0], found[0]), bare)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", shown))])
    asked = f"{brief.instruction} Reply with the whole file.\n\n{fence}{language}\n{shown}\n{fence}"
    usual_end = Counter(LINE_END.findall(text) or "\n").most_common(1)[0][0]
    source = _SourceCode(lines, margin, usual_end, shown, hidden, language, brief)
    return Piece(start, start + sum(map(len, lines)), shown, asked.lstrip(), source.rewrite)


@dataclass(frozen=True)
class _SourceCode:
    lines: list[str]
    # The indentation that all lines have, and that the model does not see.
    margin: str
    line_end: str
    shown: str
    # The names that stand for words which the tokenizer would damage.
    hidden: dict[str, str]
    language: str
    brief: Brief

    def rewrite(self, answer: str) -> Revision:
        lines = code_of(answer, self.shown)
        # A model may give a method back the indentation that it was shown without.
        margin = _margin(lines)
        code = "\n".join(line.removeprefix(margin) for line in lines)
        check_whole(code, self.shown, self.language, self.brief)
        words = {name: word for word, name in self.hidden.items()}
        if lost := words.keys() - set(re.findall(r"Z[0-9]+", code)):
            raise UnusableError(f"The answer has lost {words[min(lost)][:60]!r}.")
        old, new = self.shown.split("\n"), self._indented_alike(code.split("\n"))
        written: list[str] = []
        for tag, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
            if tag == "equal":
                written += self.lines[start:end]
                continue
            for line in new[new_start:new_end]:
                whole = re.sub(r"Z[0-9]+", lambda found: words.get(found[0], found[0]), line)
                written.append(whole and self.margin + whole)
        ended = (line if line.endswith(("\r", "\n")) else line + self.line_end for line in written)
        return Revision("".join(ended).rstrip("\r\n"))

    def _indented_alike(self, lines: list[str]) -> list[str]:
        """Models write spaces for tabs."""
        old = "".join(map(_indent, self.shown.split("\n")))
        indents = [_indent(line) for line in lines]
        if set(old) != {"\t"} or set("".join(indents)) != {" "}:
            return lines
        if re.search(r"\b(?:tabs?|spaces|indent\w*)\b", self.brief.instruction, re.IGNORECASE):
            return lines
        step = math.gcd(*map(len, indents))
        return [
            "\t" * (len(indent) // step) + line[len(indent) :]
            for indent, line in zip(indents, lines, strict=True)
        ]


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _margin(lines: list[str]) -> str:
    return os.path.commonprefix([_indent(line) for line in lines if line.strip()])  # noqa: RUF071
