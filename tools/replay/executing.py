"""Runs an exported program on JAX's default device, with its collectives on the host."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.extend.backend
import numpy as np
from jaxlib import xla_client

from replay import archive, cases, comparing

_REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Replay:
    """All replicas use the one device, each with its own variables."""

    def __init__(self, exported: archive.Archive, title: str) -> None:
        self._exported, self._program, self._device = exported, exported.programs[title], jax.devices()[0]
        names = {name for each in (*self._program.step, *self._program.readings) for name in each.modules}
        options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)

        def compile_module(name: str) -> xla_client.LoadedExecutable:
            return self._device.client.compile_and_load(exported.modules[name], [self._device], options)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            self._executables = dict(zip(names, pool.map(compile_module, names), strict=True))
        self._slots = [
            {each.name: self._put(each.initial()) for each in exported.variables} for _ in range(self._program.replicas)
        ]

    def train(self) -> list[archive.Summary]:
        """Takes the steps that are compared, and summarizes each replica's result."""
        for index in range(cases.STEPS):
            for slot, batch in zip(archive.BATCH, self._exported.case.batch(index), strict=True):
                for slots, shard in zip(self._slots, np.split(batch, len(self._slots)), strict=True):
                    slots[slot] = self._put(shard)
            self._run(self._program.step)
        self._run(self._program.readings)
        return list(map(self._summary, self._slots))

    def repeat(self, steps: int) -> None:
        """More steps on the last batch. Returns when the device has finished them."""
        for _ in range(steps):
            self._run(self._program.step)
        jax.block_until_ready(self._slots)

    def _summary(self, slots: dict[str, jax.Array]) -> archive.Summary:
        logs = {name: float(slots[slot]) for name, slot in self._program.logs.items()}
        return comparing.summary_of(self._exported.variables, lambda name: np.array(slots[name]), logs)

    def _run(self, instructions: Sequence[archive.Instruction]) -> None:
        for each in instructions:
            for slots, module in zip(self._slots, each.modules, strict=False):
                results = self._executables[module].execute([slots[slot] for slot in each.inputs])
                slots.update(zip(each.outputs, results, strict=True))
            for combine, source, target in zip(each.combines, each.inputs, each.outputs, strict=False):
                values = [np.array(slots[source]) for slots in self._slots]
                total = (
                    np.concatenate(values) if combine == "gather" else functools.reduce(_REDUCTIONS[combine], values)
                )
                for slots in self._slots:
                    slots[target] = self._put(total)

    def _put(self, values: np.ndarray) -> jax.Array:
        with jax.enable_x64(True):  # or JAX narrows seeds and counters. Keras on JAX runs without it
            return jax.device_put(values, self._device, may_alias=False)
