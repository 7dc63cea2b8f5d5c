import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core import JaxrlError
from jaxrl.experiments import cli
from jaxrl.experiments.benchmarks import delta_peers, delta_rule_speed
from tests.helpers import cpu_only, read_json


def timing(program, rule, pass_, *seconds, **facts):
    return {"program": program, "rule": rule, "pass": pass_, "seconds": seconds, **facts}


def test_a_rule_is_compared_with_its_plain_form_its_scan_its_peer_and_the_faster_product():
    own, peer = {"length": 50, "flops": 3.6e9}, {"difference": 2e-6, "versions": {"lib": "7"}}
    compared = [
        timing("xla", "gdn", "forward", 0.1, 0.2, 0.1, **own),
        timing("xla", "pgdn", "forward", 0.15, 0.3, 0.2, **own),
        timing("xla", "gdn", "both", 1, 1, 1, **own),
        timing("xla", "pgdn", "both", 1.2, 1.2, 1.5, **own),
        timing("recurrent", "pgdn", "both", 12, 6, 30, **own),
        timing("fla", "gdn", "both", 3, 2, 8, chunk_size=32, **peer),
        timing("tokamax", "gdn", "forward", 0.05, 0.05, 0.2, chunk_size=None, **peer),
        timing("one product", None, None, 0.5, 9, 0.5),
        timing("another", None, None, 9, 0.5, 9),
    ]
    swept = [
        timing("xla", "pgdn", pass_, length**power, length=length, bytes=length**2)
        for length in (50, 200)
        for pass_, power in (("forward", 0.5), ("both", 1))
    ]
    results = {"sizes": {"batch": 2, "heads": 50, "channels": 100, "dtype": "float32"}}
    results |= {"implementations": ["xla"], "rules": ["gdn", "pgdn"], "swept_rules": ["pgdn"]}
    results |= {"lengths": [50, 200], "product_size": 1000, "compared": compared, "swept": swept}
    text = delta_rule_speed.tables(results)
    # 50 tokens need 18 operations for each of a million entries of the states: 0.9 GFLOP.
    for cells in (
        "Matmul throughput is 4 GFLOP/s",
        "| PGDN | 200.0 | 1.50× (1.50 to 2.00) | 1200.0 | 1.20× (1.20 to 1.50) | 10× (5 to 20) "
        "| 19% / 75% |",
        "| GDN | With backward | fla | Chunks of 32 | 3000.0 | 3.00× (2.00 to 8.00) | 2e-06 |",
        "| GDN | Forward | tokamax | Token by token | 50.0 | 0.50× (0.25 to 2.00) |",
        "| 0.50 / 1.00 / 2.00 |",
        "with lib 7.",
    ):
        assert cells in text


class FakeWorker:
    """Its clock shows that chunks of 32 are the fastest, and its gradient is off by `error`."""

    def __init__(self, error):
        self.error, self.now = error, 0

    def request(self, message):
        self.now += message["count"] * (1 + abs(message["chunk_size"] - 32))
        if message["results"]:
            v = np.load(message["inputs"])["v"]
            np.savez(message["results"], o=v, v=v * (1 + self.error))
        return {}


def best_job(error, folder, monkeypatch):
    worker, v = FakeWorker(error), jnp.arange(4.0)
    monkeypatch.setattr(time, "perf_counter", lambda: worker.now)
    peer = delta_peers.Peer(name="fla", worker=worker, folder=folder)
    return peer.best_job("gdn", "both", {"v": v}, ours={"o": v, "v": v})


@cpu_only
def test_a_peer_runs_at_its_fastest_chunk_size(tmp_path, monkeypatch):
    job, facts = best_job(1e-4, tmp_path, monkeypatch)
    assert facts["chunk_size"] == 32 and facts["difference"] == pytest.approx(1e-4, rel=0.01)
    assert delta_peers.seconds_of(job, 5) == 5


@cpu_only
@pytest.mark.parametrize("error", [0.01, np.nan])
def test_a_peer_with_another_gradient_is_refused(error, tmp_path, monkeypatch):
    with pytest.raises(JaxrlError, match=f"gradient by v of fla's gdn differs .* by {error}"):
        best_job(error, tmp_path, monkeypatch)


@cpu_only
def test_an_old_python_leaves_tokamax_out_unless_another_is_named(monkeypatch, capsys):
    monkeypatch.setattr(sys, "version_info", (3, 11, 0))
    assert list(delta_peers.commands(("kda",), "fla=one")) == ["fla"]
    assert "needs Python 3.12" in capsys.readouterr().err
    commands = delta_peers.commands(("kda",), "fla=one,tokamax=two")
    assert {name: x[0] for name, x in commands.items()} == {"fla": "one", "tokamax": "two"}
    assert delta_peers.commands(("pkda",), None) == {}


@pytest.mark.slow
@cpu_only
def test_the_benchmark_runs_and_the_scan_needs_more_memory(tmp_path):
    flags = ["--quick", "--nopeers", "--env=pdn", f"--out={tmp_path / 'a'}"]
    assert cli.run(["bench", "delta_rule", *flags]) == 0
    results = read_json(tmp_path / "a")
    both = {x["program"]: x for x in results["compared"] if x["pass"] == "both"}
    assert both["recurrent"]["bytes"] > 128 * 4 * 64 * 64 * 4 > both["xla"]["bytes"]
    short, long = (x["flops"] for x in results["swept"] if x["pass"] == "both")
    assert long == pytest.approx(2 * short) and short > 18 * 128 * 4 * 64 * 64
