"""A folder for each paper or baseline.

`presets.py` defines a `Method` for each algorithm that `presets/registry.py` registers for it.

`reproduction.py`, if there is one, makes it a name for `jaxrl reproduce`. It defines
`conditions(scale)`, `measure(options)`, `tables(results)` and `figure(results)`. It may set
`DIFFERENTIATES` if it needs the simulator's gradients, and `OTHER_TASKS` for those on which it
trains no condition. `results_cpu.json` is the `results.json` of its `cpu` scale.
"""

from pathlib import Path

REPRODUCTIONS = {
    path.parent.name: f"{__name__}.{path.parent.name}.reproduction"
    for path in sorted(Path(__file__).parent.glob("*/reproduction.py"))
}
