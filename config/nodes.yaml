# Node parameters that the launch files have no argument for, at their defaults. Copy this file, and pass
# the copy as params:=FILE. It may set any parameter, and takes precedence over the launch arguments.

/**/logger:
  ros__parameters:
    exclude: [/rosout, /parameter_events, /clock, /diagnostics, forecast/*, bags, model]

/**/predictor:
  ros__parameters:
    follow_trainer: true
    max_lag: 0.1

/**/replay:
  ros__parameters:
    subscribers: 1
