"""Frames beside MuJoCo's own: its ray caster always, and its OpenGL renderer where there is one."""

import functools
import itertools
import os

import jax
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.envs.physics.state import STATE_FIELDS, default_fields
from jaxrl.envs.pixels import cameras
from jaxrl.envs.pixels.raster import Raster
from jaxrl.envs.pixels.ray_caster import RayCaster
from jaxrl.envs.tasks.catalog import mujoco_names
from tests.helpers import run_python

SIZE = 48
SHAPES = ("sphere", "capsule", "ellipsoid", "cylinder", "box")
MODES = ("fixed", "track", "trackcom", "targetbody", "targetbodycom")
BODIES = "".join(
    f'<body name="{shape}" pos="{index / 2 - 1} 0 1"><freejoint/><geom type="{shape}" '
    f'size=".15 .3 .22" pos=".05 0 0" rgba=".9 {index / 5} .2 1"/></body>'
    for index, shape in enumerate(SHAPES)
)
MOUNTS = "".join(
    f'<camera name="{mode}" mode="{mode}" target="box" pos="0 -3.5 .5" xyaxes="1 0 0 0 .1 1"/>'
    f'<light mode="{mode}" target="box" pos="0 -1 3" dir="0 .3 -1" diffuse=".1 .1 .1" '
    'specular="0 0 0" castshadow="false" attenuation=".8 .1 0" cutoff="89" exponent="2"/>'
    for mode in MODES
)
ZOO = f"""<mujoco>
<visual><headlight ambient=".2 .2 .2" diffuse=".4 .4 .4" specular="0 0 0"/></visual>
<worldbody><geom type="plane" size="1.5 1 .02" rgba=".2 .3 .9 1"/>{BODIES}
  <geom size="2" group="3" contype="0" conaffinity="0"/>
  <geom size="2" rgba="1 1 1 0" contype="0" conaffinity="0"/>
  <body pos="0 0 1"><joint name="pan" range="-10 10"/><inertial pos="0 .1 0" mass="1"
    diaginertia="1 1 1"/>{MOUNTS}</body>
</worldbody><actuator><motor joint="pan" ctrlrange="-1 1"/></actuator></mujoco>"""


def zoo(xml=ZOO):
    def start(key, model):
        return {"qpos": model.qpos0 + jax.random.normal(key, (model.nq,)) * spread}

    spread = np.array([*[0.15, 0.15, 0.15, 2, 2, 2, 2] * len(SHAPES), 0.1])
    model = mujoco.MjModel.from_xml_string(xml)
    return envs.MujocoTask(name="Zoo", model=model, reward=lambda *_: 0.0, start=start)


def posed(model, fields):
    data = mujoco.MjData(model)
    for name in fields.keys() & {"qpos", "mocap_pos", "mocap_quat"}:
        getattr(data, name)[:] = fields[name]
    mujoco.mj_forward(model, data)
    return data


def cast_by_mujoco(model, data, camera, points):
    """The geom and the normal that each ray meets."""
    eye, view = data.cam_xpos[camera], data.cam_xmat[camera].reshape(3, 3)
    half = np.tan(np.radians(model.cam_fovy[camera]) / 2)
    groups, geom, normal = np.uint8([1, 1, 1, 0, 0, 0]), np.zeros(1, np.int32), np.zeros(3)
    for right, up in points.reshape(2, -1).T:
        ray = view @ [half * right, half * up, -1]
        mujoco.mj_ray(model, data, eye, ray, groups, 1, -1, geom, normal)
        yield geom[0], normal @ view[:, 2]


def test_every_shape_is_where_mujoco_finds_it_and_faces_the_same_way():
    model = mujoco.MjModel.from_xml_string(ZOO)
    model.light_active[:] = False
    raster, rng = Raster(SIZE, 1), np.random.default_rng(0)
    caster = RayCaster(model, "c", 0, 0, raster)
    draw = jax.jit(lambda state: caster.develop(caster.expose(state)))
    state = {name: default_fields(model)[name] for name in STATE_FIELDS}
    seen = set()
    for attempt in range(8):
        # At first the shapes are upright, with faces and axes along the rays.
        state["qpos"] = model.qpos0 + np.sign(attempt) * rng.normal(size=model.nq) * 0.3
        colors, is_scenery = draw(state)
        geoms, cosines = np.array(
            list(cast_by_mujoco(model, posed(model, state), 0, raster.points))
        ).T
        geoms = geoms.astype(int)
        light = np.where(geoms < 0, 0, 0.2 + 0.4 * np.maximum(cosines, 0))
        errors = abs(np.reshape(colors, (3, -1)).T - light[:, None] * model.geom_rgba[geoms, :3])
        assert (errors.max(axis=1) > 0.005).sum() <= 2
        assert (np.ravel(is_scenery) != (geoms <= 0)).sum() <= 2
        seen |= set(geoms)
    assert len(seen) == len(SHAPES) + 2 and raster.strips > 1


def test_cameras_and_lights_are_where_mujoco_puts_them_in_every_mode():
    model = mujoco.MjModel.from_xml_string(ZOO)
    data = posed(model, {"qpos": model.qpos0 + np.random.default_rng(0).normal(size=model.nq)})
    fields = {
        "xpos": data.xpos,
        "xmat": data.xmat.reshape(-1, 3, 3),
        "subtree_com": data.subtree_com,
    }
    for index in range(len(MODES)):
        found = cameras.camera_pose(model, index, fields) + cameras.light_pose(model, index, fields)
        for ours, name in zip(
            found, ("cam_xpos", "cam_xmat", "light_xpos", "light_xdir"), strict=True
        ):
            np.testing.assert_allclose(np.ravel(ours), getattr(data, name)[index], atol=1e-5)

    mujoco.mjv_defaultFreeCamera(model, free := mujoco.MjvCamera())
    scene = mujoco.MjvScene(model, 100)
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, free, 7, scene)
    eye, view = cameras.camera_pose(model, cameras.FREE_CAMERA, fields)
    np.testing.assert_allclose(eye, np.mean([x.pos for x in scene.camera], axis=0), atol=1e-5)
    np.testing.assert_allclose(
        view.T[1:], [scene.camera[0].up, -scene.camera[0].forward], atol=1e-5
    )


def test_a_pixel_is_the_mean_of_its_own_block_of_rays():
    raster = Raster(size=20, samples=3)
    image = np.random.default_rng(0).normal(size=(60, 60))
    expected = image.reshape(20, 3, 20, 3).mean(axis=(1, 3)).ravel()
    np.testing.assert_allclose(raster.average(raster.arrange(image)), expected, atol=1e-12)
    right, up = (raster.average(x).reshape(20, 20) for x in raster.points)
    assert (right[7, 0], up[0, 7], up[19, 7]) == pytest.approx((-0.95, 0.95, -0.95))


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("", "", {"camera": "trak"}, "Unknown camera 'trak'.*track"),
        (
            'mode="fixed" target="box" pos="0 -3.5',
            'projection="orthographic" pos="0 -3.5',
            {},
            "perspective",
        ),
        ("<worldbody>", '<worldbody><site size=".1"/>', {"renderer": "warp"}, "draws no sites"),
        (
            "<worldbody>",
            '<asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset>'
            '<worldbody><geom name="rock" type="mesh" mesh="m"/>',
            {},
            "geom 'rock' is a mesh",
        ),
    ],
)
def test_what_cannot_be_drawn_is_refused_by_name(old, new, options, message):
    pixels = envs.Pixels(**{"renderer": "jax", **options})
    with pytest.raises(jaxrl.ConfigError, match=message):
        envs.make(zoo(ZOO.replace(old, new, 1)), physics="c", pixels=pixels)


def test_what_is_drawn_otherwise_than_in_mujoco_gets_a_warning(caplog):
    sites = '<worldbody><site name="a" rgba="1 1 1 .1"/><site name="b" pos="1 0 0"/>'
    rope = '<tendon><spatial name="rope"><site site="a"/><site site="b"/></spatial></tendon>'
    xml = ZOO.replace("<worldbody>", rope + sites)
    envs.make(zoo(xml), physics="c", pixels=envs.Pixels(renderer="jax"))
    assert caplog.messages == [
        "The tendon 'rope' is not drawn.",
        "The translucent site 'a' is drawn opaque.",
    ]


_OPENGL = """
import sys, mujoco, numpy as np
model, given = mujoco.MjModel.from_binary_path(sys.argv[1]), np.load(sys.argv[2])
data, camera, size = mujoco.MjData(model), int(sys.argv[3]), int(sys.argv[4])
for name in given:
    getattr(data, name)[:] = given[name]
mujoco.mj_forward(model, data)
images = {}
for name, samples in (("colors", 4), ("segments", 0)):
    model.vis.quality.offsamples = samples
    with mujoco.Renderer(model, size, size) as renderer:
        if name == "segments":
            renderer.enable_segmentation_rendering()
        renderer.update_scene(data, camera)
        renderer.scene.flags[[int(mujoco.mjtRndFlag.mjRND_SHADOW)]] = 0
        renderer.scene.flags[[int(mujoco.mjtRndFlag.mjRND_REFLECTION)]] = 0
        images[name] = renderer.render()
np.savez(sys.argv[2], **images)
"""
_GL = {"MUJOCO_GL": os.environ.get("MUJOCO_GL", "osmesa")}


@functools.cache
def has_opengl():
    try:
        run_python("-c", "import mujoco; mujoco.GLContext(8, 8)", env=_GL)
    except AssertionError:
        return False
    return True


def compare_with_opengl(task, camera, renderer, folder):
    """The overlap of the silhouettes, and the mean error of a colour inside and outside them."""
    if not has_opengl():
        pytest.skip("MuJoCo's renderer needs OSMesa (libosmesa6), or MUJOCO_GL=egl.")
    pixels = envs.Pixels(size=96, samples=1, camera=camera, renderer=renderer)
    env = envs.make(task, physics="c", pixels=pixels)

    def render(key):
        state, _ = env.reset(key)
        state, outcome = env.step(key, state, env.action_space.from_unit(0.7))
        fields = state.simulation.fields
        return (
            fields,
            outcome.observation[-1],
            env._renderer.develop(env._renderer.expose(fields))[1],
        )

    fields, frame, is_scenery = jax.jit(render)(jax.random.key(1))
    paths = folder / "model.mjb", folder / "images.npz"
    mujoco.mj_saveModel(env.model, str(paths[0]))
    np.savez(
        paths[1], **{x: fields[x] for x in fields.keys() & {"qpos", "mocap_pos", "mocap_quat"}}
    )
    run_python("-c", _OPENGL, *paths, cameras.find_camera(env.model, camera), 96, env=_GL)
    theirs = dict(np.load(paths[1]))
    index, kind = theirs["segments"].transpose(2, 0, 1)
    is_geom = kind == int(mujoco.mjtObj.mjOBJ_GEOM)
    body = (index >= 0) & ~(is_geom & (env.model.geom_type[index * is_geom] == 0))
    ours, errors = ~np.reshape(is_scenery, (96, 96)), abs(np.float32(frame) - theirs["colors"])
    return (ours & body).sum() / (ours | body).sum(), np.median(errors[body]), errors[~body].mean()


@pytest.mark.slow
@pytest.mark.parametrize("camera", MODES)
def test_without_gloss_the_colours_are_those_of_mujocos_renderer(camera, tmp_path):
    overlap, inside, outside = compare_with_opengl(zoo(), camera, "jax", tmp_path)
    assert overlap > 0.96 and inside <= 2 and outside < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "renderer"),
    [
        *itertools.product(mujoco_names(), ["jax"]),
        ("CartpoleSwingup", "warp"),
        ("CheetahRun", "warp"),
    ],
)
def test_silhouettes_are_those_of_mujocos_renderer(task, renderer, tmp_path):
    overlap, inside, outside = compare_with_opengl(task, None, renderer, tmp_path)
    print(overlap, inside, outside)
    assert overlap > 0.93 and inside < 40 and outside < 30
