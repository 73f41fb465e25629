"""A model as one program from noise to pictures, for `torch.export` and for ONNX."""

import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from posthoc.errors import PosthocError, first_line, require
from posthoc.models.run import placed
from posthoc.seeding import Noise, numpy_normal
from posthoc.tasks.capabilities import DrawsFromNoise
from posthoc.tasks.model import Model
from posthoc.tasks.standalone import check_alone

_MARK = "posthoc"
_CHECKED_SEEDS = ([0], [1, 2, 3])
"""Two batches, neither of the size that is traced."""
_LARGEST_ONNX_FILE = 1536 * 2**20
"""Bytes of weights, with room for the graph. ONNX cannot hold more than 2 GiB in one file."""
_TRACES = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")
"""What torch keeps of where each operation came from, the paths of source files among it."""


def _drawing(model: Model) -> DrawsFromNoise:
    if not isinstance(model.task, DrawsFromNoise) or model.task.spec.frames:
        raise PosthocError(
            "only posthoc's own denoising models, students and image GANs can be one program. "
            "Use --to diffusers for a pipeline or a fine-tune, and --to safetensors for any other."
        )
    if getattr(model.settings, "churn", 0):
        raise PosthocError("a program takes one noise, and churn needs more at each step. Add --set churn=0.")
    return model.task


def _inputs(model: Model, seeds: list[int]) -> dict[str, Tensor]:
    """The program's inputs by their names, in order. Sources and vector labels are random."""
    task = model.task
    name, shape = _drawing(model).first_noise()
    inputs = {"noise": task.noise(seeds).normal(name, *shape)}
    examples = Noise.of(seeds, "example")
    if task.spec.classes:
        inputs["label"] = task.condition(seeds)["label"]
    elif task.spec.label_dim:
        inputs["label"] = examples.normal("label", task.spec.label_dim)
    if task.source_shape:
        inputs["source"] = examples.integers("source", 256, *task.source_shape).byte()
    return inputs


class _Program(nn.Module):
    """The networks are not its submodules, so only the tensors that sampling reads are stored."""

    def __init__(self, model: Model, conditions: list[str]) -> None:
        super().__init__()
        self.model, self.conditions = model, conditions

    def forward(self, noise: Tensor, label: Tensor | None = None, source: Tensor | None = None) -> Tensor:
        given = [value for value in (label, source) if value is not None]
        condition = dict(zip(self.conditions, given, strict=True))
        return _drawing(self.model).from_noise(noise, condition, self.model.settings)


@contextmanager
def _explained(step: str) -> Iterator[None]:
    """Without the exporters' remarks on their own workings, and with one line if they fail."""
    logs = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")]
    levels = [log.level for log in logs]
    try:
        for log in logs:
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    except (PosthocError, OSError):
        raise
    except Exception as error:
        raise PosthocError(
            f"{step} failed for this model: {first_line(error)} Use --to safetensors for it."
        ) from error
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)


def _traced(model: Model) -> torch.export.ExportedProgram:
    inputs = _inputs(model, [0, 1])
    program, examples = _Program(model, list(inputs)[1:]), tuple(inputs.values())
    any_batch = [{0: torch.export.Dim.DYNAMIC} for _ in examples]
    with model.sampling():
        # This leaves the weights normalised, and so they are stored.
        program(*examples)
        with _explained("torch.export"):
            exported = torch.export.export(program, examples, dynamic_shapes=any_batch)
    for module in exported.graph_module.modules():
        for node in module.graph.nodes:
            for key in _TRACES:
                node.meta.pop(key, None)
    return exported


def _write_torch(model: Model, path: Path) -> None:
    exported = _traced(model)
    with _explained("torch.export"), path.open("wb") as file:
        torch.export.save(exported, file, extra_files={_MARK: ""})


def _write_onnx(model: Model, path: Path) -> None:
    for library in ("onnxscript", "onnxruntime"):
        require(library, "onnx", "Exporting to ONNX")
    names, exported = list(_inputs(model, [0])), _traced(model)
    with _explained("torch.onnx"):
        program: Any = torch.onnx.export(
            exported, input_names=names, output_names=["pictures"], verbose=False
        )
    graph = program.model.graph
    program.rename_axes({str(value.shape[0]): "batch" for value in graph.inputs})
    for holder in (graph, *graph.all_nodes(), *graph.inputs, *graph.outputs, *graph.initializers.values()):
        holder.metadata_props.clear()
    program.model.producer_name = _MARK
    program.save(path, external_data=needs_second_file(model))


def needs_second_file(model: Model) -> bool:
    """Whether ONNX must keep the weights beside the graph, in NAME.onnx.data."""
    tasks = [model.task, model.guide.task] if model.guide else [model.task]
    weights = sum(weight.numel() for task in tasks for weight in task.main.parameters())
    return 4 * weights > _LARGEST_ONNX_FILE


def _is_our_torch(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/extra/{_MARK}") for name in archive.namelist())


def _is_our_onnx(path: Path) -> bool:
    # The producer's name is the file's second field.
    with path.open("rb") as file:
        return _MARK.encode() in file.read(16)


@dataclass(frozen=True)
class Runtime:
    """What runs a program."""

    suffix: str
    write: Callable[[Model, Path], None]
    is_ours: Callable[[Path], bool]
    library: str
    opening: str
    """Python that opens `{file}` and defines `draw`, from NumPy arrays by their names to pictures."""


TORCH = Runtime(
    ".pt2",
    _write_torch,
    _is_our_torch,
    "torch",
    """program = torch.export.load({file!r}).module()


def draw(**inputs):
    return program(*map(torch.from_numpy, inputs.values())).numpy()""",
)
ONNX = Runtime(
    ".onnx",
    _write_onnx,
    _is_our_onnx,
    "onnxruntime",
    """session = onnxruntime.InferenceSession({file!r})


def draw(**inputs):
    return session.run(None, inputs)[0]""",
)


def program_usage(runtime: Runtime, model: Model, out: Path) -> str:
    """Python without posthoc that opens the program, and draws the pictures of the first seeds."""
    spec, source_shape = model.task.spec, model.task.source_shape
    name, shape = _drawing(model).first_noise()
    lines = ["seeds = [0, 1, 2, 3]", "noise = np.stack([noise_of(seed) for seed in seeds])"]
    if spec.classes:
        lines.append(f"label = np.array(seeds, np.int64) % {len(spec.classes)}  # The classes in turn.")
    elif spec.label_dim:
        lines.append(f"label = np.zeros((len(seeds), {spec.label_dim}), np.float32)  # Put your labels here.")
    if source_shape:
        lines.append(f"source = np.zeros((len(seeds), *{source_shape}), np.uint8)  # Put your pictures here.")
    arguments = ", ".join(f"{key}={key}" for key in _inputs(model, [0]))
    lines.append(f"pictures = draw({arguments})  # uint8 (N, C, H, W)")
    return "\n\n\n".join(
        [
            f"from statistics import NormalDist\n\nimport numpy as np\nimport {runtime.library}\n\n"
            + runtime.opening.format(file=out.name),
            numpy_normal("noise_of", "sample", name, shape),
            "\n".join(lines),
        ]
    )


_CHECK = """
folder, batches = given
pictures = np.concatenate([
    draw(**{**np.load(f"{folder}/{number}.npz"), "noise": np.stack([noise_of(seed) for seed in batch])})
    for number, batch in enumerate(batches)
])
"""


def _check(model: Model, path: Path, usage: str) -> int:
    """Run the card's code in a Python that cannot import posthoc. Returns the largest difference."""
    ours = []
    with TemporaryDirectory() as folder:
        for number, seeds in enumerate(_CHECKED_SEEDS):
            inputs = _inputs(model, seeds)
            arrays: dict[str, Any] = {key: value.numpy() for key, value in inputs.items()}
            np.savez(Path(folder, f"{number}.npz"), **arrays)
            del inputs["noise"]
            ours += [pictures for _, pictures in model.batches(seeds, inputs)]
        return check_alone(usage + _CHECK, [folder, _CHECKED_SEEDS], path.parent, torch.cat(ours))


def write_program(runtime: Runtime, model: Model, path: Path, usage: str) -> int:
    """Write it in float32 and check it. Returns the most levels by which a pixel differed from ours."""
    model = placed(model.with_settings(precision="fp32"), torch.device("cpu"))
    runtime.write(model, path)
    return _check(model, path, usage)
