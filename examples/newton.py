"""Five steps of Newton's method on polynomials, in float32.

    python examples/newton.py < FILE

FILE holds numbers separated by white space. The first counts the problems. Each problem is a degree n, then n + 1
coefficients from the highest power down, then a starting point. Each gives one line of five iterates:

    $ echo 1  2  2 1 0  -2 | python examples/newton.py
    -1.1429 -0.7314 -0.5556 -0.5051 -0.5001

A root stays where it is. Elsewhere a slope of zero leaves no next step, so the iterates are inf or nan from there on.
"""

import math
import sys

import gradkiln as gk

STEPS = 5


def polynomial(x, coefficients):
    """Horner's rule, as a loop: its derivative is exact at zero too."""
    return gk.scan(lambda total, coefficient: (total * x + coefficient, None), gk.zeros_like(x), coefficients)[0]


def newton(coefficients, start):
    def step(x, _):
        value, slope = gk.value_and_grad(polynomial)(x, coefficients)
        x = gk.where(value == 0, x, x - value / slope)
        return x, x

    return gk.scan(step, start, length=STEPS)[1]


def read_problems(text):
    words = ((line, word) for line, content in enumerate(text.splitlines(), 1) for word in content.split())

    def take(what, whole=False):
        line, word = next(words, (None, None))
        if word is None:
            raise ValueError(f"the input ends before {what}")
        try:
            number = float(word.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (whole and not (number >= 0 and number.is_integer())):
            raise ValueError(f"line {line}: got {word!r} as {what}; write a number such as {'3' if whole else '-1.5'}")
        return int(number) if whole else number

    problems = []
    for index in range(1, take("the number of problems", whole=True) + 1):
        degree = take(f"the degree of problem {index}", whole=True)
        coefficients = [take(f"a coefficient of problem {index}") for _ in range(degree + 1)]
        problems.append((coefficients, take(f"the starting point of problem {index}")))
    for line, word in words:
        raise ValueError(f"line {line}: {word!r} follows the last problem; check the count and the degrees")
    return problems


def main():
    try:
        problems = read_problems(sys.stdin.buffer.read().decode("utf-8-sig"))
    except UnicodeDecodeError:
        sys.exit("newton: the input is not UTF-8 text; save it as that")
    except ValueError as error:
        sys.exit(f"newton: {error}")
    for coefficients, start in problems:
        iterates = newton(gk.tensor(coefficients, dtype=gk.float32), gk.tensor(start, dtype=gk.float32))
        print("".join(f"{x:.4f} " for x in iterates.tolist()))


if __name__ == "__main__":
    main()
