"""Each feature of MuJoCo gives the C engine's numbers on MJX and Warp, or is refused by name."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.envs.physics import agreement, engine, pairs, reviewed
from jaxrl.envs.physics.state import DERIVED_FIELDS, STATE_FIELDS
from tests.envs.physics import features
from tests.envs.physics.features import (
    CONTACTS,
    MECHANISMS,
    PAIRS,
    PARTS,
    SENSORS,
    model_of,
    task_of,
)
from tests.envs.physics.states import batch_step, renamed_task

slow = pytest.mark.slow(optimized=False)
FIELDS = STATE_FIELDS + DERIVED_FIELDS
WITHOUT_FORCES = tuple(name for name in FIELDS if name != "cfrc_ext")

REFUSED_ON_BOTH = {
    "falling_impedance": "a solimp that falls",
    "user_sensor": "the sensor user",
    "flex": "a flex",
    **{name: f"the collision {name.replace('_', '-')}" for name in PAIRS if "hfield" in name},
}
REFUSED = {
    "warp": REFUSED_ON_BOTH,
    "mjx": REFUSED_ON_BOTH
    | {
        "narrow_limit": "narrower than its two margins",
        "carried_by_mocap": "a mocap body carries",
        "polynomial_spring": "a joint's polynomial stiffness",
        "polynomial_damper": "a joint's polynomial damping",
        "polynomial_tendon": "tendon's polynomial stiffness; a tendon's polynomial damping",
        "ellipsoid_fluid": 'fluidshape="ellipsoid"',
        "actearly": "actearly",
        "actuator_damping": "an actuator's damping",
        "actuator_armature": "an actuator's armature",
        "actuator_group": "actuatorgroupdisable",
        "pid": "the actuator gain pid",
        "dcmotor": "the actuator gain dcmotor",
        "slider_crank": "the transmission slidercrank",
        "force_with_tendon": "a force sensor, with a spatial tendon",
        "orthographic": "no pinhole",
        "limit_sensors": "the sensor jointlimitpos",
        "insidesite": "the sensor insidesite",
        "geom_distance": "the sensor geomdist",
        "energy": "the sensor e_potential",
        "camera_rangefinder": "a rangefinder on a camera",
        "ray_data": "a rangefinder with other data",
        "ray_to_hfield": r"the ray's target hfield \(rangefinder 'ray_to_hfield/0'\)",
        "ray_to_cylinder": "the ray's target cylinder",
        "parallel_capsules": "always parallel",
        "found_in_gap": "a contact sensor in a model with a gap",
        "surfacevel": "surfacevel",
        "geom_adhesion": "a geom's adhesion",
        "adhesion": "the transmission body",
        "touch_cylinder": "the touch site cylinder",
        **{
            f"contact_{x}": "a contact sensor with other data"
            for x in ("sensor", "strongest", "slots", "netforce")
        },
        **{
            name: f"the collision {name.replace('_', '-')}"
            for name in PAIRS
            if name.replace("_", "-") not in agreement.allowed("mjx", "collision")
        },
    },
}
MEDIUM = 'density="30" viscosity=".5" wind="1 2 0" magnetic="1 0 2" actuatorgroupdisable="3"'
SAMPLE = (
    *("hinge", "limit", "frictionloss", "damped_free", "gravcomp", "filtered_position"),
    *("joint_equality", "site_sensors", "condim_1", "condim_6", "mixing", "solreffriction"),
    "parent_and_child",
)
DRIVES = (
    *("spinning", "damped_free", "across_trees", "cable", "saturated_position", "damper"),
    *("muscle", "affine_gain", "refsite", "tendon_motor", "condim_3"),
)


def off(flags):
    return " ".join(f'{flag}="disable"' for flag in flags.split())


# Name: parts, options, flags and the fields to read.
CASES = {
    "mechanisms": (MECHANISMS, MEDIUM, "", WITHOUT_FORCES),
    "sensors": (SENSORS, "", "", FIELDS),
    "contacts": ([name for name in CONTACTS if name != "gap"], "", "", FIELDS),
    "first pairs": (list(PAIRS)[:18], "", "", FIELDS),
    "other pairs": ([*list(PAIRS)[18:], "gap"], "", "", FIELDS),
    "implicitfast": (DRIVES, 'integrator="implicitfast"', "", ("qvel", "act")),
    "rk4 and elliptic": (
        [name for name in SAMPLE if name != "condim_1"],
        'integrator="RK4" cone="elliptic" impratio="5" fricmix="geometric" solmix="series"',
        "",
        FIELDS,
    ),
    "cg and some flags": (
        SAMPLE,
        'solver="CG" tolerance="1e-12" iterations="300" jacobian="sparse" fricmix="min"',
        off("equality spring clampctrl warmstart filterparent refsafe eulerdamp island multiccd"),
        WITHOUT_FORCES,  # In float32, CG stalls a few percent from the forces of contacts.
    ),
    "other flags": (SAMPLE, "", off("frictionloss limit contact damper gravity actuation"), FIELDS),
    "last flags": (
        SAMPLE,
        "",
        off("constraint spring damper sensor") + ' invdiscrete="enable"',
        FIELDS,
    ),
}
CASES_OF_ONE = {
    "mjx": {"own flags": (["plane_box"], "", off("midphase autoreset nativeccd"), FIELDS)},
    "warp": {"implicit": (DRIVES, 'integrator="implicit"', 'energy="enable"', ("qvel", "act"))},
}
ALL_CASES = [(physics, name) for physics, own in CASES_OF_ONE.items() for name in CASES | own]


def case(physics, name):
    parts, option, flags, fields = (CASES | CASES_OF_ONE[physics])[name]
    parts = [part for part in parts if part not in REFUSED[physics]]
    return parts, model_of(parts, option, flags), fields


def assert_agreement(physics, parts, model, fields, **options):
    actual, expected = (
        features.stepped(envs.make(task_of(model, fields), physics=x, **options), parts)
        for x in (physics, "c")
    )
    unlike = []
    for (part, field), errors in sorted(features.errors_by_part(model, actual, expected).items()):
        # Contacts are stiff, and a search for the nearest points of two shapes is not exact.
        is_close = errors.max() < 2e-3
        if "BIT" in PARTS.get(part, ""):
            is_close = errors.max() < 0.05 and np.mean(errors < 1e-3) >= 0.75
        if not is_close:
            unlike.append(f"{part} {field} {np.mean(errors < 1e-3):.0%} {errors.max():.1g}")
    assert not unlike, "; ".join(unlike)


@slow
@pytest.mark.parametrize(("physics", "name"), ALL_CASES)
def test_what_is_accepted_agrees_with_the_c_engine(physics, name):
    assert_agreement(physics, *case(physics, name))


@slow
@pytest.mark.parametrize(
    ("parts", "option"),
    [
        (["connect", "plane_box", "plane_cylinder"], ""),
        (["spinning", "across_trees", "saturated_position"], 'integrator="implicitfast"'),
    ],
)
def test_without_our_corrections_mjx_does_not(parts, option):
    with pytest.raises(AssertionError, match=".*".join(sorted(parts))):
        assert_agreement("mjx", parts, model_of(parts, option), ("qvel",), legacy_physics=True)


@slow
def test_gradients_pass_through_our_corrections():
    parts = ["connect", "plane_box", "plane_cylinder", "saturated_position"]
    task = task_of(model_of(parts, 'integrator="implicitfast"'), ("qvel",))
    states = jax.tree.map(lambda *x: np.hstack(x), *map(features.states_of, (*parts, "spare")))

    def slopes(physics):
        env = envs.make(task, physics=physics)
        state = envs.make(task, physics="c").reset(key := jax.random.key(0))[0]

        def speeds(qvel, qpos):
            moved = state.replace(fields=state.fields | {"qpos": qpos, "qvel": qvel})
            return env.step(key, moved, jnp.ones(2))[1].observation["qvel"].sum()

        return jax.lax.map(lambda x: jax.grad(speeds)(*x), (states["qvel"], states["qpos"]))

    errors = abs(slopes("mjx") - slopes("c")).max(axis=1)
    assert np.isfinite(errors).all() and np.median(errors) < 1e-2


@pytest.mark.parametrize("physics", REFUSED)
def test_all_that_is_allowed_occurs_in_a_comparison(physics):
    models = [case(physics, name)[1] for other, name in ALL_CASES if other == physics]
    compared = {x[:2] for model in models for x in agreement.used(model, senses=True)}
    allowed = {(kind, x) for kind in agreement._ON_BOTH for x in agreement.allowed(physics, kind)}
    assert allowed == compared


@pytest.mark.parametrize("physics", REFUSED)
def test_the_other_parts_are_refused_by_name(physics):
    for part, words in REFUSED[physics].items():
        with pytest.raises(jaxrl.ConfigError, match=f"The {physics} engine.*{words}.*physics=c"):
            envs.make(task_of(model_of([part], MEDIUM), ("sensordata",)), physics=physics)


@pytest.mark.parametrize(
    ("physics", "part", "option", "flags", "words"),
    [
        ("mjx", "hinge", 'integrator="implicit"', "", "the integrator implicit"),
        ("warp", "hinge", 'integrator="discrete"', "", "the integrator discrete"),
        ("mjx", "hinge", 'noslip_iterations="3"', "", "noslip_iterations"),
        ("warp", "hinge", 'solver="PGS"', "", r"the solver pgs \(solver=newton"),
        ("mjx", "hinge", "", 'override="enable"', "the enabled flag override"),
        ("warp", "hinge", "", 'speculative="enable"', "the enabled flag speculative"),
        ("warp", "hinge", "", off("nativeccd"), "the disabled flag nativeccd"),
        ("mjx", "hinge", 'integrator="implicitfast" density="1"', "", "implicitfast"),
        ("mjx", "condim_1", 'cone="elliptic"', "", "condim=1"),
        ("mjx", "cable", "", "", "cfrc_ext or a force sensor, with a spatial tendon"),
        ("warp", "tendon_armature", "", "", "with a spatial tendon's armature"),
    ],
)
def test_options_are_refused_by_name(physics, part, option, flags, words):
    with pytest.raises(jaxrl.ConfigError, match=words):
        envs.make(task_of(model_of([part], option, flags)), physics=physics)


def test_what_a_task_does_not_use_is_no_obstacle():
    model = model_of(["ray_to_hfield", "cylinder_box", "touch_cylinder"], flags=off("contact"))
    env = envs.make(task_of(model, ("qvel",)), physics="mjx")
    assert jax.eval_shape(env.reset, jax.random.key(0))[1]["qvel"].shape == (model.nv,)


def test_a_rangefinder_on_mjx_needs_no_material():
    parts = ["ray_to_plane"]
    assert_agreement("mjx", parts, model_of(parts), ("sensordata",))


def test_the_installed_mujoco_has_been_reviewed_and_a_later_setting_is_refused(monkeypatch):
    model = model_of(["hinge"])
    arrays = {x for x in dir(model) if isinstance(getattr(model, x), np.ndarray)}
    assert {x for x in arrays if not x.startswith(tuple(reviewed._PREFIXES.split()))} == {
        *reviewed._ARRAYS.split()
    }
    assert {x for x in dir(model.opt) if x[0] != "_"} == {*reviewed._OPTIONS.split()}
    monkeypatch.setattr(reviewed, "_ARRAYS", reviewed._ARRAYS.replace("jnt_stiffness", ""))
    monkeypatch.setattr(reviewed, "_OPTIONS", reviewed._OPTIONS.replace("timestep", ""))
    with pytest.raises(jaxrl.ConfigError, match=r"timestep, which is newer.*jnt_stiffness, which"):
        envs.make(task_of(model), physics="mjx")


def test_auto_takes_the_fastest_engine_that_can_do_the_task(monkeypatch, caplog):
    tpu = types.SimpleNamespace(platform="tpu", client=types.SimpleNamespace(platform_version=""))
    monkeypatch.setattr(engine, "jax", types.SimpleNamespace(local_devices=lambda: [tpu]))
    assert envs.make(task_of(model_of(["hinge"]))).physics == "mjx" and not caplog.text
    assert envs.make(task_of(model_of(["ray_to_hfield"]))).physics == "c"
    assert "hfield" in caplog.text and "slower c" in caplog.text


def test_newton_replaces_pgs_only_where_it_is_known_to_agree_or_is_asked_for(caplog):
    humanoid = envs.make(renamed_task("Humanoid-v5"), physics="mjx", mass=2)
    assert humanoid.describe()["solver"] == "NEWTON" and not caplog.text
    task = task_of(model_of(["limit"], 'solver="PGS"'))
    assert "legacy_physics" not in envs.make(task, physics="mjx", solver="newton").describe()
    old = envs.make(task, physics="mjx", legacy_physics=True).describe()
    assert (old["solver"], old["legacy_physics"]) == ("NEWTON", True)


def table(max_contacts, **options):
    """At a height of 0 one foot touches the floor, at -0.02 three, and at -0.1 all six."""
    heights = [0.099, 0.11, 0.11, 0.15, 0.15, 0.15]
    feet = "".join(f'<geom size=".1" pos="{x} 0 {z}"/>' for x, z in enumerate(heights))
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><custom><numeric name="max_contact_points" data="1"/></custom><worldbody>
        <geom type="plane" size="9 9 1"/><body><joint name="up" type="slide"/>{feet}</body>
        </worldbody><actuator><motor joint="up" ctrlrange="-1 1"/></actuator></mujoco>"""
    )
    task = envs.MujocoTask(
        name="Table",
        model=model,
        reward=lambda b, a, after: after.qvel[0],
        max_contacts=max_contacts,
    )
    return envs.make(task, **options)


def test_mjx_keeps_contacts_past_the_models_cap_and_fails_past_the_tasks_room():
    reference, env = (table(3, physics=x) for x in ("c", "mjx"))
    state, _ = jax.vmap(reference.reset)(jax.random.split(jax.random.key(0), 3))
    state.fields["qpos"] = jnp.array([[0], [-0.02], [-0.1]])
    expected, actual = (batch_step(x)(state, jnp.zeros((3, 1)))[1] for x in (reference, env))
    np.testing.assert_allclose(actual.reward[:2], expected.reward[:2], rtol=1e-4)
    assert np.isnan(actual.reward[2]) and actual.terminated.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("name", "differs"), [("WalkerWalk", True), ("Ant-v5", True), ("Hopper-v5", False)]
)
def test_a_task_records_legacy_physics_only_if_a_correction_reaches_it(name, differs):
    assert ("legacy_physics" in envs.make(name, physics="mjx").describe()) == differs
    assert "legacy_physics" not in envs.make(name, physics="c", legacy_physics=True).describe()


@pytest.mark.parametrize("seed", range(12))
def test_the_lowest_friction_is_that_of_the_c_engines_contact(seed):
    rng = np.random.default_rng(seed)
    floor, ball = (
        f'friction="{rng.uniform()}" priority="{rng.integers(2)}" condim="{rng.choice([1, 3, 3])}"'
        for _ in range(2)
    )
    pair = '<pair geom1="a" geom2="b" friction=".7 .02"/>' * (seed % 4 == 3)
    model = mujoco.MjModel.from_xml_string(f"""
        <mujoco><option fricmix="{["max", "geometric", "min"][seed % 3]}"/><worldbody>
        <geom name="a" type="plane" size="1 1 1" {floor}/>
        <body><freejoint/><geom name="b" size=".1" {ball}/></body>
        </worldbody><contact>{pair}</contact></mujoco>""")
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    expected = data.contact[0].friction[:2].min() if data.contact[0].dim > 1 else np.inf
    assert pairs.lowest_friction(model, {}) == pytest.approx(expected)


def test_mjx_refuses_a_friction_near_zero_however_it_comes_about():
    def sometimes_ice(key, model):
        return {"geom_friction": model.geom_friction * jax.random.bernoulli(key, 0.9)}

    task = task_of(model_of(["plane_box"]))
    icy = dataclasses.replace(task, randomize=sometimes_ice)
    for one, options in ((task, {"friction": 1e-3}), (task, {"friction": (1e-3, 1)}), (icy, {})):
        with pytest.raises(jaxrl.ConfigError, match=r"friction of 0.*below 0\.01.*physics=c"):
            envs.make(one, physics="mjx", **options)
    assert envs.make(task, physics="mjx", friction=0.05).physics == "mjx"
