<?xml version="1.0"?>
<!-- The trainer. It announces each model that it saves to the predictor of its namespace. -->
<launch>
  <arg name="data" description="A bag, a table, a directory of them, or a list as in [a, b]"/>
  <arg name="out" description="The model file to write; it must not exist"/>
  <arg name="plant" default="" description="quadruped, msd, structure or another registered plant, to use its namespace"/>
  <arg name="namespace" default="$(var plant)" description="Namespace of the node"/>
  <arg name="states" default="" description="Channel patterns, as in [/joint_states.position.*]; empty takes the default"/>
  <arg name="inputs" default="" description="Channel patterns of the inputs; empty takes the default"/>
  <arg name="kind" default="" description="koopman, bilinear, neural or linear; empty takes that of train_config, or else koopman"/>
  <arg name="budget" default="" description="Limit in seconds; empty trains until validation stops improving"/>
  <arg name="train_config" default="" description="YAML file of training settings"/>
  <arg name="autostart" default="true" description="Train at once, without a call to trainer/start"/>
  <arg name="after_bags" default="0" description="Train once the logger has finished this many bags; 0 is never"/>
  <arg name="exit_when_done" default="true" description="End the launch after the training that autostart or after_bags starts"/>
  <arg name="params" default="$(find-pkg-share koopman_ros)/config/nodes.yaml" description="ROS parameter file; its values override these arguments"/>

  <include file="$(dirname)/respawn.launch.xml"/>

  <node pkg="koopman_ros" exec="trainer_node" namespace="$(var namespace)" output="screen" respawn="true" respawn_delay="0.2">
    <env name="KOOPMAN_LAUNCH" value="$(var launch_id)"/>
    <param name="data" value="$(var data)" type="str"/>
    <param name="out" value="$(var out)" type="str"/>
    <param name="states" value="$(var states)" type="str"/>
    <param name="inputs" value="$(var inputs)" type="str"/>
    <param name="kind" value="$(var kind)" type="str"/>
    <param name="budget" value="$(var budget)"/>
    <param name="config" value="$(var train_config)" type="str"/>
    <param name="autostart" value="$(var autostart)"/>
    <param name="after_bags" value="$(var after_bags)"/>
    <param name="exit_when_done" value="$(var exit_when_done)"/>
    <param from="$(var params)"/>
  </node>
</launch>
