<?xml version="1.0"?>
<!-- Plays a bag into the predictor on topics under /replay, with the recorded commands as the plan. Ends with the bag. -->
<launch>
  <arg name="bag" description="A bag, or a directory of them"/>
  <arg name="model" description="Model file"/>
  <arg name="plant" default="" description="quadruped, msd, structure or another registered plant, to use its namespace"/>
  <arg name="namespace" default="$(var plant)" description="Namespace of the nodes and their topics"/>
  <arg name="rate" default="1.0" description="Speed relative to the recording"/>
  <arg name="steps" default="50" description="Steps per forecast"/>
  <arg name="params" default="$(find-pkg-share koopman_ros)/config/nodes.yaml" description="ROS parameter file; its values override these arguments"/>

  <include file="$(dirname)/predict.launch.xml">
    <arg name="replay" value="true"/>
  </include>

  <node pkg="koopman_ros" exec="replay_node" namespace="$(var namespace)" output="screen" on_exit="shutdown">
    <param name="bag" value="$(var bag)" type="str"/>
    <param name="model" value="$(var model)" type="str"/>
    <param name="rate" value="$(var rate)"/>
    <param name="plan_steps" value="$(var steps)"/>
    <param from="$(var params)"/>
  </node>
</launch>
