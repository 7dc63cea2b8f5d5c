"""The parts of a model that `agreement` was written for. MuJoCo adds others in most versions."""

from collections.abc import Iterator

import mujoco
import numpy as np

# Appearance, what the compiler derives for its own use, and features that are refused whole.
_PREFIXES = "_ flex skin tex_ mat_ light_ name mesh_ bvh_ oct_ plugin efm"
_OPTIONS = """
ccd_iterations ccd_tolerance cone density disableactuator disableflags enableflags fricmix gravity
impratio integrator iterations jacobian ls_iterations ls_tolerance magnetic noslip_iterations
noslip_tolerance o_friction o_margin o_solimp o_solref sdf_initpoints sdf_iterations sleep_tolerance
solmix solver timestep tolerance viscosity wind
"""
_ARRAYS = """
B_colind B_rowadr B_rownnz D_colind D_diag D_rowadr D_rownnz M_colind M_rowadr M_rownnz
actuator_acc0 actuator_actadr actuator_actearly actuator_actlimited actuator_actnum
actuator_actrange actuator_armature actuator_biasprm actuator_biastype actuator_cranklength
actuator_ctrladr actuator_ctrllimited actuator_ctrlnum actuator_ctrlrange actuator_ctrlspec
actuator_damping actuator_dampingpoly actuator_delay actuator_dynprm actuator_dyntype
actuator_forcelimited actuator_forcerange actuator_gainprm actuator_gaintype actuator_gear
actuator_group actuator_history actuator_historyadr actuator_length0 actuator_lengthrange
actuator_outadr actuator_outnum actuator_plugin actuator_trnid actuator_trntype actuator_user
body_bvhadr body_bvhnum body_conaffinity body_contype body_dofadr body_dofnum body_geomadr
body_geomnum body_gravcomp body_inertia body_invweight0 body_ipos body_iquat body_jntadr body_jntnum
body_margin body_mass body_mocapid body_parentid body_plugin body_pos body_quat body_rootid
body_sameframe body_simple body_subtreemass body_treeid body_user body_weldid cam_bodyid
cam_distortion cam_fovy cam_intrinsic cam_ipd cam_mat0 cam_mode cam_output cam_pos cam_pos0
cam_poscom0 cam_projection cam_quat cam_resolution cam_sensorsize cam_targetbodyid cam_user
cap_tendonid dof_M0 dof_Madr dof_armature dof_bodyid dof_damping dof_dampingpoly dof_frictionloss
dof_invweight0 dof_jntid dof_length dof_parentid dof_simplenum dof_solimp dof_solref dof_treeid
eq_active0 eq_data eq_obj1id eq_obj2id eq_objtype eq_solimp eq_solref eq_type exclude_signature
geom_aabb geom_adhesion geom_bodyid geom_castshadow geom_conaffinity geom_condim geom_contype
geom_dataid geom_fluid geom_friction geom_gap geom_group geom_margin geom_matid geom_plugin geom_pos
geom_priority geom_quat geom_rbound geom_rgba geom_sameframe geom_size geom_solimp geom_solref
geom_surfacevel geom_type geom_user hfield_adr hfield_data hfield_ncol hfield_nrow hfield_pathadr
hfield_size jnt_actfrclimited jnt_actfrcrange jnt_actgravcomp jnt_actuatorid jnt_axis jnt_bodyid
jnt_dofadr jnt_group jnt_limited jnt_margin jnt_plasticadr jnt_pos jnt_qposadr jnt_range jnt_solimp
jnt_solref jnt_springyield jnt_stiffness jnt_stiffnesspoly jnt_type jnt_user key_act key_ctrl
key_mpos key_mquat key_plastic key_qpos key_qvel key_time mapD2M mapM2D mapM2M numeric_adr
numeric_data numeric_size pair_adhesion pair_dim pair_friction pair_gap pair_geom1 pair_geom2
pair_margin pair_signature pair_solimp pair_solref pair_solreffriction qpos0 qpos_spring sensor_adr
sensor_cutoff sensor_datatype sensor_delay sensor_dim sensor_history sensor_historyadr
sensor_interval sensor_intprm sensor_needstage sensor_noise sensor_objid sensor_objtype
sensor_plugin sensor_refid sensor_reftype sensor_type sensor_user site_bodyid site_dataid site_group
site_matid site_pos site_quat site_rgba site_sameframe site_size site_type site_user ten_J_colind
ten_J_rowadr ten_J_rownnz tendon_actfrclimited tendon_actfrcrange tendon_actuatorid tendon_adr
tendon_armature tendon_capadr tendon_capnum tendon_damping tendon_dampingpoly tendon_frictionloss
tendon_group tendon_invweight0 tendon_length0 tendon_lengthspring tendon_limited tendon_margin
tendon_matid tendon_num tendon_plasticadr tendon_range tendon_rgba tendon_slipadr tendon_solimp_fri
tendon_solimp_lim tendon_solref_fri tendon_solref_lim tendon_springyield tendon_stiffness
tendon_stiffnesspoly tendon_tensionref tendon_treeid tendon_treenum tendon_type tendon_user
tendon_width text_adr text_size tree_bodyadr tree_bodynum tree_dofadr tree_dofnum tree_sleep_policy
tuple_adr tuple_objid tuple_objprm tuple_objtype tuple_size wrap_capstan wrap_objid wrap_prm
wrap_type
"""


def newer_settings(model: mujoco.MjModel) -> Iterator[str]:
    """Unknown options that are not at their default, and unknown arrays that are not zeros."""
    defaults = mujoco.MjOption()
    for name in sorted(set(dir(model.opt)) - set(_OPTIONS.split())):
        if name[0] != "_" and np.any(getattr(model.opt, name) != getattr(defaults, name)):
            yield name
    for name in sorted(set(dir(model)) - set(_ARRAYS.split())):
        if name.startswith(tuple(_PREFIXES.split())):
            continue
        if isinstance(values := getattr(model, name), np.ndarray) and values.any():
            yield name
