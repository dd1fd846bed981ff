"""From a recipe and its rules to each Linear's method and grid, checked against what engines fuse."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from math import gcd
from typing import Any

import torch

from quantkit import ggml
from quantkit.errors import QuantkitError, grid_in_words, some
from quantkit.formats.format import Format
from quantkit.grids import Grid
from quantkit.model.stream import StreamedModel
from quantkit.model.tree import LayerTree, with_seconds
from quantkit.processors import Treatment
from quantkit.recipe import SPAN, Recipe, Rule
from quantkit.schemes import ENGINE_GROUPS, PER_CHANNEL, SCHEMES, choices, chooses_group_size, name_of
from quantkit.schemes import settings as settings_of

SKIPPED = "skipped by a rule"
_SETTINGS = {
    "method", "scheme", "activations", "scale_format", "bits", "group_size", "symmetric", "signed_scales", "codebook",
}  # fmt: skip


def assign(
    recipe: Recipe, model: StreamedModel, trees: list[LayerTree], dtype: torch.dtype, format: Format
) -> tuple[dict[str, Treatment], int | None, list[str]]:
    """The treatment of each Linear that is not skipped, by its name on disk, the recipe's own group size, and notes."""
    places, changed = _places(model, trees), changes(recipe, model, trees)
    base = recipe.model_dump(include=_SETTINGS) | {"skip": False, "option": "--group-size"}
    choices(base, dtype)  # its mistakes are not a rule's
    settings = {
        key: base | {"skip": _left_dense(model, model.path(*place), format)} | changed[key]
        for key, place in places.items()
    }
    widths = {key: trees[index].shapes[name][1] for key, (index, name) in places.items() if not settings[key]["skip"]}
    notes = _settle_types(settings, widths, places, model)
    if not widths and format.only_experts and not model.experts:
        raise QuantkitError(
            f"The format {format.name} holds only the experts of gpt-oss. Use --format compressed-tensors."
        )
    if not widths:
        raise QuantkitError("The rules skip every Linear, so there is nothing to quantize.")

    default = _settle_group_sizes(settings, widths, format.group_sizes)
    treat = cache(lambda items: _treatment(dict(items), dtype, format))
    treatments = {key: treat(tuple(settings[key].items())) for key in widths}
    for key, treatment in treatments.items():
        if treatment.grid.block_rows == 1 and widths[key] % (size := treatment.grid.group_size or 1):
            raise QuantkitError(
                f"{name_of(treatment.grid)} has groups of {size}, which do not divide the input width of {key} "
                f"({widths[key]}). Skip it with a rule, or use another scheme."
            )
    for index, tree in enumerate(trees):
        for joined in _fused(tree) if format.fused else ():
            keys = [model.parts(index, name)[0].key for name in joined]
            if not all(key in treatments and runs_apart(recipe, format, treatments[key].grid) for key in keys):
                _check_fused(keys, treatments)
        for group in (group for group in tree.groups if group.experts):
            names = [each.first for each in with_seconds([group])]
            _check_experts([[part.key for part in model.parts(index, name)] for name in names], treatments)
    return treatments, default or recipe.group_size, notes


def _settle_types(
    settings: dict[str, dict[str, Any]],
    widths: dict[str, int],
    places: dict[str, tuple[int, str]],
    model: StreamedModel,
) -> list[str]:
    """Give each Linear its type in a mix of GGUF's, or one that its width fits. One that fits none leaves `widths`."""
    experts, misfits = max((block.count for block in model.experts.values()), default=0), Counter[tuple[str, Any]]()
    for key in [key for key in widths if settings[key]["scheme"] in (*ggml.TYPES, *ggml.MIXES)]:
        (index, name), own = places[key], settings[key]
        if own["bits"] != SCHEMES[own["scheme"]][0].bits and own["bits"] in ggml.BY_BITS:  # a rule gave only those
            own["scheme"] = ggml.usual_type(ggml.BY_BITS[own["bits"]])
        choices(own, torch.float16)  # before its mistakes are overwritten
        wanted = ggml.in_layer(own["scheme"], name, index, len(model.layers), experts)
        if (fitting := ggml.fitting(wanted, widths[key])) != wanted:
            misfits[wanted, fitting] += 1
        if fitting:
            own |= {"scheme": fitting, "bits": ggml.TYPES[fitting].bits, "group_size": None, "symmetric": True}
        else:
            del widths[key]
    return [ggml.misfit_note(f"{count} Linear{'s' * (count > 1)}", *types) for types, count in misfits.items()]


def _left_dense(model: StreamedModel, path: str, format: Format) -> bool:
    return path.endswith(format.leaves_dense) or (format.only_experts and path.rpartition(".")[0] not in model.experts)


def _places(model: StreamedModel, trees: list[LayerTree]) -> dict[str, tuple[int, str]]:
    """Each Linear's layer and its name within that, by its name on disk."""
    return {
        part.key: (index, name)
        for index, tree in enumerate(trees)
        for name in tree.shapes
        for part in model.parts(index, name)
    }


def changes(recipe: Recipe, model: StreamedModel, trees: list[LayerTree]) -> dict[str, dict[str, Any]]:
    """The settings that the rules give each Linear, by its name on disk."""
    places = _places(model, trees)
    changed: dict[str, dict[str, Any]] = {key: {} for key in places}
    for number, rule in enumerate(recipe.rules or (), 1):
        try:
            own = rule.changes | ({"option": "group_size"} if rule.scheme or rule.group_size else {})
            for key in _picked(rule, places, model, trees):
                changed[key] |= own
        except QuantkitError as error:
            raise QuantkitError(f"Rule {number}: {error}") from None
    return changed


def _treatment(settings: dict[str, Any], dtype: torch.dtype, format: Format) -> Treatment:
    """Where the settings leave the activations open, they are the first that the format takes."""
    return Treatment(settings["method"], format.fitted(max(choices(settings, dtype), key=format.takes)))


def _settle_group_sizes(
    settings: dict[str, dict[str, Any]], widths: dict[str, int], usual: tuple[int, ...]
) -> int | None:
    """Fill in those of integer grids. Gives the one that was chosen for the recipe itself, if any."""
    pools: dict[tuple[int | None, str], dict[str, int]] = defaultdict(dict)
    for key, width in widths.items():
        if chooses_group_size(settings[key]["scheme"]):
            pools[settings[key]["group_size"], settings[key]["option"]][key] = width
    sizes = {pool: group_size(pool[0], members, pool[1], usual) for pool, members in pools.items()}
    for pool, members in pools.items():
        for key in members:
            settings[key]["group_size"] = sizes[pool]
    return sizes.get((None, "--group-size"))


def _picked(
    rule: Rule, places: dict[str, tuple[int, str]], model: StreamedModel, trees: list[LayerTree]
) -> Iterator[str]:
    """Every pattern must match something: a misspelt one would change nothing and go unnoticed."""
    layers = {index for span in rule.layers for index in _layers(span, len(trees))}
    within = {key: name for key, (index, name) in places.items() if index in layers}
    for pattern in rule.match:
        found = [key for key, name in within.items() if _matches(pattern, key) or _matches(pattern, name)]
        dense = (model.path(index, name) for index in sorted(layers) for name in trees[index].dense)
        if not found and (name := next((name for name in dense if _matches(pattern, name)), None)):
            if not rule.skip:
                raise QuantkitError(f"'{pattern}' matches only {name}, which always stays dense. `inspect` says why.")
        elif not found:
            names = list(dict.fromkeys(within.values()))
            near = difflib.get_close_matches(pattern, names + [name.rpartition(".")[2] for name in names], n=1)
            hint = f"Did you mean '{near[0]}'?" if near else f"They are: {some(names, 8)}."
            raise QuantkitError(f"'{pattern}' matches no Linear in the layers to quantize. {hint}")
        yield from found


def _matches(pattern: str, name: str) -> bool:
    """By whole parts of the dotted name: `mlp` picks `mlp.gate_proj`, and `gate` does not."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _layers(span: str, count: int) -> range:
    parts: Any = SPAN.fullmatch(span)
    ends = int(parts["first"]), int(parts["last"] or -1 if parts["range"] else parts["first"])
    first, last = (end + count if end < 0 else end for end in ends)
    if not 0 <= first <= last < count:
        raise QuantkitError(f"layers {span} is not a range within the model's layers, 0-{count - 1}.")
    return range(first, last + 1)


def group_size(asked: int | None, widths: dict[str, int], option: str, usual: tuple[int, ...] = ENGINE_GROUPS) -> int:
    common = gcd(*widths.values())
    fitting = [size for size in usual if size != PER_CHANNEL and common % size == 0]
    size = asked or (fitting or usual[-1:])[0]
    if size == PER_CHANNEL or common % size == 0:
        return size
    misfits = [f"{name} ({columns})" for name, columns in widths.items() if columns % size]
    sizes = fitting or [size for size in range(128, 7, -1) if common % size == 0][:2]
    raise QuantkitError(
        f"The group size {size} does not divide the input width of {some(misfits, 2)}. "
        f"Use {option} {' or '.join([*map(str, sizes), '-1 (one group for each channel)'])}."
    )


def runs_apart(recipe: Recipe, format: Format, grid: Grid) -> bool:
    """Whether q, k and v may differ. transformers joins nothing."""
    asked = (recipe.engine, format.name) == ("transformers", "compressed-tensors")
    return not format.fused or (asked and grid.is_weight_only_int)


def _fused(tree: LayerTree) -> Iterator[tuple[str, ...]]:
    """Engines join the Linears of one module that read the same input: q, k and v, or gate and up."""
    for group in tree.groups:
        siblings = defaultdict(list)
        for name in group.linears:
            siblings[name.rpartition(".")[0]].append(name)
        yield from map(tuple, siblings.values())


def _in_words(treatment: Treatment | None) -> str:
    """All that a rule can change of its grid."""
    if treatment is None:
        return "skipped"
    return grid_in_words(settings_of(treatment.grid)) + ", ue8m0 scales" * (treatment.grid.scale_format == "ue8m0")


def _check_fused(keys: list[str], treatments: dict[str, Treatment]) -> None:
    grids = {key.rpartition(".")[2]: _in_words(treatments.get(key)) for key in keys}
    if len(set(grids.values())) == 1 and (first := treatments.get(keys[0])):
        grid = first.grid  # a number for the whole fused matrix is chosen in one solve
        if grid.block_rows is None or grid.scale_format == "e4m3" or grid.has_static_inputs:
            grids = {key.rpartition(".")[2]: treatments[key].method for key in keys}
    if len(set(grids.values())) > 1:
        given = "; ".join(f"{name}: {grid}" for name, grid in grids.items())
        raise QuantkitError(
            f"vLLM and SGLang fuse Linears of {keys[0].rpartition('.')[0]} that the rules treat differently ({given}). "
            f"Give them one rule, with match: [{', '.join(grids)}]."
        )


def _check_experts(stacks: list[list[str]], treatments: dict[str, Treatment]) -> None:
    """In GGUF, each stack has a type of its own."""

    def unlike(key: str, first: str) -> bool:
        own, common = treatments.get(key), treatments.get(stacks[0][0])
        if own and common and own.method == common.method and own.grid.name in ggml.TYPES:
            return own != treatments.get(first)
        return own != common

    keys = stacks[0]
    if odd := [key for stack in stacks for key in stack if unlike(key, stack[0])]:
        raise QuantkitError(
            f"Engines take one scheme for all experts of a layer, but the rules treat {keys[0]} and {odd[0]} "
            "differently. Give them one rule, with match: experts."
        )


def regroup(model: StreamedModel, trees: list[LayerTree], treatments: Mapping[str, Hashable]) -> list[LayerTree]:
    """The trees of what is quantized, given each Linear's treatment by its name on disk."""
    return [
        _regroup(tree, {name: treatments.get(model.parts(index, name)[0].key) for name in tree.shapes})
        for index, tree in enumerate(trees)
    ]


def _regroup(tree: LayerTree, treatments: dict[str, Hashable]) -> LayerTree:
    """The tree with one treatment for each group, given each Linear's by its name within the layer.

    An absorber scales the input of every reader, so it is lost if they are not all treated alike, but for the widths of
    a norm's readers. A skipped Linear absorbs nothing, which leaves its tensors as they are.
    """
    skipped = {name: SKIPPED for name, treatment in treatments.items() if treatment is None}
    groups = []
    for group in tree.groups:
        parts: dict[Hashable, dict[str, int]] = defaultdict(dict)
        for name, rows in group.linears.items():
            parts[treatments[name]][name] = rows
        readers = {
            treatments[name] for other in tree.groups if other.absorber == group.absorber for name in other.linears
        }
        if group.absorber and group.absorber.kind != "rows":
            readers = set(map(_without_width, readers))
        if group.absorber and (len(readers) > 1 or group.absorber.module in skipped):
            group = replace(group, absorber=None, riders=())
        groups += [replace(group, linears=linears) for treatment, linears in parts.items() if treatment]
    return replace(tree, groups=tuple(groups), dense=tree.dense | skipped, joined=tuple(_fused(tree)))


def _without_width(treatment: Hashable) -> Hashable:
    if isinstance(treatment, Treatment) and (treatment.grid.is_weight_only_int or treatment.grid.name in ggml.TYPES):
        return treatment.method
    return treatment
