"""Who keeps a checkpoint and a dataset, and for how long."""

import copy
import gc
import pickle
import weakref

import jax
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.llm.models import checkpoint
from jaxrl.llm.training import sizing
from jaxrl.runner.compile import program
from tests.llm.helpers import KEY, LETTERS, copy_of


@pytest.fixture
def reads(monkeypatch):
    """A weak reference to the model of each reading of weights."""
    found, read = [], checkpoint.read_model

    def noting(*arguments):
        found.append(weakref.ref(model := read(*arguments)))
        return model

    monkeypatch.setattr(checkpoint, "read_model", noting)
    return found


@pytest.fixture
def adapted(tmp_path):
    return llm.SFT(model=str(copy_of("llama", tmp_path)), lora_rank=1).pinned()


def test_a_sweep_reads_weights_once_and_frees_them_but_the_task_keeps_its_tokens(adapted, reads):
    task = llm.TextTask(LETTERS)
    with adapted.following([]):
        for rate in (0.1, 0.2):
            state = adapted.replace(learning_rate=rate).init(KEY, task)
            assert adapted.policy(state).model.params
        dataset = adapted.dataset(task)
    assert [model() for model in reads] == [None]
    with adapted.following([]):
        assert adapted.dataset(task) is dataset


def test_no_trace_keeps_a_large_checkpoint_after_training(adapted, monkeypatch):
    monkeypatch.setattr(sizing, "fits_in_a_program", lambda *_: False)
    monkeypatch.setattr(program, "_MOST_BYTES_OF_A_KEPT_TRACE", 1000)
    leaves, read = [], checkpoint.read_model

    def noting(*arguments):
        model = read(*arguments)
        leaves.extend(map(weakref.ref, jax.tree.leaves(model.params)))
        return model

    monkeypatch.setattr(checkpoint, "read_model", noting)
    jaxrl.train(adapted, llm.TextTask(LETTERS), iterations=1, progress=False)
    gc.collect()
    assert leaves and not [x for x in leaves if x() is not None]


def test_outside_a_sweep_the_task_and_the_policies_share_a_checkpoint(adapted, reads):
    task = llm.TextTask(LETTERS)
    state = adapted.init(KEY, task)
    policies = [adapted.policy(state) for _ in range(2)]
    assert adapted.current_model(state).params is policies[0].model.params
    dataset = weakref.ref(adapted.dataset(task))
    del task
    gc.collect()
    assert dataset() is None and policies[1].model.params is reads[0]().params
    policies.clear()
    assert [model() for model in reads] == [None]


def test_a_policy_that_has_opened_its_base_is_saved_without_it(adapted, tmp_path):
    policy = adapted.policy(adapted.init(KEY, llm.TextTask(LETTERS)))
    assert policy.model.params and policy.tokenizer.end_tokens
    policy.save(tmp_path / "policy.npz")
    assert vars(jaxrl.load_policy(tmp_path / "policy.npz")).keys() == vars(policy.replace()).keys()


def test_a_copy_of_a_task_has_datasets_of_its_own():
    task = llm.TextTask(LETTERS)
    size, dataset = len(pickle.dumps(task)), llm.SFT().dataset(task)
    assert len(pickle.dumps(task)) < size + 100
    for other in (copy.copy(task), copy.deepcopy(task)):
        assert llm.SFT().dataset(other).task is other
    assert llm.SFT().dataset(task) is dataset
