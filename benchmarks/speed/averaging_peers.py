"""`posthoc reconstruct` beside the averaging tools that people use today, each on its own kind of checkpoint.

    python -m benchmarks.speed.averaging_peers FOLDER [--mergekit CMD] [--timm CMD] [--musubi CMD]

Each CMD starts that tool in your own installation of it, and a tool that is not given is left out:

    --mergekit mergekit-yaml
    --timm "python pytorch-image-models/avg_checkpoints.py"
    --musubi "python musubi-tuner/lora_post_hoc_ema.py"

FOLDER gets about 2 GB for each. Times are of whole processes, with the inputs in the page cache. The error is
an output's distance from the float64 average that its tool was asked for, as a share of that average's norm.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

CHECKPOINTS, BETA = 8, 0.8
EVEN = [1 / CHECKPOINTS] * CHECKPOINTS


class Contender(NamedTuple):
    name: str
    command: list
    shares: list  # of the checkpoints in the average that it is asked for


def posthoc(inputs, out, *flags):
    return [sys.executable, "-m", "posthoc", "reconstruct", "--indir", inputs, "--outdir", out, *flags]


def walk(state, size):
    """The states of a random walk from this one."""
    import torch

    noise = torch.randn(2**25) * size
    for _ in range(CHECKPOINTS):
        for tensor in state.values():
            start = int(torch.randint(len(noise) - tensor.numel(), ()))
            tensor += noise[start : start + tensor.numel()].view(tensor.shape)
        yield state


class Mergekit:
    title = "Llama folders of 125M parameters in bfloat16"

    def write(self, inputs):
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {
            "hidden_size": 768,
            "intermediate_size": 2048,
            "num_hidden_layers": 11,
            "num_attention_heads": 12,
        }
        model = LlamaForCausalLM(LlamaConfig(vocab_size=31_000, **sizes)).to(torch.bfloat16)
        for step, _ in enumerate(walk(model.state_dict(), 0.002), 1):
            model.save_pretrained(inputs / f"checkpoint-{step}00")

    def contenders(self, tool, inputs, out):
        models = [{"model": str(path), "parameters": {"weight": 1}} for path in sorted(inputs.iterdir())]
        config = inputs.with_suffix(".yaml")
        config.write_text(json.dumps({"merge_method": "linear", "dtype": "bfloat16", "models": models}))
        yield Contender("posthoc", posthoc(inputs, out, "--last", CHECKPOINTS), EVEN)
        yield Contender("mergekit", [*tool, config, out, "--no-copy-tokenizer"], EVEN)

    def effect(self, tensors):
        return tensors["model.layers.0.mlp.up_proj.weight"].double()


class Timm:
    title = "timm's files of 31M parameters, with an optimizer's state"

    def write(self, inputs):
        import torch

        from benchmarks.data_sets.reconstruction_inputs import network

        settings = argparse.Namespace(eval_metric="top1", val_split="validation")
        for epoch, state in enumerate(walk(network(31_000_000).state_dict(), 0.1), 1):
            momenta = {number: {"momentum_buffer": t.clone()} for number, t in enumerate(state.values())}
            saved = {
                "epoch": epoch,
                "arch": "net",
                "state_dict": state,
                "metric": 70.0 + epoch,
                "args": settings,
            }
            saved["optimizer"] = {"state": momenta, "param_groups": []}
            torch.save(saved, inputs / f"checkpoint-{epoch}.pth.tar")

    def contenders(self, tool, inputs, out):
        yield Contender(
            "posthoc", posthoc(inputs, out, "--best", CHECKPOINTS, "--format", "safetensors"), EVEN
        )
        flags = ["--input", inputs, "--output", out / "mean.safetensors", "-n", CHECKPOINTS, "--safetensors"]
        yield Contender("timm", [*tool, *flags], EVEN)

    def effect(self, tensors):
        return tensors["0.conv0"].double()


class Musubi:
    title = "LoRAs of rank 32 on 240 layers of width 1,536, in bfloat16"

    def write(self, inputs):
        import torch
        from safetensors.torch import save_file

        layers = [f"lora_unet_blocks_{number}_q" for number in range(240)]
        state = {f"{layer}.lora_down.weight": torch.randn(32, 1536) * 0.015 for layer in layers}
        state |= {f"{layer}.lora_up.weight": torch.zeros(1536, 32) for layer in layers}
        for epoch, _ in enumerate(walk(state, 0.004), 1):
            stored = {name: tensor.bfloat16() for name, tensor in state.items()}
            stored |= {f"{layer}.alpha": torch.tensor(32.0) for layer in layers}
            save_file(stored, inputs / f"lora-{epoch:06d}.safetensors", {"ss_steps": f"{epoch}00"})

    def contenders(self, tool, inputs, out):
        yield Contender("posthoc", posthoc(inputs, out, "--last", CHECKPOINTS), EVEN)
        yield Contender(
            "posthoc --tensorwise", posthoc(inputs, out, "--last", CHECKPOINTS, "--tensorwise"), EVEN
        )
        shares = [BETA**age * (1 - BETA) for age in reversed(range(CHECKPOINTS))]
        shares[0] /= 1 - BETA
        flags = ["--no_sort", "--beta", BETA, "--output_file", out / "mean.safetensors"]
        yield Contender("musubi", [*tool, *sorted(inputs.iterdir()), *flags], shares)

    def effect(self, tensors):
        up, down = (tensors[f"lora_unet_blocks_0_q.lora_{factor}.weight"] for factor in ("up", "down"))
        return up.double() @ down.double()


CASES = {"mergekit": Mergekit(), "timm": Timm(), "musubi": Musubi()}
# A child's peak memory starts at its parent's, so a small process stands between us and the tool.
MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)
sys.exit(bool(status))
"""


def measured(command, out):
    """Wall seconds, CPU seconds and peak megabytes."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    began = time.perf_counter()
    child = subprocess.run(
        [sys.executable, "-c", MEASURE, *map(str, command)], capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    return time.perf_counter() - began, *map(float, child.stdout.split())


def compare(case, tool, inputs, repeats):
    from posthoc.weights.tensors import read_tensors

    def effect_in(path):
        file = next(path.rglob("*.safetensors")) if path.is_dir() else path
        return case.effect(read_tensors(file))

    effects, out = [effect_in(path) for path in sorted(inputs.iterdir())], inputs.with_name("out")
    print(f"{CHECKPOINTS} {case.title}")
    for name, command, shares in case.contenders(tool, inputs, out):
        runs = [measured(command, out) for _ in range(repeats)]
        wall, cpu, memory = map(statistics.median, zip(*runs, strict=True))
        truth = sum(share * effect for share, effect in zip(shares, effects, strict=True))
        error = (effect_in(out) - truth).norm() / truth.norm()
        print(f"  {name:22}{wall:6.1f} s {cpu:6.1f} CPU s {memory:7,.0f} MB   error {error:.2g}", flush=True)


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name in CASES:
        parser.add_argument(f"--{name}", metavar="CMD", type=shlex.split)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    tools = {name: getattr(options, name) for name in CASES if getattr(options, name)}
    if not tools:
        parser.error("name at least one tool")
    for name, tool in tools.items():
        inputs = options.folder / name
        if not inputs.exists():
            torch.manual_seed(0)
            inputs.mkdir(parents=True)
            CASES[name].write(inputs)
            os.sync()
        compare(CASES[name], tool, inputs, options.repeats)


if __name__ == "__main__":
    main()
