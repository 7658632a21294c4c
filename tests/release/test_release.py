"""What was released keeps working: each tests/data/release-* folder is held against the working tree."""

import json
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from release.recorder import settings
from support import DATA, ROOT, spec

import spmd
from spmd.cli import run

RELEASES = sorted(DATA.glob("release-*"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


class Parameter(NamedTuple):
    position: int | None
    by_keyword: bool
    default: str | None

    def serves_callers_of(self, old):
        return (
            old.position in (None, self.position)
            and self.by_keyword == old.by_keyword
            and old.default in (None, self.default)
        )


def read_parameters(text):
    parameters, positional = {}, True
    for word in filter(None, text.split(", ")):
        name, _, default = word.partition("=")
        if word == "/":
            parameters = {key: each._replace(by_keyword=False) for key, each in parameters.items()}
        elif word == "*args":
            parameters[name] = Parameter(len(parameters), False, "()")
        elif word == "**keywords":
            parameters[name] = Parameter(None, True, "{}")
        elif word != "*":
            parameters[name] = Parameter(len(parameters) if positional else None, True, default or None)
        positional &= not word.startswith("*")
    return parameters


def accepts_old_calls(released, current):
    old, new = read_parameters(released), read_parameters(current)
    kept = all(name in new and new[name].serves_callers_of(each) for name, each in old.items())
    return kept and all(new[name].default for name in new.keys() - old.keys())


CORRECTED = {"memory=8e+10"}  # an "80 GB" card has 80 GiB, or nearly


def breaks(released, current):
    """What a user of the `released` surface would miss in the `current` one."""
    found = []
    for name, old in released["calls"].items():
        if name not in current["calls"]:
            found.append(f"{name} is gone")
        elif not accepts_old_calls(old, current["calls"][name]):
            found.append(f"{name}({old}) became {name}({current['calls'][name]})")
    for subject, words in released["names"].items():
        if lost := sorted(set(words.split()) - CORRECTED - set(current["names"].get(subject, "").split())):
            found.append(f"{subject} lost {' '.join(lost)}")
    return found


def load(path):
    return json.loads(path.read_text())


def record(folder, sabotage=""):
    """The surface of the working tree, after some code has run."""
    recorder = ROOT / "tests/release/recorder.py"
    code = f"import runpy, spmd\n{sabotage}\nrunpy.run_path({str(recorder)!r}, run_name='__main__')"
    subprocess.run([sys.executable, "-c", code, folder], check=True)
    return load(folder / "surface.json")


@pytest.fixture
def shown(capsys, monkeypatch):
    """What a command prints, without its line breaks and alignment."""
    monkeypatch.setenv("COLUMNS", "120")

    def call(*words, status=0):
        assert run([*map(str, words)]) == status
        return " ".join(capsys.readouterr().out.split())

    return call


def test_the_released_surface_is_kept(tmp_path):
    current = record(tmp_path)
    assert RELEASES
    assert [line for release in RELEASES for line in breaks(load(release / "surface.json"), current)] == []


def test_a_product_that_breaks_the_surface_is_caught(tmp_path):
    sabotage = """
from spmd.cli.show_command import command
next(each for each in command.params if each.name == "rank").opts = ["--process"]
spmd.__all__.remove("vjp")
spmd.process_index = lambda job: 0
spmd.ProcessMesh.parse = lambda words, parse=spmd.ProcessMesh.parse: parse(words)
from spmd.cli import reshard_command as reshard
reshard.reshard_json = lambda plan, old=reshard.reshard_json: old(plan) | {"steps": [{"kind": "slice"}]}
"""
    found = "\n".join(breaks(load(RELEASES[0] / "surface.json"), record(tmp_path, sabotage)))
    for complaint in [
        "flags of spmd show lost --rank=",
        "vjp is gone",
        "process_index() became process_index(job)",
        "ProcessMesh.parse(text) became",
        "JSON of reshard: .steps[] lost bytes dst mesh_dims src",
    ]:
        assert complaint in found


@pytest.mark.parametrize(
    ("current", "compatible"),
    [
        ("op, /, x, y=1, *, axis=0, **keywords", True),
        ("op, /, x, y=1, z=2, *, more=None, axis=0, **keywords", True),
        ("op, /, x=None, y=1, axis=0, **keywords", True),
        ("op, /, x, *, axis=0, **keywords", False),
        ("op, /, x, y=1, *, dim=0, **keywords", False),
        ("op, /, x, z=2, y=1, *, axis=0, **keywords", False),
        ("op, /, x, y=2, *, axis=0, **keywords", False),
        ("op, /, x, y, *, axis=0, **keywords", False),
        ("op, /, x, *, y=1, axis=0, **keywords", False),
        ("op, x, /, y=1, *, axis=0, **keywords", False),
        ("op, x, y=1, *, axis=0, **keywords", False),  # op= would not reach the keywords
        ("op, /, x, y=1, *, axis=0, more, **keywords", False),
        ("op, /, x, y=1, *, axis=0", False),
    ],
)
def test_parameters_may_only_be_added(current, compatible):
    assert accepts_old_calls("op, /, x, y=1, *, axis=0, **keywords", current) == compatible


@pytest.mark.parametrize("path", sorted(DATA.glob("release-*/plan*.json")), ids=lambda path: path.name)
def test_a_saved_plan_opens(path, shown, tmp_path):
    saved, text = load(path), shown("plan", path, "--all", "--export", tmp_path / "again.json")
    assert f"{saved['bytes']:,} bytes" in text
    assert all(tensor["spec"] in text for tensor in saved["inputs"] + saved["outputs"])
    assert all(step["kind"] in text for step in saved["steps"])
    assert shown("plan", tmp_path / "again.json", "--all") == text
    assert json.loads(shown("plan", path, "--json")).items() >= saved.items()


@every_release
def test_the_repeated_layers_of_a_saved_plan_are_folded(release, shown):
    products = sum(step["kind"] == "matmul" for step in load(release / "plan.json")["steps"])
    assert 0 < shown("plan", release / "plan.json", "--all").count(" matmul ") < products


@every_release
def test_a_saved_comparison_opens(release, shown):
    (refused, best), text = (
        load(release / "comparison.json")["plans"],
        shown("plan", release / "comparison.json"),
    )
    assert refused["mesh"] in text and "nothing fits" in text
    assert best["mesh"] in text and f"{best['bytes']:,} bytes" in text


@every_release
def test_a_hardware_file_means_what_it_did(release):
    plan = spmd.plan(np.exp, spec("f32[4@tp]", tp=2), hardware=spmd.Hardware.load(release / "hardware.toml"))
    assert set(settings(plan.to_json()["hardware"])) >= set(settings(load(release / "plan.json")["hardware"]))


@every_release
def test_a_case_file_has_the_outcomes_that_it_had(release, shown):
    report = json.loads(shown("check", release / "cases.jsonl", "--json", status=2))
    outcome = load(release / "surface.json")["names"]["outcome of check a file"]
    assert {"status=2", *settings(report)} >= set(outcome.split())
