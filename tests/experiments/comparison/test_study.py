import pytest

import jaxrl
from jaxrl.experiments.comparison.conditions import Options
from jaxrl.experiments.comparison.study import Readiness, course

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


@pytest.mark.slow
def test_a_course_lasts_until_its_score_is_reached_is_continued_and_gives_up(tmp_path):
    condition = course("Sorting", 1, {"train_size": 64, "held_out_size": 4}, batch_size=4)
    options = Options(scale="cpu", workdir=tmp_path, tasks=("Sorting",), physics="auto")

    def steps_after(*scores):
        left = list(scores)
        readiness = Readiness(at_least=0.5, lesson_iterations=1, score=lambda *_: left.pop(0))
        readiness.teach(condition, options)
        assert not left
        return jaxrl.load_result(condition.directory(tmp_path)).config["steps"]

    assert steps_after(0.1, 0.49, 0.5) == 12
    assert steps_after(0.5) == 12
    with pytest.raises(jaxrl.JaxrlError, match="not learnt Sorting in 16 steps"):
        steps_after(0, 0)
