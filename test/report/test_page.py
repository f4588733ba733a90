"""The HTML report and its scores."""

import base64
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from loaded_spring import DT, simulate_spring

import koopman_ros as kr

STATE_NAMES = ["<script>alert(1)</script>", '$\\x$ & "膝"\x07']
GAIT = "<b>$trot$</b>"


class ParsedPage(HTMLParser):
    """The tags, the text and the URLs of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.urls = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + "\n"

    def extract_figure_text(self):
        images = (base64.b64decode(url.removeprefix("data:image/svg+xml;base64,")) for url in self.urls)
        return {text for image in images for text in ElementTree.fromstring(image).itertext()}


def create_dataset_with_markup(states, inputs):
    data = kr.Dataset.from_arrays(states, inputs, DT, STATE_NAMES, ["<img src=x>"])
    return replace(data, episodes=[replace(episode, info={"gait": GAIT}) for episode in data.episodes])


def create_dataset_with_noise_channel(seed, episodes):
    states, inputs = simulate_spring(seed, episodes)
    noise = 1e-5 * np.random.default_rng(seed).normal(size=inputs.shape)
    return kr.Dataset.from_arrays(np.dstack([states, noise]), inputs, DT)


@pytest.mark.filterwarnings("error")
def test_page_is_self_contained_and_escapes_names(tmp_path):
    model = kr.train(create_dataset_with_markup(*simulate_spring(0, 10)), "linear", history=2)
    model.scores["curve"] += [[10, 0.5], [20, 0.1]]
    states, inputs = simulate_spring(1)
    path = tmp_path / "report.html"
    evaluation = kr.save_report(
        model, create_dataset_with_markup(states, inputs + 9), path, title="<i>title</i>"
    )
    page = ParsedPage(path)

    assert not page.tags & {"script", "link", "i", "b"}
    assert [url[:5] for url in page.urls] == ["data:"] * 10
    assert {STATE_NAMES[0], STATE_NAMES[1].replace("\x07", " "), GAIT} <= page.extract_figure_text()
    assert "<img src=x> is beyond its range" in page.text
    assert f"\n{evaluation.nmse:.4g}\n" in page.text
    assert f"\n{model.spectrum().modes[0].frequency:.4g}\n" in page.text
    with pytest.raises(kr.KoopmanError, match="already exists"):
        kr.save_report(model, create_dataset_with_markup(states, inputs), path)


def test_low_energy_channel_does_not_dominate_energy_weighted_nmse():
    model = kr.train(create_dataset_with_noise_channel(0, 10), "linear", history=2, weighting="energy")
    evaluation = kr.evaluate(model, create_dataset_with_noise_channel(1, 2))
    expected = evaluation.squared_errors["model"].mean(axis=0).sum() / np.sum(model.state_std**2)
    assert evaluation.nmse == pytest.approx(expected)
    assert evaluation.to_dict()["nmse_by_channel"]["x2"] > 0.9
    assert evaluation.health["ok"]


@pytest.mark.filterwarnings("error")
def test_report_accepts_two_rows_with_one_varying_channel(tmp_path):
    data = kr.Dataset.from_arrays(np.stack([0.9 ** np.arange(45), np.ones(45)], axis=1))
    short_data = replace(data, episodes=[data.episodes[0][:2]])
    kr.save_report(kr.train(data, "linear"), short_data, tmp_path / "report.html")
    assert "too few rows" in ParsedPage(tmp_path / "report.html").text
