"""LoRA: which projections get a low-rank update `scale x B A`, and the weight table's entries for its factors.

Factors are named and shaped as PEFT has them, one pair for each Hugging Face module. As there, each expert has one
pair for its gate and up projections together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import cycle

from slimecp.blocks.architecture import Architecture
from slimecp.blocks.model_table import megatron_name, weight_table
from slimecp.blocks.table import Entry, HfTensor, Part, Split
from slimecp.errors import UsageError

ALL_LINEAR, EVERY_PROJECTION = "all-linear", "*"
A_SUFFIX, B_SUFFIX = ".lora_A.weight", ".lora_B.weight"

# Qwen3-Next's names, which launchers also use for Qwen3.5.
_JOINED = {
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_z": "in_proj_qkvz",
    "in_proj_b": "in_proj_ba",
    "in_proj_a": "in_proj_ba",
}


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: Sequence[str]
    excluded: Sequence[str] = ()
    fused: bool = False  # the modules that are one matrix here, such as q, k and v, are adapted together and share A

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Adapter:
    """Of one parameter. A stacks its modules' factors; B has the adapted rows, in the parameter's order."""

    base: Entry
    a: Entry
    b: Entry
    modules: tuple[str, ...]

    @property
    def pairs(self) -> list[tuple[str, HfTensor, HfTensor]]:
        """Each module with its A and its B."""
        return list(zip(self.modules, cycle(self.a.tensors), self.b.tensors))

    def row_runs(self, ranks: int) -> Iterator[tuple[int, int, int]]:
        """For each run of a rank's B: its first row in the parameter, its height, and which of A's factors it meets."""
        start = 0
        for part in self.base.parts:
            height = sum(rows.count for rows in part) // (ranks if self.base.split is Split.ROWS else 1)
            if (module := _module(part[0].tensor)) in self.modules:
                yield start, height, self.modules.index(module) % len(self.a.parts)
            start += height


def plan_adapters(model: Architecture, lora: Lora, table: Sequence[Entry] | None = None) -> list[Adapter]:
    """Every pattern must name a projection: by Hugging Face's name or Megatron's, alone or as the end of a path."""
    projections = [(entry, _names(model, entry)) for entry in table or weight_table(model) if _is_projection(entry)]

    def matching(flag: str, patterns: Sequence[str]) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            offered = (names for entry, names in projections if entry.adapted_unasked or pattern != ALL_LINEAR)
            modules = {module for names in offered for module in names if _matches(pattern, names[module])}
            if not modules:
                leaves = dict.fromkeys(module.rpartition(".")[2] for _, names in projections for module in names)
                raise UsageError(
                    f"{flag}: {pattern!r} names no projection of this model. It has {', '.join(leaves)}; "
                    f"{ALL_LINEAR} takes them all"
                )
            found |= modules
        return found

    targeted, excluded = matching("--target-modules", lora.targets), matching("--exclude-modules", lora.excluded)
    adapters = []
    for entry, names in projections:
        wanted = names if lora.fused and targeted & names.keys() else [name for name in names if name in targeted]
        if modules := tuple(module for module in wanted if module not in excluded):
            adapters.append(_adapter(entry, modules, lora))
    if not adapters:
        raise UsageError("--exclude-modules leaves nothing of --target-modules to adapt")
    return adapters


def adapter_table(adapters: Sequence[Adapter]) -> list[Entry]:
    return [entry for adapter in adapters for entry in (adapter.a, adapter.b)]


def _is_projection(entry: Entry) -> bool:
    """A matrix of a layer that ranks split, or that says so. That leaves out routers, gates and convolutions."""
    is_split_matrix = entry.split is not Split.NONE and len(entry.parts[0][0].tensor.shape) == 2
    return entry.part in (Part.LAYERS, Part.TOWER) and (is_split_matrix or entry.adaptable)


def _module(tensor: HfTensor) -> str:
    return tensor.name.removesuffix(".weight")


def _names(model: Architecture, entry: Entry) -> dict[str, list[str]]:
    """The entry's modules, each with all the paths that name it."""
    parameter = entry.parameter.removesuffix(".weight")
    if entry.part is Part.TOWER:
        return {parameter: [parameter]}
    megatron = f"decoder.layers.{entry.layer}.{megatron_name(model, entry).name}".removesuffix(".weight")
    if entry.split is Split.EXPERTS:
        stored = [_module(rows.tensor) for rows in entry.parts[0][:2] if ".experts.0." in rows.tensor.name]
        module = model.names.layer.format(entry.layer) + parameter
        if all(name.endswith("_proj") for name in stored):  # transformers stacks those under their own names
            joined = "_".join(name.rpartition(".")[2].removesuffix("_proj") for name in stored)
            module = f"{stored[0].partition('.experts.0.')[0]}.experts.{joined}_proj"
        return {module: [module, megatron, *stored, *(name.replace(".experts.0.", ".experts.") for name in stored)]}
    paths = ((module, *module.rpartition(".")[::2]) for module in map(_module, entry.tensors))
    return {module: [module, megatron, f"{parent}.{_JOINED.get(leaf, leaf)}"] for module, parent, leaf in paths}


def _matches(pattern: str, paths: Sequence[str]) -> bool:
    ending = "*" if pattern == ALL_LINEAR else "*." + pattern.replace("language_model.", "")
    return any(fnmatchcase(f".{path}", ending) for path in paths)


def _adapter(entry: Entry, modules: tuple[str, ...], lora: Lora) -> Adapter:
    outputs, inputs = entry.local_shape(1)

    def factor(name: str, split: Split, *tensors: HfTensor) -> Entry:
        parameter = f"{entry.parameter}.{name}"
        return replace(Entry.stacking(parameter, split, *tensors, float32=True), layer=entry.layer, part=entry.part)

    if entry.split is Split.EXPERTS:
        experts = len({rows.tensor.name.rsplit(".", 2)[0] for rows in entry.parts[0]})
        a = factor("a", Split.EXPERTS, HfTensor(modules[0] + A_SUFFIX, (experts, lora.rank, inputs)))
        b = factor("b", Split.EXPERTS, HfTensor(modules[0] + B_SUFFIX, (experts, outputs // experts, lora.rank)))
        return Adapter(entry, a, b, modules)
    # The factor on the side that TP splits is split too, and the other is whole on every rank.
    splits = (Split.NONE, Split.ROWS) if entry.split is Split.ROWS else (entry.split, Split.NONE)
    a_tensors = [HfTensor(module + A_SUFFIX, (lora.rank, inputs)) for module in modules[: 1 if lora.fused else None]]
    b_tensors = {each: HfTensor(_module(each) + B_SUFFIX, (each.shape[0], lora.rank)) for each in entry.tensors}
    parts = tuple(
        tuple(replace(rows, tensor=b_tensors[rows.tensor]) for rows in part)
        for part in entry.parts
        if _module(part[0].tensor) in modules
    )
    return Adapter(entry, factor("a", splits[0], *a_tensors), replace(factor("b", splits[1]), parts=parts), modules)
