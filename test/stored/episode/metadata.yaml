rosbag2_bagfile_information:
  version: 5
  storage_identifier: mcap
  starting_time:
    nanoseconds_since_epoch: 1799354350899948674
  duration:
    nanoseconds: 3098241616
  message_count: 102
  topics_with_message_count:
  - topic_metadata:
      name: /msd/episode
      type: std_msgs/msg/String
      serialization_format: cdr
      offered_qos_profiles: "- history: 1\n  depth: 10\n  reliability: 1\n  durability:\
        \ 1\n  deadline:\n    sec: 9223372036\n    nsec: 854775807\n  lifespan:\n\
        \    sec: 9223372036\n    nsec: 854775807\n  liveliness: 1\n  liveliness_lease_duration:\n\
        \    sec: 9223372036\n    nsec: 854775807\n  avoid_ros_namespace_conventions:\
        \ false"
    message_count: 2
  - topic_metadata:
      name: /msd/joint_states
      type: sensor_msgs/msg/JointState
      serialization_format: cdr
      offered_qos_profiles: "- history: 1\n  depth: 10\n  reliability: 1\n  durability:\
        \ 2\n  deadline:\n    sec: 9223372036\n    nsec: 854775807\n  lifespan:\n\
        \    sec: 9223372036\n    nsec: 854775807\n  liveliness: 1\n  liveliness_lease_duration:\n\
        \    sec: 9223372036\n    nsec: 854775807\n  avoid_ros_namespace_conventions:\
        \ false"
    message_count: 50
  - topic_metadata:
      name: /msd/command
      type: sensor_msgs/msg/JointState
      serialization_format: cdr
      offered_qos_profiles: "- history: 1\n  depth: 10\n  reliability: 1\n  durability:\
        \ 2\n  deadline:\n    sec: 9223372036\n    nsec: 854775807\n  lifespan:\n\
        \    sec: 9223372036\n    nsec: 854775807\n  liveliness: 1\n  liveliness_lease_duration:\n\
        \    sec: 9223372036\n    nsec: 854775807\n  avoid_ros_namespace_conventions:\
        \ false"
    message_count: 50
  compression_format: ''
  compression_mode: ''
  relative_file_paths:
  - episode_00000_0.mcap
  files:
  - path: episode_00000_0.mcap
    starting_time:
      nanoseconds_since_epoch: 1799354350899948674
    duration:
      nanoseconds: 3098241616
    message_count: 102
