"""The data of `jaxrl reproduce delta_rule`."""

from pydoc_data.topics import topics

import jax
import numpy as np
import pytest

from jaxrl import envs
from jaxrl.data.documents import END
from jaxrl.experiments import cli
from jaxrl.experiments.papers.delta_rule import language, mqar, pairs, recall, regression

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


def quizzes(count, **changes):
    sizes = recall.GRIDS["cpu"].sizes[0].replace(**changes)
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(jax.jit(jax.vmap(lambda x: mqar.draw_quiz(x, sizes)))(keys))


def test_each_key_comes_back_once_and_its_answer_is_its_value():
    drawn = quizzes(50, vocabulary=16, length=30, pairs=5)
    for tokens, places, answers in zip(drawn.tokens, drawn.places, drawn.answers, strict=True):
        pairs = dict(tokens[:10].reshape(5, 2))
        assert sorted(tokens[places]) == sorted(pairs) and len(set(pairs.values())) == 5
        assert [pairs[key] for key in tokens[places]] == list(answers)
    assert set(drawn.tokens[:, :10:2].ravel()) == set(range(1, 8))
    assert set(drawn.answers.ravel()) == set(range(8, 16))
    assert set(drawn.places.ravel()) == set(range(10, 30, 2))


def test_a_keys_place_follows_the_power_law():
    weights = np.arange(1, 5) ** -0.99
    shares = np.bincount(quizzes(4000, length=10, pairs=1).places.ravel())[2::2] / 4000
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.025)


def test_a_regression_error_is_that_before_the_write():
    k, v = np.array([[[1, 0], [0.6, 0.8], [1, 0]]]), np.array([[[2.0], [1.0], [2.0]]])
    # S is (1, 0) after the first write, and (1.12, 0.16) after the second.
    errors = regression.squared_errors(k, v, 0.5, "dn")
    np.testing.assert_allclose(errors, [[4, 0.4**2, 0.88**2]], rtol=1e-4)


def test_a_preconditioned_model_pays_for_its_gates_with_swiglu_width():
    models = {x.label.lower(): x.algorithm.architecture for x in language.conditions("cpu")}
    for rule, plain in pairs.PLAIN_FORMS.items():
        # Its 2 gates take 8 x 64 weights a block and 12 more. A unit of SwiGLU has 3 x 64.
        assert (models[plain].mlp_size, models[rule].mlp_size) == (192, 189)
        assert models[plain].num_parameters - models[rule].num_parameters == 2 * (576 - 524)
    sizes = recall.GRIDS["cpu"].sizes[0]
    counts = [mqar.num_parameters(recall.matched(sizes, x), x) for x in ("dn", "pdn")]
    assert counts[0] - counts[1] == 2 * (2 * 3 * 32 - 4 * 32 - 6)


def test_a_change_is_taken_within_each_seed():
    values = {"gdn": [10, 20, 30], "pgdn": [9, 18, 27]}
    # The differences have a deviation of 1, and t is 4.303 at 2 degrees of freedom.
    assert (pairs.change("pgdn", values), pairs.change("gdn", values)) == ("-2 ± 2.48", "")


def test_the_python_manual_has_each_paragraph_once():
    corpus = envs.make("PythonManual")
    documents = (corpus.train.path.read_bytes() + corpus.held_out.path.read_bytes()).split(END)
    found = [x for document in documents for x in document.decode().split("\n\n") if x]
    whole = {x for topic in topics.values() for x in topic.strip().split("\n\n") if x}
    # Holding out the end of a long topic cuts one of its paragraphs in two.
    cuts = corpus.held_out.num_documents
    assert len(whole - set(found)) <= cuts and len(found) <= len(whole) + cuts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scale=cpu", "--data=text.txt"], "--data is for the task Corpus, but this runs"),
        (["--scale=paper", "--data=text.txt"], "Corpus needs --data and --tokenizer"),
        (["--scale=paper", "--env=Corpus"], "Corpus needs --data and --tokenizer"),
    ],
)
def test_the_papers_text_is_the_users_and_needs_a_tokenizer(flags, message, tmp_path, capsys):
    assert cli.run(["reproduce", "delta_rule", f"--workdir={tmp_path / 'runs'}", *flags]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
