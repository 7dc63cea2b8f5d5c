import numpy as np
import pytest

import jaxrl
from jaxrl.core.config import list_options, override
from jaxrl.experiments.cli.parsing import parse_settings, parse_sweep, parse_value

PPO = jaxrl.PPO()


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("num_envs=4e6", 4_000_000),
        ("num_envs = 1_024 ", 1024),
        ("gamma=.5", 0.5),
        ("stagger_resets=False", False),
        ("actor.hidden_sizes=256,128", (256, 128)),
        ("actor.hidden_sizes=(32,)", (32,)),
        ("actor.hidden_sizes=[]", ()),
        ("actor_keys=['a', 'b']", ("a", "b")),
        ("actor_keys=None", None),
    ],
)
def test_values_as_people_type_them(assignment, value):
    assert list(parse_settings(PPO, [assignment]).values()) == [value]


def test_commas_inside_brackets_do_not_split_a_sweep():
    sweep = parse_sweep(PPO, ["actor.hidden_sizes=[8,8],(4, 2),16", "gamma=0.9, 0.99"])
    assert sweep == {"actor.hidden_sizes": [(8, 8), (4, 2), (16,)], "gamma": [0.9, 0.99]}


def test_printed_values_parse_back_exactly():
    rng = np.random.default_rng(0)
    for number in rng.normal(size=200) * 10.0 ** rng.integers(-20, 20, 200):
        assert parse_value("x", repr(float(number)), float) == number
    for number in rng.integers(2**62, size=200).tolist():
        assert parse_value("x", f"{number:_}", int) == number
    printed = [f"{one.name}={one.value}" for one in list_options(PPO)]
    assert override(PPO, parse_settings(PPO, printed)) == PPO


def test_random_text_gives_a_valid_config_or_our_own_error():
    rng = np.random.default_rng(0)
    pieces = [*"0129.,-_e[]()'= ", "nan", "inf", "true", "none", "1e999999999", "é"]
    names, accepted = [one.name for one in list_options(PPO)], 0
    for _ in range(3000):
        text = f"{rng.choice(names)}={''.join(rng.choice(pieces, rng.integers(5)))}"
        try:
            changed = override(PPO, parse_settings(PPO, [text]))
        except jaxrl.ConfigError:
            continue
        accepted += 1
        assert 0 <= changed.gamma <= 1 and changed.steps_per_iteration % changed.batch_size == 0
    assert 50 < accepted < 1500


def test_an_option_takes_one_name_or_a_list_of_them():
    swept = ["architecture.mixer=gdn,[pgdn,attention]"]
    assert parse_sweep(jaxrl.SFT(), swept) == {"architecture.mixer": ["gdn", ("pgdn", "attention")]}
    settings = parse_settings(jaxrl.SFT(), ["architecture.mixer=pgdn,attention"])
    assert settings == {"architecture.mixer": ("pgdn", "attention")}
    assert parse_value("reward", "a,b.py:f", str | tuple[str, ...]) == "a,b.py:f"
