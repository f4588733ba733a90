<?xml version="1.0"?>
<!-- A 12 kg quadruped with 0.2 m leg links. Each link is one solid shape of uniform density, and has
     that shape's inertia. x is forward, y left and z up; at zero angles the legs point straight down. -->
<robot name="quadruped">
  <material name="blue"><color rgba="0.16 0.42 0.70 1"/></material>
  <material name="dark"><color rgba="0.22 0.23 0.26 1"/></material>
  <material name="light"><color rgba="0.75 0.77 0.80 1"/></material>

  <link name="base_link">
    <visual><origin xyz="0 0 0" rpy="0 0 0"/><geometry><box size="0.36 0.16 0.1"/></geometry><material name="blue"/></visual>
    <collision><origin xyz="0 0 0" rpy="0 0 0"/><geometry><box size="0.36 0.16 0.1"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 0"/><mass value="6.0"/>
      <inertia ixx="0.0178" iyy="0.0698" izz="0.0776" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>

  <joint name="FL_hip_joint" type="revolute">
    <parent link="base_link"/><child link="FL_hip"/><origin xyz="0.2 0.05 0"/>
    <axis xyz="1 0 0"/><limit lower="-0.8" upper="0.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="FL_hip">
    <visual><origin xyz="0 0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry></collision>
    <inertial>
      <origin xyz="0 0.025 0"/><mass value="0.6"/>
      <inertia ixx="0.00048375" iyy="0.0006075" izz="0.00048375" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FL_thigh_joint" type="revolute">
    <parent link="FL_hip"/><child link="FL_thigh"/><origin xyz="0 0.07 0"/>
    <axis xyz="0 1 0"/><limit lower="-1.0" upper="2.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="FL_thigh">
    <visual><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.1"/><mass value="0.6"/>
      <inertia ixx="0.002045" iyy="0.00208" izz="0.000125" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FL_calf_joint" type="revolute">
    <parent link="FL_thigh"/><child link="FL_calf"/><origin xyz="0 0 -0.2"/>
    <axis xyz="0 1 0"/><limit lower="-2.7" upper="-0.5" effort="33.5" velocity="21"/>
  </joint>
  <link name="FL_calf">
    <visual><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.09"/><mass value="0.22"/>
      <inertia ixx="0.000601333" iyy="0.000601333" izz="1.46667e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FL_foot_joint" type="fixed">
    <parent link="FL_calf"/><child link="FL_foot"/><origin xyz="0 0 -0.2"/>
  </joint>
  <link name="FL_foot">
    <visual><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.08"/>
      <inertia ixx="1.28e-05" iyy="1.28e-05" izz="1.28e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>

  <joint name="FR_hip_joint" type="revolute">
    <parent link="base_link"/><child link="FR_hip"/><origin xyz="0.2 -0.05 0"/>
    <axis xyz="1 0 0"/><limit lower="-0.8" upper="0.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="FR_hip">
    <visual><origin xyz="0 -0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 -0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry></collision>
    <inertial>
      <origin xyz="0 -0.025 0"/><mass value="0.6"/>
      <inertia ixx="0.00048375" iyy="0.0006075" izz="0.00048375" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FR_thigh_joint" type="revolute">
    <parent link="FR_hip"/><child link="FR_thigh"/><origin xyz="0 -0.07 0"/>
    <axis xyz="0 1 0"/><limit lower="-1.0" upper="2.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="FR_thigh">
    <visual><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.1"/><mass value="0.6"/>
      <inertia ixx="0.002045" iyy="0.00208" izz="0.000125" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FR_calf_joint" type="revolute">
    <parent link="FR_thigh"/><child link="FR_calf"/><origin xyz="0 0 -0.2"/>
    <axis xyz="0 1 0"/><limit lower="-2.7" upper="-0.5" effort="33.5" velocity="21"/>
  </joint>
  <link name="FR_calf">
    <visual><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.09"/><mass value="0.22"/>
      <inertia ixx="0.000601333" iyy="0.000601333" izz="1.46667e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="FR_foot_joint" type="fixed">
    <parent link="FR_calf"/><child link="FR_foot"/><origin xyz="0 0 -0.2"/>
  </joint>
  <link name="FR_foot">
    <visual><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.08"/>
      <inertia ixx="1.28e-05" iyy="1.28e-05" izz="1.28e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>

  <joint name="RL_hip_joint" type="revolute">
    <parent link="base_link"/><child link="RL_hip"/><origin xyz="-0.2 0.05 0"/>
    <axis xyz="1 0 0"/><limit lower="-0.8" upper="0.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="RL_hip">
    <visual><origin xyz="0 0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry></collision>
    <inertial>
      <origin xyz="0 0.025 0"/><mass value="0.6"/>
      <inertia ixx="0.00048375" iyy="0.0006075" izz="0.00048375" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RL_thigh_joint" type="revolute">
    <parent link="RL_hip"/><child link="RL_thigh"/><origin xyz="0 0.07 0"/>
    <axis xyz="0 1 0"/><limit lower="-1.0" upper="2.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="RL_thigh">
    <visual><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.1"/><mass value="0.6"/>
      <inertia ixx="0.002045" iyy="0.00208" izz="0.000125" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RL_calf_joint" type="revolute">
    <parent link="RL_thigh"/><child link="RL_calf"/><origin xyz="0 0 -0.2"/>
    <axis xyz="0 1 0"/><limit lower="-2.7" upper="-0.5" effort="33.5" velocity="21"/>
  </joint>
  <link name="RL_calf">
    <visual><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.09"/><mass value="0.22"/>
      <inertia ixx="0.000601333" iyy="0.000601333" izz="1.46667e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RL_foot_joint" type="fixed">
    <parent link="RL_calf"/><child link="RL_foot"/><origin xyz="0 0 -0.2"/>
  </joint>
  <link name="RL_foot">
    <visual><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.08"/>
      <inertia ixx="1.28e-05" iyy="1.28e-05" izz="1.28e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>

  <joint name="RR_hip_joint" type="revolute">
    <parent link="base_link"/><child link="RR_hip"/><origin xyz="-0.2 -0.05 0"/>
    <axis xyz="1 0 0"/><limit lower="-0.8" upper="0.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="RR_hip">
    <visual><origin xyz="0 -0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 -0.025 0" rpy="1.5707963 0 0"/><geometry><cylinder radius="0.045" length="0.06"/></geometry></collision>
    <inertial>
      <origin xyz="0 -0.025 0"/><mass value="0.6"/>
      <inertia ixx="0.00048375" iyy="0.0006075" izz="0.00048375" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RR_thigh_joint" type="revolute">
    <parent link="RR_hip"/><child link="RR_thigh"/><origin xyz="0 -0.07 0"/>
    <axis xyz="0 1 0"/><limit lower="-1.0" upper="2.8" effort="33.5" velocity="21"/>
  </joint>
  <link name="RR_thigh">
    <visual><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.1" rpy="0 0 0"/><geometry><box size="0.04 0.03 0.2"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.1"/><mass value="0.6"/>
      <inertia ixx="0.002045" iyy="0.00208" izz="0.000125" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RR_calf_joint" type="revolute">
    <parent link="RR_thigh"/><child link="RR_calf"/><origin xyz="0 0 -0.2"/>
    <axis xyz="0 1 0"/><limit lower="-2.7" upper="-0.5" effort="33.5" velocity="21"/>
  </joint>
  <link name="RR_calf">
    <visual><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry><material name="light"/></visual>
    <collision><origin xyz="0 0 -0.09" rpy="0 0 0"/><geometry><box size="0.02 0.02 0.18"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 -0.09"/><mass value="0.22"/>
      <inertia ixx="0.000601333" iyy="0.000601333" izz="1.46667e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="RR_foot_joint" type="fixed">
    <parent link="RR_calf"/><child link="RR_foot"/><origin xyz="0 0 -0.2"/>
  </joint>
  <link name="RR_foot">
    <visual><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry><material name="dark"/></visual>
    <collision><origin xyz="0 0 0" rpy="0 0 0"/><geometry><sphere radius="0.02"/></geometry></collision>
    <inertial>
      <origin xyz="0 0 0"/><mass value="0.08"/>
      <inertia ixx="1.28e-05" iyy="1.28e-05" izz="1.28e-05" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
</robot>
