"""Read PRISM's explicit files, Storm's dialect of them, and programs in the PRISM language."""

import importlib
import math
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import count, takewhile
from numbers import Rational, Real
from pathlib import Path
from typing import Any

import numpy as np

from cmdpfast._core.atomic_write import PathLike
from cmdpfast._io.formats.model_arrays import ModelArrays, check_model_type, complete_reward_names
from cmdpfast._io.formats.prism_explicit import COMMENT_PATTERN, ExplicitModelParser
from cmdpfast._io.formats.source import FormatError, open_source
from cmdpfast._io.formats.text import open_text
from cmdpfast._io.formats.umb import read_model_arrays
from cmdpfast._model.model import Model

SECTIONS = dict.fromkeys([".tra", ".pexp"], "transitions")
SECTIONS |= dict.fromkeys([".srew", ".rews", ".state.rew"], "state rewards")
SECTIONS |= dict.fromkeys([".trew", ".rewt", ".trans.rew"], "transition rewards")
SECTIONS |= {".lab": "labels", ".sta": "states"}
FILE_NAME_PATTERN = re.compile(rf"(?i)(.*?)({'|'.join(map(re.escape, SECTIONS))})(\.gz|\.xz)?")
type Constants = Mapping[str, Any] | None

PROGRAM_SUFFIXES = (".prism", ".nm", ".pm", ".sm")
TYPE_ALIASES = {"nondeterministic": "mdp", "probabilistic": "dtmc"}
STRING_PATTERN = r'"[^"\n]*"'  # as a pattern's first alternative, it skips the quoted names
# The type is a top-level statement, which PRISM accepts at any position.
STATEMENT_START = r"(?:\A|;|\bend(?:module|rewards|init|system|observables)\b)\s*"
TYPES = "mdp|nondeterministic|dtmc|probabilistic|ctmc|stochastic|ctmdp|ma|pomdp|pta|popta|smg|csg"
MODEL_TYPE_PATTERN = rf"{STATEMENT_START}({TYPES})\b(?=\s*(?:\w|\Z))"
REWARD_HEADER_PATTERN = rf'{STRING_PATTERN}|\brewards\b(\s*)(?:"([^"\n]*)")?(?=(\s*endrewards\b)?)'
SELF_LOOP_MODULE = "\nmodule cmdpfast_self_loops [] true -> true; endmodule\n"


def read_prism(
    path: PathLike,
    *others: PathLike,
    initial: Any = None,
    terminal: Any = None,
    normalize: bool = False,
    valuations: bool = False,
    constants: Mapping[str, Any] | None = None,
    max_bytes: float | None = None,
) -> Model:
    """Read an MDP or a DTMC from PRISM's explicit files, or from a PRISM program.

    Reward structures become signals, and labels become `Model.sets`.

    Parameters
    ----------
    path : str or path
        Transitions (.tra) in PRISM's or Storm's form, a combined file (.pexp), or a program under
        any other suffix, which needs stormpy. Each may be compressed with gzip or xz.
    *others : str or path
        Labels (.lab), rewards (.srew, .trew) and variables (.sta). Files of a type that is not
        given are searched for in the directory of a .tra file, by its stem.
    initial, terminal, normalize, max_bytes : optional
        As in `read_drn`.
    valuations : bool
        Label each state with its variables, as a tuple of (name, value) pairs.
    constants : mapping, optional
        Values for the constants that a program leaves undefined.

    Raises
    ------
    FormatError
        If a file is corrupt, inconsistent, too large or contains an unsupported model type.
    """
    name = os.fspath(path)
    if not FILE_NAME_PATTERN.fullmatch(Path(path).name):
        program = _read_program(path, max_bytes)
        if others:
            raise ValueError(f"{name} is a PRISM program; omit the additional files {others}")
        arrays = _build_program(program, name, constants, valuations)
        return arrays.build_model(path, initial, terminal, normalize)
    if constants is not None:
        raise ValueError(f"constants= applies only to programs, but {name} is an explicit file")
    stem, suffix = _split_file_name(path)
    if SECTIONS[suffix] != "transitions":
        raise ValueError(f"path must be a transitions file (.tra or .pexp), not {name}")
    parser = ExplicitModelParser(valuations)

    def parse_file(file: PathLike) -> None:
        file_stem, file_suffix = _split_file_name(file)
        # The default reward name is "reward2" for model2.srew, and "cost" for model.cost.srew.
        number = re.fullmatch(rf"{re.escape(stem)}([0-9]*)", file_stem)
        reward_name = f"reward{number[1]}" if number else file_stem.removeprefix(f"{stem}.")
        with open_text(file, COMMENT_PATTERN, max_bytes) as reader:
            parser.parse_file(reader, SECTIONS[file_suffix], reward_name)

    for file in path, *others:
        parse_file(file)
    if suffix == ".tra":
        for file in _find_sibling_files(Path(path).parent, stem, parser.get_missing_sections()):
            parse_file(file)
    if "states" in parser.get_missing_sections():
        raise FormatError(f"{name}: valuations=True requires state variables; export {stem}.sta")
    if initial is None and "labels" in parser.get_missing_sections():
        cause = "the labels, which define the initial state, are missing"
        raise FormatError(f"{name}: {cause}; export them as {stem}.lab, or pass initial=")
    return parser.build_arrays().build_model(path, initial, terminal, normalize)


def _split_file_name(path: PathLike) -> tuple[str, str]:
    """A file's stem, and the lower-case suffix that identifies its section."""
    if match := FILE_NAME_PATTERN.fullmatch(Path(path).name):
        return match[1], match[2].lower()
    raise FormatError(f"{os.fspath(path)}: the file name must end in one of {', '.join(SECTIONS)}")


def _find_sibling_files(directory: Path, model_stem: str, sections: set[str]) -> list[Path]:
    """The files of these `sections` that belong to the model `model_stem` and to no other.

    PRISM writes m.srew for one reward structure, or else m1.srew, m2.srew, ..., and m.cost.srew is
    a named one. A file that matches several models belongs to the one with the longest stem.
    """
    files: dict[tuple[str, str], Path] = {}
    for name in sorted(file.name for file in directory.iterdir()):
        if FILE_NAME_PATTERN.fullmatch(name):  # an uncompressed file sorts first, and is preferred
            files.setdefault(_split_file_name(name), directory / name)
    reward_stems = {stem for stem, suffix in files if "rewards" in SECTIONS[suffix]}
    model_stems = {stem for stem, suffix in files if SECTIONS[suffix] == "transitions"}

    @cache
    def find_numbered_stems(model: str) -> set[str]:
        return set(takewhile(reward_stems.__contains__, (f"{model}{n}" for n in count(1))))

    def find_model(stem: str, suffix: str) -> str | None:
        if "rewards" not in SECTIONS[suffix] or not stem.startswith(model_stem):
            return stem
        prefixes = model_stems & {stem[:length] for length in range(len(stem))}
        models = [m for m in prefixes if stem.startswith(f"{m}.") or stem in find_numbered_stems(m)]
        # A model with numbered files has no unnumbered one, so m2.srew may then be m's second.
        if stem in model_stems and not (models and find_numbered_stems(stem) - model_stems):
            return stem
        return max(models, key=len, default=None)

    keys = [(stem, suffix) for stem, suffix in files if SECTIONS[suffix] in sections]
    return [files[key] for key in keys if find_model(*key) == model_stem]


def _read_program(path: PathLike, max_bytes: float | None) -> str:
    """A program's text, without its comments, which may be in any 8-bit encoding."""
    with open_source(path, max_bytes) as source:
        text = re.sub("\r\n?", "\n", source.file.read().decode("utf-8-sig", "replace"))
    text = re.sub(rf"({STRING_PATTERN})|//.*", r"\1", text)
    if "\0" in text:
        hint = "save a program as UTF-8, and read UMB with read_umb"
        raise FormatError(f"{os.fspath(path)}: NUL byte found (UTF-16 or binary file); {hint}")
    if Path(path).suffix.lower() not in PROGRAM_SUFFIXES and not _has_keyword(text, "endmodule"):
        cause = f"{os.fspath(path)}: not a PRISM program: no module declaration"
        hint = "explicit transitions require the suffix .tra or .pexp; for DRN, use read_drn"
        raise FormatError(f"{cause}; {hint}")
    return text


def _has_keyword(text: str, keyword: str) -> bool:
    """Whether a program without comments has this keyword outside its quoted names."""
    return any(re.findall(rf"{STRING_PATTERN}|\b({keyword})\b", text))


def _rewrite_program(text: str, path: str) -> tuple[list[str], str]:
    """The reward structures' names, and the program in Storm's subset, with its line numbers."""
    # The type goes first, as declared or as PRISM infers it. Storm crashes on a clock in an MDP.
    model_type = "pomdp" if _has_keyword(text, "observables?") else "mdp"
    if match := re.search(MODEL_TYPE_PATTERN, text):
        model_type = TYPE_ALIASES.get(match[1], match[1])
        text = text[: match.start(1)] + text[match.end(1) :]
    check_model_type("pta" if _has_keyword(text, "clock") else model_type, path)
    # Storm keeps only one unnamed reward structure, and rejects an empty one.
    headers = [match for match in re.finditer(REWARD_HEADER_PATTERN, text) if match[1] is not None]
    names = complete_reward_names([header[2] or "" for header in headers])
    for header, name in reversed(list(zip(headers, names, strict=True))):
        body = "" if header[3] is None else "false : 0;"
        text = f'{text[: header.start()]}rewards{header[1]}"{name}" {body}{text[header.end() :]}'
    return names, f"{model_type} {text}"


def _build_program(text: str, name: str, constants: Constants, valuations: bool) -> ModelArrays:
    """Build the program `text`, which has no comments. `name` prefixes error messages."""
    try:
        stormpy = importlib.import_module("stormpy")
    except ImportError as error:
        cause = f"{name} is in the PRISM language, which requires stormpy"
        hint = "Or export the model from PRISM or Storm, and read that"
        raise ImportError(f"{cause}: pip install 'cmdpfast[storm]'. {hint}") from error
    if not _has_keyword(text, "module"):  # Storm would build a model of one state
        raise FormatError(f"{name}: the program has no module; it may be empty or truncated")
    reward_names, text = _rewrite_program(text, name)

    def build_arrays(program_text: str) -> ModelArrays:
        # Only a file export yields Storm's arrays without a Python call for each entry.
        with tempfile.TemporaryDirectory() as directory:
            program_path = Path(directory, "model.prism")
            program_path.write_text(program_text, "utf-8")
            try:
                umb_path = _export_program(stormpy, program_path, constants, valuations)
            except (RuntimeError, ValueError, stormpy.exceptions.StormError) as error:
                cause = str(error).replace(str(program_path), name)
                raise FormatError(f"{name}: Storm could not build the model: {cause}") from error
            with open_source(umb_path, None, name) as source:
                return read_model_arrays(source, valuations)

    arrays = build_arrays(text)
    rewards = {key: arrays.rewards[key] for key in reward_names}
    state_rewards = [key for key, reward in rewards.items() if "states" in reward]
    if state_rewards and np.any(arrays.sets.get("deadlock")):
        # Storm zeroes the state rewards of a deadlock, and PRISM does not. Self-loops reach no
        # new state, so both builds have the same state indices.
        deadlock_free = build_arrays(text + SELF_LOOP_MODULE)
        for key in state_rewards:
            rewards[key]["states"] = deadlock_free.rewards[key]["states"]
    return replace(arrays, rewards=rewards)


def _export_program(stormpy: Any, path: Path, constants: Constants, valuations: bool) -> Path:
    """Build the program at `path`, and return the path of its UMB file."""
    simplify = not valuations  # simplifying removes the variables that never change
    program = stormpy.parse_prism_program(str(path), prism_compatibility=True, simplify=simplify)
    if isinstance(constants, Mapping):
        constants = dict(constants)
        for constant in program.get_undefined_constants():
            if (key := constant.name) in constants:
                constants[key] = _convert_constant(stormpy, constants[key], constant.type)
    if constants:
        program, _ = stormpy.instantiate_constants(program, constants)
    if missing := [constant.name for constant in program.get_undefined_constants()]:
        hint = f"pass values, as in constants={{{missing[0]!r}: 2}}"
        raise ValueError(f"undefined constants: {', '.join(missing)}; {hint}")
    options = stormpy.BuilderOptions()
    options.set_build_all_reward_models()
    options.set_build_all_labels()
    options.set_build_choice_labels()
    options.set_build_state_valuations(valuations)
    options.set_add_out_of_bounds_state()  # otherwise Storm silently lets a variable wrap around
    model = stormpy.build_model(program, options=options)
    if model.labeling.contains_label("out_of_bounds") and not program.has_label("out_of_bounds"):
        raise ValueError("an update assigns a variable a value outside its declared range")
    export_options = stormpy.io.UmbExportOptions()
    export_options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
    stormpy.io.export_to_umb(model, path.with_suffix(".umb"), options=export_options)
    return path.with_suffix(".umb")


def _convert_constant(stormpy: Any, value: Any, declared_type: Any) -> Any:
    """Convert `value` to `declared_type` if that is lossless. Storm requires equal types."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    if declared_type.is_integer:
        return math.floor(value) if value % 1 == 0 else value
    if declared_type.is_rational and isinstance(value, Rational):
        return stormpy.Rational(str(value))
    return value
