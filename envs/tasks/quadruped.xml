<!-- A robot of 11 kg with three position servos in each leg. x points forward, and y left. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <visual><headlight ambient=".35 .35 .35" diffuse=".3 .3 .3" specular="0 0 0"/></visual>

  <default>
    <!-- Parts touch the floor, and not each other. -->
    <geom contype="0" conaffinity="0" rgba=".25 .27 .3 1"/>
    <joint axis="0 1 0" damping="0.1" armature="0.01"/>
    <position kp="35" kv="0.8" forcerange="-24 24" inheritrange="1"/>
    <default class="roll"><joint axis="1 0 0" range="-0.7 0.7"/></default>
    <default class="pitch"><joint range="-0.6 2.2"/></default>
    <default class="knee"><joint range="-2.6 -0.6"/></default>
    <default class="hip"><geom type="sphere" size=".045" mass=".5"/></default>
    <default class="thigh">
      <geom type="capsule" fromto="0 0 0 0 0 -.2" size=".022" mass=".7" contype="1"
            rgba=".9 .55 .15 1"/>
    </default>
    <default class="shin">
      <geom type="capsule" fromto="0 0 0 0 0 -.2" size=".012" mass=".15"/>
    </default>
    <default class="foot">
      <!-- With the higher priority, the friction of a foot is that of its contact. -->
      <geom type="sphere" pos="0 0 -.2" size=".022" mass=".05" contype="1" priority="1"
            friction=".8"/>
    </default>
  </default>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1=".55 .7 .9" rgb2=".9 .93 .97" width="32"
             height="32"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1=".78 .8 .82" rgb2=".62 .66 .7"
             width="64" height="64"/>
    <material name="floor" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>

  <worldbody>
    <light directional="true" dir="-.2 .4 -1" diffuse=".5 .5 .5" specular="0 0 0"/>
    <geom name="floor" type="plane" size="0 0 .1" conaffinity="1" material="floor" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.45">
      <freejoint name="root"/>
      <camera name="follow" mode="trackcom" pos="0.6 -1.2 0.5" xyaxes="2 1 0 -0.17 0.34 1"/>
      <geom name="torso" type="capsule" fromto="-.15 0 0 .15 0 0" size=".07" mass="5.3" contype="1"
            rgba=".9 .55 .15 1"/>
      <geom name="head" type="sphere" pos=".24 0 .035" size=".04" mass=".1"/>
      <body name="front_left_hip" pos="0.19 0.075 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_left_thigh" pos="0 0.07 0">
          <joint name="front_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_left_shin" pos="0 0 -0.2">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="front_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.19 -0.075 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_right_thigh" pos="0 -0.07 0">
          <joint name="front_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_right_shin" pos="0 0 -0.2">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="front_right_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.19 0.075 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_left_thigh" pos="0 0.07 0">
          <joint name="rear_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_left_shin" pos="0 0 -0.2">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="rear_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.19 -0.075 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_right_thigh" pos="0 -0.07 0">
          <joint name="rear_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_right_shin" pos="0 0 -0.2">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="rear_right_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position name="front_left_roll" joint="front_left_roll" class="roll"/>
    <position name="front_left_pitch" joint="front_left_pitch" class="pitch"/>
    <position name="front_left_knee" joint="front_left_knee" class="knee"/>
    <position name="front_right_roll" joint="front_right_roll" class="roll"/>
    <position name="front_right_pitch" joint="front_right_pitch" class="pitch"/>
    <position name="front_right_knee" joint="front_right_knee" class="knee"/>
    <position name="rear_left_roll" joint="rear_left_roll" class="roll"/>
    <position name="rear_left_pitch" joint="rear_left_pitch" class="pitch"/>
    <position name="rear_left_knee" joint="rear_left_knee" class="knee"/>
    <position name="rear_right_roll" joint="rear_right_roll" class="roll"/>
    <position name="rear_right_pitch" joint="rear_right_pitch" class="pitch"/>
    <position name="rear_right_knee" joint="rear_right_knee" class="knee"/>
  </actuator>

  <keyframe>
    <key name="home" qpos="0 0 0.29  1 0 0 0  0 .9 -1.7  0 .9 -1.7  0 .9 -1.7  0 .9 -1.7"
         ctrl="0 .9 -1.7  0 .9 -1.7  0 .9 -1.7  0 .9 -1.7"/>
  </keyframe>
</mujoco>
