"""The MFGLib side of the mean-field benchmark. It runs in MFGLib's environment, without jaxrl."""

import importlib.metadata
import json
import sys
import time
from typing import Any

from mfglib.alg import FictitiousPlay, OnlineMirrorDescent
from mfglib.env import Environment


def main(settings: dict[str, Any]) -> None:
    """Each round solves the game from the start, and scores every iteration."""
    cells = settings["options"]["num_states"]
    game = Environment.beach_bar(T=settings["options"]["horizon"] - 1, n=cells, bar_loc=cells // 2)
    is_omd = settings["solver"] == "omd"
    solver = OnlineMirrorDescent(alpha=settings["learning_rate"]) if is_omd else FictitiousPlay()

    def solve() -> float:
        scores = solver.solve(game, max_iter=settings["iterations"], atol=None, rtol=None)[1]
        return float(scores[-1])

    versions = {name: importlib.metadata.version(name) for name in ("mfglib", "torch")}
    print("reply", json.dumps({"versions": versions, "score": solve()}), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        solve()
        print("reply", json.dumps({"seconds": time.perf_counter() - began}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
