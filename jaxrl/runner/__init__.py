"""The one runner for every algorithm. `training.train` goes through its four stages in order.

`plan/` makes a `Plan`, `compile/` turns that into a `Workload`, `run/` trains it, and `store/`
keeps what comes of it as a `Result`. The formats of the files are in `jaxrl.storage`.
"""
