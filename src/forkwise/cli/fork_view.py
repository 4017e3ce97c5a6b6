"""Prints forks and signal rankings in the terminal. Only the scores need colour to be readable."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from forkwise.analysis.gain import Gain
from forkwise.cli.common import show_table
from forkwise.core.pictures import without_pictures
from forkwise.core.terminal import plain
from forkwise.core.types import Problem

Record = Mapping[str, Any]

_SHADES = ("", "black on #fff3c4", "black on #ffd27f", "black on #ff9f55", "black on #ff6b4a")
_ENDING_CHARS = 90
_COST_DIGITS = {"generated": 0, "read": 0, "seconds": 2}

_stdout = Console(markup=False, emoji=False, highlight=False)


def show_groups(records: Sequence[Record]) -> None:
    _stdout.print(Text.assemble("Score within a chain: low ", *(("  ", shade) for shade in _SHADES[1:]), " high"))
    for record in records:
        _stdout.rule(Text(plain(f"{record['origin']}, by {record['notes']['signal']}")), align="left")
        _stdout.print(plain(without_pictures(Problem(record["prompt"]).question)), style="bold", soft_wrap=True)
        forks: defaultdict[int | None, defaultdict[int, list[Record]]] = defaultdict(lambda: defaultdict(list))
        for member in record["members"]:
            forks[member["parent"]][member["fork"]].append(member)
        for index, member in enumerate(record["members"]):
            if member["parent"] is None:
                _show_chain(member, dict(sorted(forks[index].items())))


def _show_chain(root: Record, forks: Mapping[int, Sequence[Record]]) -> None:
    signal = root["notes"].get("signal", {"positions": [], "scores": []})
    scores = dict(zip(signal["positions"], signal["scores"], strict=True))
    marks = {position: f"[{number}]" for number, position in enumerate(forks, 1)}
    chain = Text()
    for position, (piece, shade) in enumerate(zip(root["pieces"], _shades(root, scores), strict=True)):
        chain.append(marks.get(position, ""), "bold reverse")
        chain.append(plain(piece), shade)
    _stdout.print(Text.assemble("\nChain: ", _outcome(root)), chain, sep="\n", soft_wrap=True)
    if reflection := root["notes"].get("reflection"):
        _stdout.print(plain(f"  Reflection: {' '.join(reflection.split())}"), style="dim", soft_wrap=True)
    for position, continuations in forks.items():
        reason = "the midpoint" if scores.get(position) is None else f"score {scores[position]:.3g}"
        _stdout.print(f"  {marks[position]} at token {position}, {reason}")
        for each in continuations:
            text = " ".join("".join(each["pieces"]).split())
            ending = text if len(text) <= _ENDING_CHARS else f"...{text[-_ENDING_CHARS:]}"
            _stdout.print(Text.assemble("      ", _outcome(each), "  ", plain(ending)), soft_wrap=True)


def _shades(root: Record, scores: Mapping[int, float | None]) -> list[str]:
    """Returns a style for each token. A position's score colours every token up to the next position."""
    known = [score for score in scores.values() if score is not None]
    low, high = min(known, default=0), max(known, default=0)
    shades = ["" if written else "dim" for written in root["written"]]
    for start, end in itertools.pairwise([*scores, len(shades)]):
        if (score := scores[start]) is not None:
            shade = _SHADES[round((len(_SHADES) - 1) * (score - low) / (high - low)) if high > low else -1]
            shades[start:end] = [style or shade for style in shades[start:end]]
    return shades


def _outcome(member: Record) -> Text:
    verdict = member["verdict"]
    if verdict["reward"] is None:
        return Text("ungraded", "yellow")
    word, colour = ("right", "green") if verdict["correct"] else ("wrong", "red")
    partial = "" if verdict["reward"] == verdict["correct"] else f" ({verdict['reward']:.3g})"
    cut_off = ", cut off" if member["truncated"] else ""
    return Text(f"{word}{partial}{cut_off}", colour)


def show_ranking(rows: Sequence[Record]) -> None:
    def cells(row: Record) -> list[str]:
        intervals = (
            f"{row[key]:.3f} [{row[f'{key}_low']:.3f}, {row[f'{key}_high']:.3f}]" for key in ("error", "behind")
        )
        costs = ("" if row[key] is None else f"{row[key]:,.{digits}f}" for key, digits in _COST_DIGITS.items())
        return [row["signal"], *intervals, f"{row['shift']:.3f}", *costs]

    headers = ("signal", "error [95%]", "behind the best [95%]", "shift", "generated", "read", "seconds")
    show_table(headers, list(map(cells, rows)))
    _stdout.print("A lower error is better, and so is a higher shift. Tokens and seconds are per chain.")


def show_gains(gains: Sequence[Gain]) -> None:
    def cells(each: Gain) -> list[str]:
        gain = "" if each.gain_low is None else f"{each.gain:.2f} [{each.gain_low:.2f}, {each.gain_high:.2f}]"
        return [each.signal, gain, f"{each.variance:.3f}", f"{each.generated:.0f}", f"{each.seconds:.2f}"]

    show_table(("signal", "gain [95%]", "variance", "signal's tokens", "time, over random"), list(map(cells, gains)))
    for each in gains:
        _stdout.print(plain(each.verdict), soft_wrap=True)
