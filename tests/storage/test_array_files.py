import numpy as np

from jaxrl.storage import array_files


def test_a_name_may_be_the_dotted_start_of_another(tmp_path):
    arrays = {"foot": np.arange(2), "foot.left": np.ones(3), "foot.left.toe": np.zeros(1)}
    array_files.save(path := tmp_path / "run[0]" / "state", arrays)
    np.testing.assert_equal(array_files.load(path), arrays)
