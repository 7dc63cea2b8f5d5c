import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.rl.on_policy import run_epochs
from jaxrl.rl.updates import UpdateReport


def test_each_epoch_deals_every_row_once_in_an_order_of_its_own():
    def update(total, batch):
        values = {"rows": batch["row"], "gap": batch["double"] - 2 * batch["row"]}
        return total + batch["row"].sum(), UpdateReport(values=values, skipped=total == 0)

    rows = jnp.arange(1.0, 13)
    samples = {"row": rows, "double": 2 * rows}
    total, reports = jax.jit(lambda: run_epochs(jax.random.key(0), update, 0.0, samples, 3, 4))()
    assert total == 3 * 78 and reports.values["rows"].shape == (9, 4)
    epochs = np.reshape(reports.values["rows"], (3, 12))
    assert (np.sort(epochs) == np.asarray(rows)).all() and len(np.unique(epochs, axis=0)) == 3
    assert not reports.values["gap"].any()
    assert to_numbers(as_tallies(reports.metrics())) == {
        "rows": 6.5,
        "gap": 0,
        "nonfinite/updates": 1,
    }
