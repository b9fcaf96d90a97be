"""Makes a failing program smaller, for as long as it fails in the same way."""

import re
from dataclasses import replace

from fuzz.judging import InvalidProgram


def _renamed(program, index, old, new):
    def rename(texts):
        return [re.sub(rf"\b{old}\b", new, text) for text in texts]

    lines = program.lines[:index] + rename(program.lines[index + 1 :])
    return replace(program, lines=lines, results=list(dict.fromkeys(rename(program.results))))


def _without_dead_lines(program):
    kept, needed = [], set(program.results)
    for line in reversed(program.lines):
        if not (match := re.match(r"(t\d+) = ", line)) or match[1] in needed:
            kept.append(line)
            needed.update(re.findall(r"\bt\d+\b", line))
    return replace(program, lines=kept[::-1])


def _smaller(program):
    if program.differentiates:
        yield replace(program, differentiates=False)
    if len(program.results) > 1:
        yield from (replace(program, results=[name]) for name in program.results)
    for index, line in enumerate(program.lines):
        if match := re.match(r"(t\d+) = ", line):
            yield replace(program, lines=program.lines[: index + 1], results=[match[1]])
    yield _without_dead_lines(program)
    for index, line in reversed(list(enumerate(program.lines))):
        yield replace(program, lines=program.lines[:index] + program.lines[index + 1 :])
        if re.match(r"t\d+ = ", line):
            name, *operands = dict.fromkeys(re.findall(r"\b[it]\d+\b", line))
            yield from (_renamed(program, index, name, operand) for operand in operands)
    for name, arguments in program.used_inputs().items():
        for option in re.findall(r", (?:order=\[.*?\]|gap=\d|special=True)", arguments):
            yield replace(program, inputs=program.inputs | {name: arguments.replace(option, "")})


def shrink(program, found, fault):
    """The smallest program reached, and what `fault` says of it."""
    kind, tried = found.split(":")[0], {str(program)}
    while True:
        for candidate in _smaller(program):
            if str(candidate) in tried:
                continue
            tried.add(str(candidate))
            try:
                again = fault(candidate)
            except InvalidProgram:
                continue
            if again and again.split(":")[0] == kind:
                program, found = candidate, again
                break
        else:
            return program, found
