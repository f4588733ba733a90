"""Reading logs into a `Dataset`, in two passes.

`discovery` finds the logs, `opening` opens each as a `LogSource`, and `joining` merges the tables of one run.
The first pass (`channel_scan`) collects channel statistics, from which `channel_selection` selects channels
and `resampling_rules` derives their rules. The second pass (`episode_builder`) resamples the selected
channels. `reading` runs these steps, and `summary` adds the `proposal` of `koopman inspect`.
"""
