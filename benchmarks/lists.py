"""Tasks on lists in the manner of ParallelBench, whose answers can be scored exactly."""

import argparse
import json
import random
import string

TASKS = ("copy", "reverse", "sort", "shuffle")
_SHORTEST, _LONGEST = 6, 20


def example(task: str, rng: random.Random) -> dict[str, str]:
    items = rng.sample(string.ascii_lowercase, rng.randint(_SHORTEST, _LONGEST))
    answers = items, items[::-1], sorted(items), rng.sample(items, len(items))
    answer = dict(zip(TASKS, answers, strict=True))[task]
    return {"input": f"{task} {' '.join(items)} =", "output": " ".join(answer), "category": task}


def is_right(row: dict[str, str], answer: str) -> bool:
    """Any order but the given one is a shuffle."""
    given, words = row["input"].split()[1:-1], answer.split()
    if row["category"] == "shuffle":
        return words != given and sorted(words) == sorted(given)
    return words == row["output"].split()


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} It prints JSON Lines.")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rng = random.Random(given.seed)
    for number in range(given.rows):
        print(json.dumps(example(TASKS[number % len(TASKS)], rng)))


if __name__ == "__main__":
    main()
