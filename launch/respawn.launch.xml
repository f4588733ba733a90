<?xml version="1.0"?>
<!-- Included by the files that respawn their nodes. It ends the launch when one of those finishes or rejects its input. -->
<launch>
  <!-- The process is started once, however often this file is included. -->
  <group scoped="false" if="$(eval &quot;'$(var launch_id none)' == 'none'&quot;)">
    <let name="launch_id" value="$(anon launch)"/>
    <include file="$(dirname)/exit_status.launch.py"/>
    <node pkg="koopman_ros" exec="launch_end" on_exit="shutdown">
      <env name="KOOPMAN_LAUNCH" value="$(var launch_id)"/>
    </node>
  </group>
</launch>
