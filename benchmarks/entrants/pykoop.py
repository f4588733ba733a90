"""pykoop's EDMD on a delay embedding of standardised channels. The closed-form fit ignores the budget."""

import numpy as np
import pykoop
from sklearn.preprocessing import StandardScaler

DELAY_COUNT = 10
RIDGE = 1.0

pykoop.set_config(skip_validation=True)  # as pykoop recommends for fast prediction


def fit_pipeline(regressor, rows, input_count):
    lifting_functions = [("delays", pykoop.DelayLiftingFn(DELAY_COUNT, DELAY_COUNT))]
    pipeline = pykoop.KoopmanPipeline(lifting_functions, regressor)
    return pipeline.fit(rows, n_inputs=input_count, episode_feature=True)


def import_dependencies():
    """Do nothing, since pykoop has no lazy imports."""


def train_model(kind, data, budget, seed, model_path):
    episodes = [np.hstack([episode.states, episode.inputs]) for episode in data.episodes]
    scaler = StandardScaler().fit(np.vstack(episodes))
    indexed_episodes = [(index, scaler.transform(episode)) for index, episode in enumerate(episodes)]
    rows = pykoop.combine_episodes(indexed_episodes, True)
    pipeline = fit_pipeline(pykoop.Edmd(alpha=RIDGE), rows, len(data.input_names))
    with model_path.open("wb") as stream:
        np.savez(stream, pipeline.regressor_.coef_, scaler.mean_, scaler.scale_, len(data.state_names))


def load_forecast(kind, model_path):
    coefficients, mean, std, state_count = np.load(model_path).values()
    placeholder_rows = np.zeros((2 * DELAY_COUNT, 1 + len(mean)))
    pipeline = fit_pipeline(
        pykoop.DataRegressor(coefficients), placeholder_rows, int(len(mean) - state_count)
    )
    state_mean, input_mean = np.split(mean, [state_count])
    state_std, input_std = np.split(std, [state_count])

    def compute_forecast(states, inputs, steps):
        if states.ndim == 3:
            return np.array([compute_forecast(*window, steps) for window in zip(states, inputs, strict=True)])
        history = (states[-DELAY_COUNT - 1 :] - state_mean) / state_std
        # pykoop requires an input at the last state's row too, which has no effect.
        padded_inputs = np.vstack([inputs[-DELAY_COUNT - steps :], inputs[-1:]])
        normalized_inputs = (padded_inputs - input_mean) / input_std
        trajectory = pipeline.predict_trajectory(
            history, normalized_inputs, relift_state=False, episode_feature=False
        )
        return trajectory[-steps:] * state_std + state_mean

    return compute_forecast
