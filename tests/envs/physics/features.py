"""MuJoCo's features as small parts, which one model can hold side by side."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl import envs
from jaxrl.envs.physics.environment import MujocoState
from jaxrl.envs.physics.state import DERIVED_FIELDS, STATE_FIELDS

COUNT = 32
SOLID = 'contype="BIT" conaffinity="BIT"'


def arm(first="", second="", body="", geom=""):
    """Two hinges, a site on each link, and one in the world. `@` stands for the part's name."""
    return f"""<worldbody><site name="@o" pos=".1 .2 1.5" euler="10 20 30"/>
    <body name="@a" pos="0 0 1" {body}><joint name="@a" axis="0 1 .2" {first}/>
      <geom name="@a" type="capsule" fromto="0 0 0 .3 0 0" size=".04" {geom}/>
      <site name="@a" pos=".2 0 .1" euler="30 0 10"/>
      <body name="@b" pos=".3 0 0"><joint name="@b" axis=".3 1 0" {second}/>
        <geom name="@b" type="box" pos=".1 0 0" size=".1 .03 .05" euler="5 10 15"/>
        <site name="@b" pos=".2 .05 .1" euler="0 40 10"/>
        <camera name="@b" pos="0 0 1" resolution="8 6"/>
    </body></body></worldbody>"""


def lump(joint, inner=""):
    return f"""<worldbody><site name="@o" pos=".1 .2 1.5"/><body name="@a" pos="0 0 1">
    <joint name="@a" {joint}/><geom type="box" size=".1 .15 .05" pos=".02 0 .03"/>
    <site name="@a" pos=".1 0 0" euler="10 0 20"/>{inner}</body></worldbody>"""


def driven(kind, settings="", on=None, target='joint="@a"'):
    actuator = f'<{kind} name="@u" {target} ctrlrange="{int(kind != "damper") * -1} 1" {settings}/>'
    return f"{on or arm()}<actuator>{actuator}</actuator>"


def fixed(settings="", name="t"):
    joints = f'<joint joint="@a" coef="1"/><joint joint="@b" coef="-.{len(name) + 4}"/>'
    return f'<tendon><fixed name="@{name}" {settings}>{joints}</fixed></tendon>'


def spatial(settings="", middle='<site site="@a"/>'):
    path = f'<site site="@o"/>{middle}<site site="@b"/>'
    return f'<tendon><spatial name="@t" {settings}>{path}</spatial></tendon>'


def wrapped(shape, side="", settings=""):
    post = f"""<worldbody><geom name="@w" type="{shape}" size=".09 .5" pos=".3 .12 1.3"
    euler="90 0 0"/><site name="@s" pos=".45 .12 1.45"/></worldbody>"""
    middle = f'<geom geom="@w" {side} {settings}/>'
    return arm() + post + spatial('stiffness="20" springlength=".1"', middle)


def equal(constraint, on=None):
    return f"{on or arm()}<equality>{constraint}</equality>"


def sensed(*sensors, on=None):
    elements = "".join(f'<{x} name="@{index}"/>' for index, x in enumerate(sensors))
    return f"{on or arm()}<sensor>{elements}</sensor>"


SHAPES = {
    "plane": 'size="1 1 1"',
    "hfield": 'hfield="hills"',
    "sphere": 'size=".1"',
    "capsule": 'size=".06 .12"',
    "ellipsoid": 'size=".12 .09 .07"',
    "cylinder": 'size=".1 .06"',
    "box": 'size=".12 .09 .06"',
    "mesh": 'mesh="gem"',
}
ASSETS = """<asset><hfield name="hills" nrow="3" ncol="3" size=".6 .6 .05 .1"
elevation="0 .5 1 .3 .6 .2 1 0 .4"/><mesh name="gem" vertex="-.1 -.1 -.05 .1 -.1 -.05 .1 .1 -.05
-.1 .1 -.05 -.06 -.05 .06 .06 -.05 .06 .06 .05 .06 -.06 .05 .06"/></asset>"""


def touching(lower="plane", upper="capsule", below="", above="", inner=""):
    """A free body that starts in contact with a geom of the world."""
    return f"""<worldbody><geom name="@low" type="{lower}" {SHAPES[lower]} {SOLID} {below}/>
    <body name="@dropped" pos="0 0 .4"><freejoint/>{inner}
    <geom name="@up" type="{upper}" {SHAPES[upper]} {SOLID} {above}/></body></worldbody>"""


def paired(settings):
    return f'{touching()}<contact><pair geom1="@low" geom2="@up" {settings}/></contact>'


def touch(shape, size=".15 .15 .2"):
    site = f'<site name="@s" type="{shape}" size="{size}" pos="0 0 .1"/>'
    return sensed('touch site="@s"', on=touching(inner=site))


def ranged(shape, settings="", geom=""):
    """Far from the other parts, whose geoms a ray would meet."""
    place = 5 * (1 + list(SHAPES).index(shape))
    scene = f"""<worldbody><geom type="{shape}" {SHAPES[shape]} pos="{place} 0 0" {geom}/>
    <body name="@a" pos="{place} 0 .25"><joint type="ball" armature="5"/><geom size=".01"/>
    <site name="@s" euler="175 3 0"/></body></worldbody>"""
    return sensed(f'rangefinder site="@s" {settings}', on=scene)


def in_frames(*kinds, reference=True):
    objects = ("body", "xbody", "geom", "site", "camera")
    references = ["", 'reftype="site" refname="@a"', 'reftype="body" refname="@a"']
    return sensed(
        *(
            f'{kind} objtype="{objects[(i + j) % 5]}" objname="@b" {other}'
            for i, kind in enumerate(kinds)
            for j, other in enumerate(references if reference else [""] * 3)
        )
    )


LIMITED = 'range="-10 10" margin=".05"'
MOCAP = '<worldbody><body name="@m" mocap="true" pos="0 0 1"><site name="@m"/></body></worldbody>'
AT_SITE = ("accelerometer", "velocimeter", "gyro", "force", "torque", "magnetometer")
GEOMS = 'geom1="@a" geom2="@b" cutoff="1"'
RAILS = f"""<worldbody><geom type="capsule" size=".05 .2" euler="0 90 0" {SOLID}/>
<body name="@a" pos=".05 0 .098"><joint type="slide" axis="0 0 1" armature="200"/>
<geom type="capsule" size=".05 .2" euler="0 90 0" {SOLID}/></body></worldbody>"""

SPOOL = """<worldbody><site name="@o" pos=".5 0 1"/><body name="@a" pos="0 0 1">
<joint name="@a" axis="0 0 1"/><geom name="@w" type="cylinder" size=".1 .05"/>
<site name="@a" pos=".1 0 0"/></body></worldbody>
<tendon><spatial stiffness="20" springlength=".1"><site site="@a"/><geom geom="@w" turns="2"/>
<site site="@o"/></spatial></tendon>"""

MECHANISMS = {
    "hinge": arm('stiffness="3" springref="20" damping=".5" armature=".1" ref="5"', 'pos=".1 0 0"'),
    "limit": arm(LIMITED, 'range="-5 5" solreflimit="-500 -20" solimplimit=".5 .9 .1 .3 3"'),
    "narrow_limit": arm('range="-1 1" margin=".5"'),
    "falling_impedance": arm('range="-5 5" solimplimit=".95 .5 .5"'),
    "frictionloss": arm('frictionloss=".5"', 'frictionloss="2" solreffriction=".05 1"'),
    "slide": lump('type="slide" axis="1 0 1" stiffness="9" damping="2" range="-.1 .1"'),
    "ball": lump('type="ball" stiffness="2" damping=".1" range="0 15" frictionloss=".1"'),
    "free": lump('type="free"'),
    "spinning": lump('type="free"'),
    "damped_free": lump('type="free" stiffness="5" damping=".3" armature=".05"'),
    "carried_by_mocap": MOCAP.replace("</body>", '<body name="@a" pos="1 0 0"/></body>'),
    "flex": """<worldbody><flexcomp name="@f" dim="1" count="2 1 1" spacing=".1 .1 .1">
    <edge equality="true"/></flexcomp></worldbody>""",
    "gravcomp": arm(body='gravcomp=".7"'),
    "actuated_gravcomp": driven(
        "motor", on=arm('actuatorgravcomp="true" actuatorfrcrange="-2 2"', body='gravcomp="1"')
    ),
    "polynomial_spring": arm('stiffness="3 20 50"'),
    "polynomial_damper": arm('damping=".1 .5 .5"'),
    "ellipsoid_fluid": arm(geom='fluidshape="ellipsoid"'),
    "fixed_tendon": arm() + fixed('stiffness="9" damping=".5" springlength="-.1 .1" armature=".1"'),
    "tendon_limit": arm() + fixed('range="-.1 .1" margin=".02" frictionloss=".4"'),
    "spatial_tendon": arm() + spatial('stiffness="30" damping="3"'),
    "tendon_armature": arm() + spatial('armature="2"'),
    "cable": arm() + spatial('stiffness="30" damping="3" springlength="0 .7"'),
    "polynomial_tendon": arm() + fixed('stiffness="3 20 50" damping=".1 .5 .5"'),
    "pulley": arm()
    + spatial('stiffness="30"', '<site site="@a"/><pulley divisor="2"/><site site="@o"/>'),
    "sphere_wrap": wrapped("sphere"),
    "cylinder_wrap": wrapped("cylinder", 'sidesite="@s"'),
    "capstan": arm()
    + spatial('stiffness="30" springlength=".1"', '<site site="@a" capstan=".3"/>'),
    "across_trees": arm().replace("@b", "@c").replace("@a", "@b").replace("@o", "@p")
    + lump("")
    + fixed('damping="9"'),
    "spool": SPOOL,
    **{
        f"capstan_{x}": arm()
        + spatial(
            f'stiffness="30" springlength=".1" tensionref="{x}"', '<site site="@a" capstan=".3"/>'
        )
        for x in ("first", "last")
    },
    "motor": driven("motor", 'gear="3" forcerange="-.5 .5"'),
    "position": driven("position", 'kp="20" kv="3"'),
    "saturated_position": driven("position", 'kp="20" kv="9" forcerange="-2 2"'),
    "filtered_position": driven("position", 'kp="20" timeconst=".05"'),
    "velocity": driven("velocity", 'kv="3"'),
    "intvelocity": driven("intvelocity", 'kp="20" kv="1" actrange="-.2 .2"'),
    "damper": driven("damper", 'kv="9"'),
    "cylinder": driven("cylinder", 'timeconst=".1" area="3" bias="1 -2 -1"'),
    "muscle": driven("muscle", 'lengthrange="-1 1" force="5"'),
    "scaled_muscle": driven("muscle", 'lengthrange="-1 1"'),
    "affine_gain": driven("general", 'gaintype="affine" gainprm="2 1 -3" dyntype="filter"'),
    "actearly": driven("general", 'dyntype="filter" dynprm=".01" gainprm="9" actearly="true"'),
    "actuator_damping": driven("motor", 'damping="2" gear="2"'),
    "actuator_armature": driven("motor", 'armature=".3" gear="2"'),
    "actuator_group": driven("motor", 'gear="9" group="3"'),
    "pid": driven("pid", 'kp="20" kv="2" ki="5" input="pos"'),
    "dcmotor": driven("dcmotor", 'motorconst="1" resistance=".5"'),
    "tendon_motor": driven(
        "motor", 'gear="2"', arm() + fixed('actuatorfrcrange="-.5 .5"'), 'tendon="@t"'
    ),
    "site_motor": driven("motor", 'gear="1 2 3 .3 .2 .1"', target='site="@b"'),
    "refsite": driven("position", 'kp="9" gear="1 0 1 0 1 0"', target='site="@b" refsite="@a"'),
    "ball_servo": driven("position", 'kp="5" gear="1 .5 0"', lump('type="ball"')),
    "in_parent": driven("motor", 'gear="1 2 0"', lump('type="ball"'), 'jointinparent="@a"'),
    "free_motor": driven("motor", 'gear="9 0 3 1 0 1"', lump('type="free"'), 'jointinparent="@a"'),
    "slider_crank": driven("motor", 'cranklength="2"', target='cranksite="@b" slidersite="@o"'),
    "connect": equal('<connect body1="@b" anchor=".2 0 0" solref=".1 1"/>'),
    "site_connect": equal('<connect site1="@b" site2="@o" solref=".3 1"/>'),
    "weld": equal('<weld body1="@a" torquescale=".5" solref=".1 1"/>', lump('type="free"')),
    "mocap_weld": equal('<weld site1="@a" site2="@m" solref=".1 1"/>', lump('type="free"') + MOCAP),
    "joint_equality": equal('<joint joint1="@a" joint2="@b" polycoef=".1 .5 .3 0 0"/>'),
    "tendon_equality": equal(
        '<tendon tendon1="@t" tendon2="@tt"/>', arm() + fixed() + fixed("", "tt")
    ),
    "inactive_equality": equal('<joint joint1="@a" active="false"/>'),
}
SENSORS = {
    "site_sensors": sensed(*(f'{kind} site="@b"' for kind in AT_SITE)),
    "cutoffs": sensed(*(f'{kind} site="@b" cutoff=".3"' for kind in AT_SITE)),
    "noise": sensed('jointpos joint="@a" noise="1"', 'jointvel joint="@b" noise="1"', "clock"),
    "frames": in_frames(*(f"frame{x}" for x in ("pos", "quat", "xaxis", "yaxis", "zaxis"))),
    "frame_velocities": in_frames("framelinvel", "frameangvel"),
    "frame_accelerations": in_frames("framelinacc", "frameangacc", reference=False),
    "static_accelerometer": sensed(
        'accelerometer site="@o"', 'framelinacc objtype="site" objname="@o"'
    ),
    "subtrees": sensed(*(f'subtree{x} body="@a"' for x in ("com", "linvel", "angmom"))),
    "ball_sensors": sensed('ballquat joint="@a"', 'ballangvel joint="@a"', on=lump('type="ball"')),
    "drive_sensors": sensed(
        *(f'actuator{x} actuator="@u"' for x in ("pos", "vel", "frc")),
        *(f'tendon{x} tendon="@t"' for x in ("pos", "vel", "actuatorfrc")),
        'jointactuatorfrc joint="@a"',
        on=driven("motor", 'gear="2"', arm() + fixed(), 'tendon="@t"'),
    ),
    "force_with_tendon": sensed(
        'force site="@b"',
        'torque site="@b"',
        on=arm() + spatial('stiffness="90" springlength=".1"'),
    ),
    "force_with_connect": sensed('force site="@b"', 'torque site="@b"', on=MECHANISMS["connect"]),
    "force_with_weld": sensed(
        'force site="@b"', 'torque site="@b"', on=equal('<weld body1="@b" solref=".1 1"/>')
    ),
    "orthographic": sensed('camprojection site="@a" camera="@b"').replace(
        "<camera", '<camera projection="orthographic"'
    ),
    "camprojection": sensed('camprojection site="@a" camera="@b"'),
    "limit_sensors": sensed(
        *(f'jointlimit{x} joint="@a"' for x in ("pos", "vel", "frc")),
        *(f'tendonlimit{x} tendon="@t"' for x in ("pos", "vel", "frc")),
        on=arm(LIMITED) + fixed('range="-.1 .1"'),
    ),
    "insidesite": sensed('insidesite site="@a" objtype="site" objname="@b"'),
    "geom_distance": sensed(f"distance {GEOMS}", f"normal {GEOMS}", f"fromto {GEOMS}"),
    "energy": sensed("e_potential", "e_kinetic"),
    "user_sensor": sensed('user dim="1"'),
    "camera_rangefinder": sensed('rangefinder camera="@b"'),
    "ray_data": ranged("sphere", 'data="dist point normal"', 'euler="0 0 9"'),
    "ray_cutoff": ranged("box", 'cutoff=".1"'),
    **{f"ray_to_{shape}": ranged(shape) for shape in SHAPES},
}
CONTACTS = {
    **{
        f"condim_{x}": touching(below='condim="1"', above=f'condim="{x}" friction="1 .05 .02"')
        for x in (1, 3, 4, 6)
    },
    "margin": touching(below='margin=".01"', above='margin=".02"'),
    "gap": touching(below='margin=".01" gap=".005"'),
    "priority": touching(below='priority="1" friction=".2" solref=".05 .7"', above='condim="4"'),
    "mixing": touching(below='friction=".3" solref=".05 .7" solimp=".7 .8 .01"'),
    "direct_solref": touching(below='solref="-3000 -50"'),
    "pair": paired('condim="4" friction=".3 .8 .02" margin=".01" solref=".04 1"'),
    "solreffriction": paired('solreffriction=".1 1"'),
    "on_mocap": touching("sphere", "sphere")
    .replace('<geom name="@low"', '<body mocap="true" name="@m"><geom name="@low"')
    .replace('<body name="@dropped"', '</body><body name="@dropped"'),
    "slope": touching(below='euler="20 10 0"'),
    "parent_and_child": lump(
        "",
        f"""<geom size=".1" {SOLID}/><body name="@b" pos=".19 0 0">
        <joint type="slide" axis="1 0 0" armature="50"/><geom size=".1" {SOLID}/></body>""",
    ),
    "found_in_gap": sensed(
        'contact geom1="@up" data="found" num="2"', on=touching(below='gap=".05"')
    ),
    "parallel_capsules": RAILS,
    "surfacevel": touching(below='surfacevel="1 0 0 0 0 0"'),
    "geom_adhesion": touching(below='adhesion="20"'),
    "adhesion": touching()
    + '<actuator><adhesion body="@dropped" ctrlrange="0 1" gain="30"/></actuator>',
    **{f"touch_{x}": touch(x) for x in ("sphere", "capsule", "ellipsoid", "cylinder", "box")},
    "contact_sensor": sensed(
        'contact geom1="@up" geom2="@low" data="found force dist pos normal" reduce="mindist"',
        on=touching(),
    ),
    "contact_found": sensed('contact geom1="@up" data="found"', on=touching()),
    "contact_strongest": sensed(
        'contact geom1="@up" data="force torque" reduce="maxforce"', on=touching()
    ),
    "contact_slots": sensed('contact geom1="@up" data="found force" num="2"', on=touching()),
    "contact_netforce": sensed(
        'contact body1="@dropped" data="force torque" reduce="netforce"', on=touching()
    ),
}
PAIRS = {
    f"{lower}_{upper}": touching(lower, upper)
    for lower, upper in itertools.combinations_with_replacement(SHAPES, 2)
    if upper not in ("plane", "hfield")
}
PARTS = MECHANISMS | SENSORS | CONTACTS | PAIRS


def model_of(names, option="", flags=""):
    """These parts, which do not touch one another, and a motor for a task to control."""
    parts, bit = [], 1
    for name in (*names, "spare"):
        text = PARTS.get(name) or driven("motor", on=lump(""))
        parts.append(text.replace("@", f"{name}/").replace("BIT", str(bit)))
        bit <<= "BIT" in text
    return mujoco.MjModel.from_xml_string(
        f"""<mujoco><option timestep=".005" {option}><flag {flags}/></option>{ASSETS}
        <default><geom contype="0" conaffinity="0"/></default>{"".join(parts)}</mujoco>"""
    )


def task_of(model, fields=STATE_FIELDS + DERIVED_FIELDS, **changes):
    return envs.MujocoTask(
        name="Parts",
        model=model,
        reward=lambda before, action, after: 0.0,
        observe=lambda physics: {name: getattr(physics, name) for name in fields},
        **{"max_contacts": 200} | changes,
    )


@functools.cache
def states_of(name):
    """Random ones. A dropped body lands at random or flat, and has had some time to settle."""
    model, rng = model_of([name] if name in PARTS else []), np.random.default_rng(0)
    data, states = mujoco.MjData(model), []
    for index in range(COUNT):
        mujoco.mj_resetData(model, data)
        data.qvel = rng.normal(size=model.nv) * (20 if name == "spinning" else 1)
        data.act = rng.uniform(0, 0.3, model.na)
        if "@dropped" in PARTS.get(name, ""):
            _drop(model, data, rng, flat=index % 2, steps=index // 2 * 2)
        elif "BIT" not in PARTS.get(name, ""):
            mujoco.mj_integratePos(model, data.qpos, rng.normal(size=model.nv), 0.25)
        data.mocap_pos += 0.05 * rng.normal(size=data.mocap_pos.shape)
        spare = name in PARTS
        fields = {"qpos": data.qpos[: -1 if spare else None], "act": data.act}
        fields |= {"qvel": data.qvel[: -1 if spare else None], "mocap_pos": data.mocap_pos}
        states.append(jax.tree.map(np.array, fields))
    return jax.tree.map(lambda *x: np.stack(x), *states)


def _drop(model, data, rng, flat, steps):
    turn = rng.normal(size=4) * [1, 1 - flat, 1 - flat, 1]
    data.qpos[:7] = *rng.uniform(-0.02, 0.02, 2), 0.4, *turn / np.linalg.norm(turn)
    data.qvel *= 0.1
    while not data.ncon:
        data.qpos[2] -= 0.00173
        mujoco.mj_fwdPosition(model, data)
    mujoco.mj_step(model, data, steps)


def stepped(env, names):
    """What the task observes one step after each of the parts' states."""
    states = jax.tree.map(lambda *x: np.concatenate(x, 1), *map(states_of, (*names, "spare")))
    actions = np.random.default_rng(1).uniform(-1.3, 1.3, (COUNT, env.action_space.size))

    def step(key, given, action):
        fields = env._defaults | env._start_state(key) | given
        fields = {name: jnp.asarray(fields[name], float) for name in env._fields}
        seen = env.step(key, MujocoState(fields=fields, steps=0), action)[1].observation
        return {name: x for name, x in seen.items() if x.size}

    keys = jax.random.split(jax.random.key(0), COUNT)
    # On two cores, XLA can deadlock over batches of such large factorisations.
    width = None if env.physics == "mjx" else COUNT
    return jax.device_get(
        jax.lax.map(lambda x: step(*x), (keys, states, actions), batch_size=width)
    )


def errors_by_part(model, actual, expected):
    """{(part, field): each state's largest error, relative to 1 + the size of the field}."""

    def part(body):
        return owners[model.body_rootid[body]]

    names = [model.body(body).name for body in range(model.nbody)]
    owners = [name.partition("/")[0] for name in names]
    rows = {
        "qvel": map(part, model.dof_bodyid),
        "qfrc_actuator": map(part, model.dof_bodyid),
        "qpos": (
            part(model.jnt_bodyid[np.searchsorted(model.jnt_qposadr, i, "right") - 1])
            for i in range(model.nq)
        ),
        "sensordata": (
            model.sensor(i).name.partition("/")[0]
            for i in range(model.nsensor)
            for _ in range(model.sensor_dim[i])
        ),
    }
    errors = {}
    for field in expected.keys() - {"qacc_warmstart"}:
        ours, theirs = (np.reshape(x[field], (COUNT, -1)) for x in (actual, expected))
        if field in rows:
            labels = np.array(list(rows[field]))
        elif expected[field].shape[1:2] == (model.nbody,):
            labels = np.repeat(
                [part(x) for x in range(model.nbody)], theirs.shape[1] // model.nbody
            )
        else:
            labels = np.full(theirs.shape[1], "all")
        for label in set(labels):
            a, b = ours[:, labels == label], theirs[:, labels == label]
            errors[str(label), field] = abs(a - b).max(axis=1) / (1 + abs(b).max(axis=1))
    return errors
