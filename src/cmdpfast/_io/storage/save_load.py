"""Save objects in one file, and load them from any format version."""

import io
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from cmdpfast._core.atomic_write import PathLike, atomic_write
from cmdpfast._coupled.problem import Coupled
from cmdpfast._io.formats.source import FormatError, open_source
from cmdpfast._io.storage.builders import build_coupled_problem
from cmdpfast._io.storage.container import read_container, to_json, write_container
from cmdpfast._io.storage.kinds import DENSE_POLICY_KINDS, KINDS, ROOT_OBJECT, VERSION4_LEVEL_GRID
from cmdpfast._io.storage.records import Kind, Packer, Unpacker
from cmdpfast._model.model import Model
from cmdpfast._problem.criteria import Criterion, get_final, map_final
from cmdpfast._problem.problem import Problem


def save(obj: object, path: PathLike) -> None:
    """Write an object, and all that it references, to a file that every later release can load.

    The write is atomic: on failure, an existing file at `path` is unchanged.

    Parameters
    ----------
    obj : Model, Problem, policy, Solution, Frontier, FrontierGrid, Coupled or CoupledSolution
        Or a list, tuple or dict of them. Shared objects and arrays are stored once.
    path : str or path
        The usual suffix is ``.cmdp``; none is added.

    Raises
    ------
    TypeError
        If the object, or one of its labels, has a type that the format does not support.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be path-like, not {type(path).__name__}; call save(obj, path)")
    packer = Packer(KINDS)
    packer.encode_value(ROOT_OBJECT, obj)
    objects = to_json(packer.records)
    try:
        # Validate as `load` would, so that an unloadable file is never written.
        Unpacker(KINDS, packer.arrays).unpack_records(json.loads(objects), ROOT_OBJECT)
    except FormatError as error:
        raise ValueError(f"this {type(obj).__name__} cannot be saved: {error}") from error
    with atomic_write(path) as file:
        write_container(file, objects, packer.arrays)


def load(path: PathLike, *, mmap: bool = False, max_bytes: float | None = None) -> Any:
    """Load a file that `save` wrote. The whole file is validated, and nothing in it is executed.

    The object has the type that was saved, and its arrays are read-only.

    Parameters
    ----------
    path : str or path
    mmap : bool
        Memory-map the arrays, so that processes share them and the system can page them out.
        Nothing but `save` may then write to the file while the object is in use.
    max_bytes : float, optional
        The maximum decompressed size of a gzip or xz file, as in `read_umb`.

    Raises
    ------
    FormatError
        If the file is corrupt, inconsistent, or in a newer format.
    """
    with open_source(path, max_bytes) as source:
        if mmap and isinstance(source.file, io.BytesIO):
            cause = f"{os.fspath(path)} is compressed, or a pipe, so it cannot be memory-mapped"
            raise ValueError(f"{cause}; decompress it to a file, or omit mmap=True")
        with read_container(source, mmap) as (version, records, arrays):
            return Unpacker(get_kinds(version), arrays).unpack_records(records, ROOT_OBJECT)


def get_kinds(version: int) -> Iterable[Kind]:
    """The kinds of a format version, whose builders return objects of the current version."""
    kinds = {kind.name: kind for kind in KINDS}
    if version < 6:
        kind = kinds["flagged policy"]
        kinds[kind.name] = kind.replace_builder(kind.builder, "signals")
    if version < 5:
        kinds["level grid"] = VERSION4_LEVEL_GRID
        kinds["envelope"] = kinds["envelope"].replace_builder(
            kinds["envelope"].builder, "uses_chords"
        )
        kind = kinds["envelope certificate"]
        kinds[kind.name] = kind.replace_builder(kind.builder, "is_kept", "tail_masses")
    if version < 4:
        kinds |= {kind.name: kind for kind in DENSE_POLICY_KINDS}
        kinds["cover"] = kinds["cover"].replace_builder(kinds["cover"].builder, "resolution")
        kinds["model"] = kinds["model"].replace_builder(
            kinds["model"].builder, "sample_counts", "exit_rates"
        )
        kinds["average"] = kinds["average"].replace_builder(kinds["average"].builder, "duration")
        kinds["signal"] = kinds["signal"].replace_builder(kinds["signal"].builder, "outcome_spans")
        for name in "expected", "cvar", "chance", "almost sure", "spectral":
            kinds[name] = kinds[name].replace_builder(kinds[name].builder, "discount")
    if version < 3:
        for name in "solution", "fleet solution":
            kinds[name] = kinds[name].replace_builder(kinds[name].builder, "termination_reason")
    if version < 2:
        kinds["problem"] = kinds["problem"].replace_builder(_build_version1_problem)
        kinds["fleet"] = kinds["fleet"].replace_builder(_build_version1_coupled_problem)
    return kinds.values()


def _zero_terminal_values(criterion: Criterion, model: Model) -> Criterion:
    """Version 1 ignored `final` in terminal states, so set those values to 0."""
    if not any(values[model.terminal].any() for values in get_final(criterion).values()):
        return criterion
    return map_final(criterion, lambda _, values: np.where(model.terminal, 0.0, values))


def _build_version1_problem(**fields: Any) -> Problem:
    problem = Problem(**fields)  # checks that `final` matches the model
    return replace(problem, criterion=_zero_terminal_values(problem.criterion, problem.model))


def _build_version1_coupled_problem(**fields: Any) -> Coupled:
    problem = build_coupled_problem(**fields)
    criteria = map(_zero_terminal_values, problem._criteria, problem.models, strict=True)
    fields["criteria"] = list(criteria)
    return build_coupled_problem(**fields)
