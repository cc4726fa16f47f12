"""An interpreter for NaiveCompGraph's language of scalar graphs.

    python examples/graph_script.py < FILE

FILE has three sections, each a count and that many lines: declarations, definitions and commands.

    2
    x P
    v V 1.0
    3
    y = x * v
    g = GRAD y
    slope = g AT v
    2
    EVAL slope 1 x 2.0
    SETCONSTANT v 10

The definitions build a real graph and a session evaluates it. `graph.operation` makes PRINT, ASSERT and the checks
in / and LOG part of a node, so they happen only when that node is needed.
"""

import math
import operator
import re
import sys

import gradkiln as gk
from gradkiln import graph


def show(value):
    return f"{value:.4f}" if value == value or math.copysign(1, value) > 0 else "-nan"


def printing(x, text):
    gk.debug.callback(lambda value: print(f"PRINT operator: {text} = {show(value.item())}"), x)
    return x


def asserting(x):
    gk.debug.check(x > 0, "Assertion failed")
    return x


def divide(a, b):
    gk.debug.check(b != 0, "Division by zero")
    return a / b


def logarithm(x):
    gk.debug.check(~(x <= 0), "LOG operator's input must be positive")
    return gk.log(x)


def fed(value, given):
    """A session refuses a missing feed at once; in this language it is an error only once it is reached."""
    gk.debug.check(given, "Placeholder missing")
    return value


def comparison(compare):
    return lambda a, b: compare(a, b).astype(gk.float32)


# From loosest to tightest: how many operands stand before and after the operator, and what it computes.
OPERATORS = {
    "COND": (0, 3, lambda condition, a, b: gk.where(condition > 0, a, b)),
    "PRINT": (0, 1, printing),
    "ASSERT": (0, 1, asserting),
    "BIND": (0, 2, lambda a, b: a),
    "GRAD": (0, 1, lambda y: y),
    "AT": (1, 1, lambda y, x: graph.gradients(y, x)),
    "ASSIGN": (0, 2, graph.assign),
    "SIN": (0, 1, gk.sin),
    "LOG": (0, 1, logarithm),
    "EXP": (0, 1, gk.exp),
    "SIGMOID": (0, 1, gk.sigmoid),
    "TANH": (0, 1, gk.tanh),
    "==": (1, 1, comparison(operator.eq)),
    "!=": (1, 1, comparison(operator.ne)),
    ">": (1, 1, comparison(operator.gt)),
    "<": (1, 1, comparison(operator.lt)),
    ">=": (1, 1, comparison(operator.ge)),
    "<=": (1, 1, comparison(operator.le)),
    "+": (1, 1, operator.add),
    "-": (1, 1, operator.sub),
    "*": (1, 1, operator.mul),
    "/": (1, 1, divide),
}


def number(text):
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        raise SyntaxError(f"{text!r} is not a number; write it as in -1.5 or 2e3")
    return float(text)


def count(text):
    if not text.isdecimal():
        raise SyntaxError(f"expected a count, such as 3, but found {text!r}")
    return int(text)


class Interpreter:
    def __init__(self):
        self.graph = graph.Graph()
        self.session = graph.Session(self.graph)
        self.names = {}
        self.placeholders = {}  # By the declared name: the value, and whether it was given.
        self.answers = []

    def look_up(self, name):
        if name not in self.names:
            raise SyntaxError(f"{name!r} is not defined; operands are names, and numbers must be declared first")
        return self.names[name]

    def variable(self, name):
        if self.graph.position_of(self.look_up(name)) is None:
            raise SyntaxError(f"{name!r} is not a variable")
        return self.names[name]

    def declare(self, words):
        unique = str(len(self.graph.names))  # The language lets a name be declared again.
        match words:
            case [name, "P"] if name not in OPERATORS:
                if name not in self.placeholders:
                    self.placeholders[name] = graph.placeholder(unique), graph.placeholder(f"{unique}?", (), gk.bool)
                self.names[name] = graph.operation(fed)(*self.placeholders[name])
            case [name, "C", value] if name not in OPERATORS:
                self.names[name] = graph.constant(number(value))
            case [name, "V", value] if name not in OPERATORS:
                self.names[name] = graph.variable(unique, number(value))
            case _:
                raise SyntaxError("a declaration is `name P`, `name C number` or `name V number`")

    def define(self, words):
        if len(words) < 3 or words[1] != "=" or words[0] in OPERATORS:
            raise SyntaxError("a definition is `name = expression`, with spaces between its parts")
        self.names[words[0]] = self.expression(words[2:])

    def expression(self, words):
        """Split at the first of the loosest operator, so that a repeated one groups to the right."""
        word = next((word for word in OPERATORS if word in words), None)
        if word is None and len(words) == 1:
            return self.look_up(words[0])
        if word is None:
            raise SyntaxError(f"expected one name or an expression, but found {' '.join(words)!r}")
        before, after, function = OPERATORS[word]
        left, right = words[: words.index(word)], words[words.index(word) + 1 :]
        if bool(left) != bool(before) or len(right) < after or (word == "PRINT" and len(right) > 1):
            raise SyntaxError(f"{word} takes {before} operand(s) before it and {after} after it")
        if word == "ASSIGN":
            self.variable(right[0])
        parts = [left] * before + [[name] for name in right[: after - 1]] + [right[after - 1 :]]
        operands = [self.expression(part) for part in parts]
        if word == "AT":  # Only y is evaluated, which may not need x.
            return graph.after(operands[0], function(*operands))
        return graph.operation(function)(*operands, *right * (word == "PRINT"))

    def evaluate(self, name, pairs):
        given = {key: number(value) for key, value in reversed(list(zip(pairs[::2], pairs[1::2])))}
        feeds = {}
        for key, (value, is_given) in self.placeholders.items():
            feeds |= {value: given.get(key, 0.0), is_given: key in given}
        try:
            answer = self.session.run(self.look_up(name), feeds).item()
        except AssertionError as error:
            print(f"ERROR: {error}")
            return None
        print(show(answer))
        return answer

    def command(self, words):
        answer = 0.0
        match words:
            case ["EVAL", name, *rest] if not rest or len(rest) == 1 + 2 * count(rest[0]):
                answer = self.evaluate(name, rest[1:])
            case ["SETCONSTANT", name, value]:
                self.session[self.variable(name)] = number(value)
            case ["SETANSWER", name, index]:
                if not 1 <= count(index) <= len(self.answers) or self.answers[count(index) - 1] is None:
                    raise SyntaxError(f"command {index} has no result")
                self.session[self.variable(name)] = self.answers[count(index) - 1]
            case ["EVAL" | "SETCONSTANT" | "SETANSWER", *_]:
                raise SyntaxError("write `EVAL name k` and k pairs, `SETCONSTANT v number` or `SETANSWER v i`")
            case _:  # The language skips it.
                return
        self.answers.append(answer)

    def run(self, lines):
        """Blank lines count as commands, as the language says, and are skipped anywhere else."""
        remaining = enumerate(map(str.split, lines), 1)
        filled = ((position, words) for position, words in remaining if words)
        position = 0
        try:
            for handle, source in ((self.declare, filled), (self.define, filled), (self.command, remaining)):
                position, words = next(filled)
                for _ in range(count(" ".join(words))):
                    position, words = next(source)
                    with self.graph:
                        handle(words)
        except StopIteration:
            sys.exit(f"line {position + 1}: the program ends early; each of its three counts needs that many lines")
        except (RecursionError, SyntaxError) as error:
            sys.exit(f"line {position}: {error}")


if __name__ == "__main__":
    Interpreter().run(sys.stdin.buffer.read().decode("utf-8-sig", "replace").splitlines())
