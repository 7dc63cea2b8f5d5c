"""The tables of `jaxrl bench delta_rule`. A time is the median over rounds."""

import math
from typing import Any

import numpy as np

from jaxrl.experiments.benchmarks.rates import ratio_cell
from jaxrl.experiments.comparison.tables import table_by_columns, table_of
from jaxrl.reporting.tables import format_number

PASSES = {"forward": "Forward", "both": "With backward"}
# A token reads the state twice and writes it once, at 2 K V each. The backward pass doubles that.
_FLOPS_FOR_EACH_ENTRY_OF_A_STATE = 18

Timing = dict[str, Any]
Row = dict[str, str]


def tables(results: dict[str, Any]) -> str:
    """For each of our implementations: the rules, the peers and the lengths."""
    shape = "B = {batch}, H = {heads}, K = V = {channels}, {dtype}".format(**results["sizes"])
    found = {(x["program"], x["rule"], x["pass"]): x for x in results["compared"]}
    peers = [x for x in results["compared"] if "versions" in x]
    peers.sort(key=lambda x: results["rules"].index(x["rule"]))
    rates, parts = _product_rates(results), []
    for name in results["implementations"]:
        rows = [_rule_row(found, name, rule, results, rates) for rule in results["rules"]]
        parts += [f"**`{name}`**, {results['lengths'][0]:,} tokens, {shape}", table_of(rows)]
        if rates is not None:
            parts.append(f"Matmul throughput is {np.median(rates) / 1e9:.0f} GFLOP/s.")
        if peers:
            parts.append(table_of(_peer_row(x, found[name, x["rule"], x["pass"]]) for x in peers))
        columns = [_length_column(results, name, rule) for rule in results["swept_rules"]]
        parts += [
            f"**`{name}`** by length: ms forward / ms with backward / MB with backward",
            table_by_columns(columns),
        ]
    versions = {name: x for peer in peers for name, x in peer["versions"].items()}
    if versions:
        parts.append(f"The peers ran with {', '.join(map(' '.join, versions.items()))}.")
    return "\n\n".join(parts)


def _product_rates(results: dict[str, Any]) -> np.ndarray | None:
    """The FLOPs a second of each round's faster product."""
    seconds = [x["seconds"] for x in results["compared"] if x["rule"] is None]
    return 2 * results["product_size"] ** 3 / np.min(seconds, 0) if seconds else None


def _milliseconds(timing: Timing) -> float:
    return float(1e3 * np.median(timing["seconds"]))


def _ratio(above: Timing | None, below: Timing | None, digits: int) -> str:
    return ratio_cell(above["seconds"], below["seconds"], digits) if above and below else ""


def _rule_row(
    found: dict[Any, Timing], name: str, rule: str, results: dict[str, Any], rates: Any
) -> Row:
    forward, both = (found[name, rule, x] for x in PASSES)
    plain = [found.get((name, rule[1:], x)) if rule.startswith("p") else None for x in PASSES]
    row = {
        "Rule": rule.upper(),
        "Forward, ms": format_number(_milliseconds(forward)),
        "Time against the plain rule (range over rounds)": _ratio(forward, plain[0], 2),
        "With backward, ms": format_number(_milliseconds(both)),
        "Time against the plain rule": _ratio(both, plain[1], 2),
        "Speed against the token scan": _ratio(found.get(("recurrent", rule, "both")), both, 0),
    }
    if rates is not None:
        sizes = results["sizes"]
        entries = math.prod(sizes[x] for x in ("batch", "heads", "channels", "channels"))
        needed = _FLOPS_FOR_EACH_ENTRY_OF_A_STATE * entries * both["length"]
        shares = [np.median(x / (rates * both["seconds"])) for x in (needed, both["flops"])]
        row["Share of matmul throughput, needed / done"] = " / ".join(f"{x:.0%}" for x in shares)
    return row


def _peer_row(peer: Timing, own: Timing) -> Row:
    size = peer["chunk_size"]
    return {
        "Rule": peer["rule"].upper(),
        "Pass": PASSES[peer["pass"]],
        "Peer": peer["program"],
        "Its fastest form": f"Chunks of {size}" if size else "Token by token",
        "Its ms": format_number(_milliseconds(peer)),
        "Our speed against it": _ratio(peer, own, 2),
        "Difference in results": f"{peer['difference']:.0e}",
    }


def _length_column(results: dict[str, Any], name: str, rule: str) -> Row:
    found = {(x["program"], x["rule"], x["pass"], x["length"]): x for x in results["swept"]}
    column, costs = {"Tokens": rule.upper()}, []
    for length in results["lengths"]:
        forward, both = (found[name, rule, x, length] for x in PASSES)
        costs.append([_milliseconds(forward), _milliseconds(both), both["bytes"] / 1e6])
        column[f"{length:,}"] = " / ".join(map(format_number, costs[-1]))
    powers = np.polyfit(np.log(results["lengths"]), np.log(costs), 1)[0]
    return column | {"Fitted power of the length": " / ".join(f"{x:.2f}" for x in powers)}
