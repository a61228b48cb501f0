"""What the export hands to the run: one zip file for each case."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path

import numpy as np

from replay import cases

ONE, TWO, STOCK = "tfpar", "tfpar on two replicas", "stock Keras"
BATCH = ("x", "y")  # the slots of a replica's rows

Summary = dict[str, np.ndarray]  # see `comparing.summary_of`


@dataclasses.dataclass(frozen=True)
class Variable:
    """It starts as `center`, plus noise with a deviation of `spread`."""

    name: str  # also that of its slot
    owner: str  # "model", "optimizer" or "metrics"
    shape: list[int]
    dtype: str
    center: float | list[int]
    spread: float
    seed: int

    def initial(self) -> np.ndarray:
        values = np.full(self.shape, self.center, self.dtype)
        if self.spread:
            values += cases.noise(self.shape, (0, self.seed)) * np.float32(self.spread)
        return values


@dataclasses.dataclass(frozen=True)
class Instruction:
    """Reads and writes named slots, of which each replica has its own.

    A cluster has a module for each replica. A collective has "sum", "max", "min" or "gather" for each input.
    """

    inputs: list[str]
    outputs: list[str]
    modules: list[str] = dataclasses.field(default_factory=list)
    combines: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Program:
    replicas: int
    step: list[Instruction]
    readings: list[Instruction]  # run after the last step, as tfpar reads its metrics
    logs: dict[str, str]  # the slot of each


@dataclasses.dataclass(frozen=True)
class Archive:
    case: cases.Case
    variables: list[Variable]
    programs: dict[str, Program]
    modules: dict[str, str]  # StableHLO, by file name
    expected: Summary  # of uncompiled Keras's steps

    def write(self, folder: Path) -> Path:
        manifest = {"case": self.case, "variables": self.variables, "programs": self.programs}
        expected, path = io.BytesIO(), path_of(folder, self.case.name)
        np.savez(expected, **self.expected)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr("manifest.json", json.dumps(manifest, default=dataclasses.asdict))
            file.writestr("expected.npz", expected.getvalue())
            for name, text in self.modules.items():
                file.writestr(name, text)
        return path


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.zip"


def read(folder: Path, name: str) -> Archive:
    with zipfile.ZipFile(path_of(folder, name)) as file:
        manifest = json.loads(file.read("manifest.json"))
        expected = dict(np.load(io.BytesIO(file.read("expected.npz"))))
        modules = {each: file.read(each).decode() for each in file.namelist() if each.endswith(".mlir")}
    programs = {
        title: Program(
            **fields | {part: [Instruction(**each) for each in fields[part]] for part in ("step", "readings")}
        )
        for title, fields in manifest["programs"].items()
    }
    variables = [Variable(**fields) for fields in manifest["variables"]]
    return Archive(cases.Case(**manifest["case"]), variables, programs, modules, expected)
