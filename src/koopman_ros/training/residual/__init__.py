"""A bagged ensemble of small networks that learns the multi-step error of a least-squares model.

That base model stays fixed: it is linear or, for the neural kind, a sparse NARX model. Each member adds a few
decaying modes to its latent state, and a correction to its output. `features` prepares the data, `network`
defines the members, `learner` trains them, `export` merges them into one model, and `stage` decides when the
ensemble applies.
"""
