"""The protocols. Presets are tried on miniature copies of the official layouts, which reproduces no figure."""

import gzip
import json
import pickle
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image

from edge_fsdil import Comparison, EdgeFsdilError
from edge_fsdil.core.release import release
from edge_fsdil.measure.evaluate import evaluation, peers
from edge_fsdil.measure.evaluate.api import evaluate
from edge_fsdil.measure.evaluate.methods import METHOD_NAMES
from edge_fsdil.measure.evaluate.presets import PRESETS, preset_protocol
from edge_fsdil.measure.evaluate.protocol import Protocol, Stage, domain_protocol, owners_part
from edge_fsdil.prompts.pgo_ben import PgoBen
from pictures import odd_picture, picture, shots, write_folder


def skip_plots(monkeypatch):
    monkeypatch.setattr("edge_fsdil.measure.evaluate.api.plot_evaluation", lambda *_: None)


def test_every_method_on_domains(folders, run, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "IMAGE_SIZE", 56)
    skip_plots(monkeypatch)
    methods = ",".join(METHOD_NAMES)
    command = (
        "evaluate",
        folders,
        "--domains",
        "day,night",
        "--backbone",
        tiny_clip,
        "--methods",
        methods,
        "--epochs",
        2,
        "--shots",
        2,
        "--out",
        tmp_path,
    )
    results = run(*command, "--json").json
    assert list(results["methods"]) == list(METHOD_NAMES) and list(results["by_shots"]) == ["2"]
    for summary in results["methods"].values():
        (first,), (day, night) = summary["matrix"]
        assert (summary["aa"], summary["fa"]) == pytest.approx(((first + (day + night) / 2) / 2, day), abs=0.01)
    assert results["methods"]["visionstate"]["matrix"][0] == [100]
    assert results["methods"]["lda"]["final"] == 100 > results["methods"]["zero-shot"]["final"]
    assert json.loads((tmp_path / "results.json").read_text()) == results
    again = run(*command)
    assert "AA*" in again.out and "dytox, seed 0: 2 of 2 stages are taken from" in again.err
    assert (results["version"], results["shots"], results["base_shots"]) == (release(), [2], "all")
    assert results["data"]["test"] == [18, 18] and None not in results["settings"].values()
    used = {name: summary["runs"][0]["lessons"][1] for name, summary in results["methods"].items()}
    assert used["pgo-ben"] == {"pictures": 6, "epochs": 2, "batch": 4, "learning_rate": 0.002, "prompt_length": 4}
    assert (used["vprompt"]["batch"], used["ewc"]["penalty"], used["inflora"]["learning_rate"]) == (16, 100, 0.0005)
    assert used["base-only"] == used["zero-shot"] == {"pictures": 0}


def test_tasks_add_classes(tmp_path, run, tiny_dino):
    for split, first_seed in (("train", 0), ("test", 50)):
        write_folder(tmp_path / split, shots("day", 4, ["red", "green", "blue", "yellow"], first_seed))
    results = run(
        "evaluate",
        tmp_path,
        "--tasks",
        2,
        "--backbone",
        tiny_dino,
        "--methods",
        "lda,vprompt,finetune,pgo-lda,s-prompt,dytox",
        "--seeds",
        "0,1",
        "--json",
    ).json
    assert results["stages"] == ["task 1", "task 2"] and results["methods"]["lda"]["matrix"] == [[100], [100, 100]]
    assert results["methods"]["pgo-lda"]["final"] == 100 and len(results["methods"]["vprompt"]["runs"]) == 2
    assert results["methods"]["s-prompt"]["final"] > 75 and results["methods"]["dytox"]["matrix"][0][0] > 75


def test_ewc_takes_new_classes_without_a_text_tower(tiny_dino, tmp_path):
    for split in ("train", "test"):
        write_folder(tmp_path / split, shots("day", 2, ["red", "green", "blue", "yellow"]))
    results = evaluate(tmp_path, "ewc", tasks=2, backbone=tiny_dino, settings={"epochs": 1})
    assert results["methods"]["ewc"]["matrix"] == [[100], [100, 100]]


@pytest.mark.parametrize(("method", "rate"), [("l2p", 0.001875), ("vprompt", 0.03)])
def test_only_l2p_scales_its_rate_to_the_batch(method, rate, folders, run, tiny_dino, monkeypatch):
    adam, rates = torch.optim.Adam, set()
    monkeypatch.setattr(torch.optim, "Adam", lambda tensors, lr: rates.add(lr) or adam(tensors, lr))
    run("evaluate", folders, "--backbone", tiny_dino, "--methods", method, "--epochs", 1, "--set", "learning_rate=0.03")
    assert rates == {rate}


def test_the_owners_protocol_has_its_own_draws_and_counts_unknown_apart(folders, run, tiny_dino, tmp_path):
    data = shutil.copytree(folders, tmp_path / "data")
    for seed in range(2):  # of night's 18 test pictures, two are strangers and one has the wrong label
        Image.fromarray(odd_picture(seed)).save(data / f"night/test/red/{seed}.png")
    shutil.copy(data / "night/test/blue/0.png", data / "night/test/green/0.png")
    command = "evaluate", data, "--domains", "day,night", "--base-shots", 4, "--methods", "lda", "--backbone", tiny_dino
    found = run(*command, "--seeds", "0,1", "--json").json["methods"]["lda"]
    assert [found[key] for key in ("right", "unknown", "wrong")] == [91.67, 5.56, 2.78] and found["right_std"] == 0
    assert [lesson["pictures"] for lesson in found["runs"][0]["lessons"]] == [12, 12] and "Unknown" in run(*command).out

    files = [Path(f"{number:03}") for number in range(250)]
    stage = Stage("day", {"a": files[::-1]}, {"a": files})
    assert stage.owners_shots(4, 2)["a"] == sorted(random.Random(2).sample(files, 4))
    assert [file for file, _ in owners_part(stage.tests)] == files[::3]


def test_an_interrupted_run_resumes_and_other_settings_do_not(folders, run, tiny_dino, tmp_path, monkeypatch):
    train, lessons = PgoBen.train, []
    skip_plots(monkeypatch)

    def counted(self):
        lessons.append(len(self.lesson))
        if len(lessons) == 2:
            raise EdgeFsdilError("The power went.", "Start again.")
        return train(self)

    monkeypatch.setattr(PgoBen, "train", counted)
    command = ("evaluate", folders, "--domains", "day,night", "--backbone", tiny_dino, "--epochs", 1, "--json")
    command += ("--methods", "pgo-ben", "--out")
    run(*command, tmp_path / "a", expect=1)
    resumed = run(*command, tmp_path / "a").json["methods"]["pgo-ben"]
    assert lessons == [18, 12, 12]
    assert resumed["matrix"] == run(*command, tmp_path / "b").json["methods"]["pgo-ben"]["matrix"]
    lessons[:] = [0, 0]
    for setting in ("projection=false", "average=ema", "beta=2", "depth=1"):
        run(*command, tmp_path / "a", "--set", setting)
    assert lessons[2:] == [12, 12, 12, 18, 12]


def test_an_interrupted_evaluation_leaves_its_finished_methods(folders, tiny_dino, tmp_path):
    class Broken(Comparison):
        pass

    with pytest.raises(NotImplementedError, match="Broken needs a method learn"):
        evaluate(folders, ["lda", Broken], domains=["day"], backbone=tiny_dino, out=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["methods"]) == ["lda"] and not results["finished"]


def test_other_code_or_pictures_get_no_old_results(folders, tiny_dino, tmp_path, monkeypatch):
    data, trainings, train = shutil.copytree(folders / "day", tmp_path / "data/day"), [], PgoBen.train
    monkeypatch.setattr(PgoBen, "train", lambda self: trainings.append(1) or train(self))

    def saved():
        evaluate(data.parent, "pgo-ben", backbone=tiny_dino, settings={"epochs": 1}, out=tmp_path)
        return len(trainings), len([*tmp_path.glob("runs/pgo-ben-*")])

    skip_plots(monkeypatch)
    assert saved() == saved() == (1, 1)
    monkeypatch.setattr(evaluation, "source_digest", lambda: "edited")
    assert saved() == (2, 2)
    next((data / "test/red").iterdir()).touch()
    assert saved() == (2, 3)


def test_the_example_in_the_docs(folders, run, tiny_dino, tmp_path, monkeypatch, capsys):
    docs = (Path(__file__).parents[1] / "docs/evaluate.md").read_text()
    method, call = re.findall(r"```python\n(.*?)```", docs, re.DOTALL)
    assert len([line for line in method.splitlines() if line]) <= 10
    monkeypatch.chdir(tmp_path)
    skip_plots(monkeypatch)
    Path("road").symlink_to(folders)
    exec(method + call.replace("seeds=", f"backbone={tiny_dino!r}, seeds="), {})
    assert float(capsys.readouterr().out) > 80

    def accuracy(code):
        Path("mine.py").write_text(code)
        command = ("evaluate", "road", "--methods", "mine.py:NearestMean", "--backbone", tiny_dino, "--out", "out")
        return run(*command, "--json").json["methods"]["NearestMean"]["aa"]

    assert accuracy(method) > 80 and accuracy(method.replace("return ", "return -")) < 20
    assert accuracy(method.replace("return ", "return float('nan') * ")) == 0


def test_a_list_is_swept(folders, run, tiny_dino, tmp_path):
    swept = ("--set", "conflict_angle=0,180", "--set", "prompt_length=2,6", "--set", "depth=2")
    command = ("evaluate", folders, "--backbone", tiny_dino, "--methods", "pgo-ben", "--epochs", 1, "--shots", 1)
    results = run(*command, *swept, "--json", "--out", tmp_path).json
    assert (tmp_path / "accuracy.png").exists() and (tmp_path / "matrices.png").exists()
    assert {name: own["runs"][0]["lessons"][1]["prompt_length"] for name, own in results["methods"].items()} == {
        f"pgo-ben conflict_angle={angle} prompt_length={length}": length for angle in (0, 180) for length in (2, 6)
    }
    assert (results["settings"]["conflict_angle"], results["settings"]["depth"]) == ([0, 180], 2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"methods": "dual"}, "Unknown method"),
        ({"methods": "missing.py:Mine"}, "no file"),
        ({"methods": [dict]}, "not a subclass"),
        ({"settings": {"beta": [1, "high"]}}, "setting is wrong"),
        ({"settings": {"beta": []}}, "0 combinations"),
        ({"settings": {"epochs": range(1, 20), "depth": range(1, 9)}}, "152 combinations"),
        ({"settings": {"seed": 1}}, "--seeds"),
        ({"shots": 0}, "from 1 up"),
        ({"seeds": -1}, "seed"),
        ({"tasks": 2, "preset": "core50"}, "together"),
    ],
)
def test_wrong_arguments_are_refused_before_any_work(folders, arguments, said):
    with pytest.raises(EdgeFsdilError, match=said):
        evaluate(folders, backbone="./nowhere", **arguments)


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture("red")[:8, :8]).save(path)


def sizes(stage):
    return len(stage.train), sum(map(len, stage.train.values())), sum(map(len, stage.test.values()))


def test_domainnet_bears_a_missing_class(tmp_path, run, tiny_dino):
    for domain in ("real", "painting", "clipart", "sketch", "quickdraw", "infograph"):
        for split in ("train", "test"):
            names = [
                f"{domain}/{name}/{split}.jpg"
                for name in ("ant", "t-shirt", "The_Mona_Lisa")
                if (domain, split, name) != ("painting", "train", "t-shirt")
            ]
            for name in names:
                save(tmp_path / name)
            (tmp_path / f"{domain}_{split}.txt").write_text(
                "".join(f"{name} {label}\n" for label, name in enumerate(names))
            )
    assert [sizes(stage) for stage in preset_protocol(tmp_path, "domainnet").stages[:2]] == [(3, 3, 3), (2, 2, 3)]
    shown = run("evaluate", tmp_path, "--preset", "domainnet", "--methods", "lda", "--backbone", tiny_dino)
    assert "published:" not in shown.out and "±" not in shown.out and "No published figure" in shown.err


def test_a_published_figure_stands_only_beside_the_papers_settings(folders, run, tiny_dino, monkeypatch):
    stages = domain_protocol(folders, ["day"]).stages
    paper = Protocol(stages, False, tiny_dino, {"epochs": 20}, {"lda": {"aa": 74.93}}, 24)
    monkeypatch.setitem(PRESETS, "paper", lambda folder: paper)
    assert "(published: 74.93)" in run("evaluate", folders, "--preset", "paper").out
    found = evaluate(folders, preset="paper", shots=[4, 2], settings={"epochs": [20, 1]})["by_shots"]
    shown = [(shots, name) for shots, own in found.items() for name, summary in own.items() if summary["published"]]
    assert list(found) == ["4", "2"] and shown == [("4", "lda epochs=20")]
    for change in ({"image_size": 32}, {"base_shots": 2}):
        assert evaluate(folders, preset="paper", **change)["methods"]["lda"]["published"] is None
    paper = replace(paper, backbone="the paper's")
    assert evaluate(folders, preset="paper", backbone=tiny_dino, image_size=24)["methods"]["lda"]["published"] is None


def test_core50_has_fifty_classes_and_is_cut_by_time(tmp_path):
    for session in range(1, 9):
        for thing in range(1, 51):
            (folder := tmp_path / f"s{session}/o{thing}").mkdir(parents=True)
            for frame in range(5):
                (folder / f"C_{session:02}_{thing:02}_{frame:03}.png").touch()
    stages = preset_protocol(tmp_path, "core50").stages
    assert [sizes(stage) for stage in stages] == [(50, 200, 50)] * 8
    assert [path.name for path in stages[0].test["mobile phone 2"]] == ["C_01_07_004.png"]


def test_cddb_hard(tmp_path):
    order = ["gaugan", "biggan", "wild", "whichfaceisreal", "san"]
    for name in (
        f"{domain}/{split}/{kind}/1.png"
        for domain in order
        for split in ("train", "val")
        for kind in ("0_real", "1_fake")
    ):
        save(tmp_path / name)
    protocol = preset_protocol(tmp_path, "cddb-hard")
    assert [stage.name for stage in protocol.stages] == order and protocol.stages[0].test["fake"] == [
        tmp_path / "gaugan/val/1_fake/1.png"
    ]


def cifar(path, key, classes):
    path.parent.mkdir(exist_ok=True)
    red = np.repeat(np.uint8([255, 0, 0]), 1024)
    path.write_bytes(pickle.dumps({"data": np.tile(red, (classes, 1)), key: list(range(classes))}, 2))


def test_split_cifar100_runs_no_code_from_its_pickles(tmp_path):
    for split in ("train", "test"):
        cifar(tmp_path / "cifar-100-python" / split, "fine_labels", 100)
    (tmp_path / "cifar-100-python/meta").write_bytes(
        pickle.dumps({"fine_label_names": [f"thing {n}" for n in range(100)]})
    )
    protocol = preset_protocol(tmp_path, "split-cifar100")
    assert [sizes(stage) for stage in protocol.stages] == [(10, 10, 10)] * 10 and protocol.adds_classes
    assert protocol.stages[0].train["thing 0"][0][5, 5].tolist() == [255, 0, 0]
    (tmp_path / "cifar-100-python/meta").write_bytes(pickle.dumps(print))
    with pytest.raises(EdgeFsdilError, match=r"builtins\.print"):
        preset_protocol(tmp_path, "split-cifar100")


def test_imagenet_r(tmp_path):
    for name in (f"imagenet-r/n{wnid:08}/art_{number}.jpg" for wnid in range(20) for number in range(5)):
        save(tmp_path / name)
    assert [sizes(stage) for stage in preset_protocol(tmp_path, "imagenet-r").stages] == [(2, 8, 2)] * 10


def test_five_datasets(tmp_path):
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        cifar(tmp_path / "cifar-10-batches-py" / name, "labels", 10)
    for dataset, suffix, pack in (("MNIST", "", bytes), ("FashionMNIST", ".gz", gzip.compress)):
        (raw := tmp_path / dataset / "raw").mkdir(parents=True)
        for split in ("train", "t10k"):
            (raw / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(bytes(16 + 10 * 784)))
            (raw / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(bytes(8) + bytes(range(10))))
    for split in ("train", "test"):
        scipy.io.savemat(
            tmp_path / f"{split}_32x32.mat", {"X": np.zeros((32, 32, 3, 10), np.uint8), "y": np.arange(1, 11)[:, None]}
        )
    for name in (f"notMNIST_small/{letter}/{number}.png" for letter in "ABCDEFGHIJ" for number in range(5)):
        save(tmp_path / name)
    (tmp_path / "notMNIST_small/A/empty.png").touch()
    found = {stage.name: sizes(stage) for stage in preset_protocol(tmp_path, "5-datasets").stages}
    assert found == {
        "SVHN": (10, 10, 10),
        "MNIST": (10, 10, 10),
        "CIFAR-10": (10, 50, 10),
        "notMNIST": (10, 40, 10),
        "FashionMNIST": (10, 10, 10),
    }


def test_a_wrong_layout_names_the_missing_file(tmp_path):
    with pytest.raises(EdgeFsdilError, match=r"real_train\.txt"):
        preset_protocol(tmp_path, "domainnet")
