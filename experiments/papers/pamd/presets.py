"""SAC from pixels on each MuJoCo task. The CPU's settings were tuned on CartpoleSwingup alone."""

from typing import Any

from jaxrl.control import DBC, PAMD, MICo, PixelSAC, SimSR
from jaxrl.core import override
from jaxrl.envs import MujocoTask, Pixels
from jaxrl.envs.factory import call_factory
from jaxrl.envs.tasks.catalog import check_has_camera, playground_names
from jaxrl.experiments.presets.accelerator import replaying
from jaxrl.experiments.presets.method import OTHER_TASK, Method, Preset, Target
from jaxrl.nn.convolutions import ConvNet
from jaxrl.nn.networks import MLP, LayerNormMLP

_PAPER_STEPS = {"CartpoleBalance": 200_000, "CartpoleSwingup": 200_000, "FingerSpin": 150_000}
_PAPER_STEPS |= {"HopperHop": 2_000_000, "WalkerRun": 500_000}
_CPU_STEPS = {"CartpoleBalance": 80_000, "CartpoleSwingup": 80_000}
# About 1 over the reward of a good step, where that is far from the Control Suite's 1.
_REWARD_SCALES = {
    **dict.fromkeys(("Ant-v5", "HalfCheetah-v5", "Humanoid-v5"), 0.1),
    **dict.fromkeys(("Hopper-v5", "Walker2d-v5", "Quadruped"), 0.25),
}

_SMALL_LAYERS = MLP(hidden_sizes=(128, 128), activation="relu")
_CPU: dict[str, Any] = {
    "encoder": ConvNet(channels=(16, 32), kernel_sizes=(4, 2), strides=(4, 2), center_init=False),
    "latent_size": 16,
    "actor": _SMALL_LAYERS,
    "critic": _SMALL_LAYERS,
    "num_envs": 16,
    "num_updates": 4,
    "batch_size": 64,
    "warmup_steps": 2000,
    "gamma": 0.96,
    "polyak_rate": 0.04,
    "encoder_polyak_rate": 0.04,
    "normalize_observations": True,
    "eval_episodes": 10,
}
_SMALL_MODELS: dict[str, dict[str, Any]] = {
    "dbc": {"model": LayerNormMLP(hidden_sizes=(64,), activation="relu")},
    "simsr": {"model": MLP(hidden_sizes=(64, 64), activation="relu"), "num_models": 2},
    "mico": {"target_period": 1000},
}


def shrunk(algorithm: PixelSAC) -> PixelSAC:
    """An algorithm with the CPU's sizes."""
    plug_in = algorithm.representation
    if plug_in:
        plug_in = override(plug_in, _SMALL_MODELS[plug_in.name])
    if plug_in and getattr(plug_in, "distance", None):
        plug_in = override(plug_in, {"distance.hidden_sizes": (32, 32)})
    return algorithm.replace(**_CPU, representation=plug_in)


def paper_steps(task: str) -> int:
    """The paper's budget, or on other tasks its usual one."""
    return _PAPER_STEPS.get(task, 1_000_000)


def camera(task: str, on_cpu: bool) -> Pixels:
    """How the task is filmed: on an accelerator, as in the paper."""
    repeat = 2 if task.startswith(("Finger", "Walker")) else 4
    if task not in playground_names():
        repeat = 1  # Their steps are already long.
    if not on_cpu:
        return Pixels(action_repeat=repeat)
    small = Pixels(size=32, grayscale=True, action_repeat=repeat)
    # From the fixed camera the pole is a pixel wide, and the cart can leave the frame.
    return small.replace(camera="lookatcart", action_repeat=8) if "Cartpole" in task else small


def _preset(algorithm: PixelSAC, target: Target) -> Preset:
    task = target.task
    if task != OTHER_TASK:
        check_has_camera(task)
    pixels = camera(task, target.on_cpu)
    if algorithm.representation:
        # Short runs learn sooner if a whole step, not each repeat, pays at most 1.
        repeats = pixels.action_repeat if target.on_cpu else 1
        algorithm = override(algorithm, {"reward_scale": _REWARD_SCALES.get(task, 1.0) / repeats})
    if target.on_cpu:
        algorithm, steps = shrunk(algorithm), _CPU_STEPS.get(task, 300_000)
    else:
        algorithm = algorithm.replace(**replaying(num_envs=8, updates_a_step=8))
        steps = paper_steps(task)
    # Any other task must bring its own frames.
    is_drawn = task != OTHER_TASK or isinstance(call_factory(target.source, {})[0], MujocoTask)
    return Preset(algorithm=algorithm, steps=steps, pixels=pixels if is_drawn else None)


def _method(algorithm: PixelSAC) -> Method:
    return Method(defaults=algorithm.replace, preset=lambda target: _preset(algorithm, target))


pixel_sac = _method(PixelSAC())
dbc = _method(PixelSAC(representation=DBC()))
dbc_pamd = _method(PixelSAC(representation=DBC(distance=PAMD())))
simsr = _method(PixelSAC(representation=SimSR()))
simsr_pamd = _method(PixelSAC(representation=SimSR(distance=PAMD())))
mico = _method(PixelSAC(representation=MICo()))
