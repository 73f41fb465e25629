"""What a sweep of a transformers run costs. It reads Linux's counters of a process.

    python -m benchmarks.speed.transformers_sweep large FOLDER [--device DEVICE]
    python -m benchmarks.speed.transformers_sweep chat FOLDER [--earlier SRC] [--device DEVICE]

`large` writes 8 checkpoints of 1 GB, times candidates against reading their inputs, and sweeps them.
`chat` trains a LoRA of SmolLM2-135M-Instruct with TRL, compares our loss with its `eval_loss`, and sweeps it.
`--earlier` is the `src` folder of another release, which sweeps the same run. FOLDER can be deleted after.
"""

import argparse
import importlib
import inspect
import json
import os
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

CHECKPOINTS = 8
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULES = (
    "math",
    "os",
    "operator",
    "statistics",
    "shutil",
    "time",
    "calendar",
    "locale",
    "inspect",
    "codecs",
)
SWEEP = """
import json, resource, sys, time
began = time.perf_counter()
import posthoc
record = posthoc.sweep_checkpoints(sys.argv[1], sys.argv[2], text=sys.argv[3], device=sys.argv[4], show=False)
usage, counters = resource.getrusage(resource.RUSAGE_SELF), open("/proc/self/io").read().split()
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(
    f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU in {time.perf_counter() - began:.0f} s, "
    f"{record['passes']:.1f} passes, {int(counters[3]) / 1e9:.2f} GB written, a peak of {peak / 1e6:.2f} GB: "
    f"{record['winner']['label']}"
)
"""


def sweep(title, run, out, text, device, source=None):
    """In a process of its own, so that its imports and its peak memory count."""
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    print(f"{title}: ", end="", flush=True)
    subprocess.run([sys.executable, "-c", SWEEP, run, out, text, device], check=True, env=environment)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def seconds(work, uncached):
    """The CPU time and the wall time of a second call, with the files `uncached` read from the disk."""
    for _ in range(1 if uncached else 2):
        for path in uncached:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        cpu, wall = time.process_time(), time.perf_counter()
        work()
    return time.process_time() - cpu, time.perf_counter() - wall


@torch.no_grad()
def write_large_run(run):
    import transformers

    sizes = {
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "num_hidden_layers": 15,
        "num_attention_heads": 12,
    }
    config = transformers.LlamaConfig(vocab_size=49_152, tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for step in range(1, CHECKPOINTS + 1):
        for parameter in model.parameters():
            parameter.view(-1, 1536).copy_(0.02 * torch.randn(1536))
            parameter.view(-1, 1536).mul_(torch.randn(parameter.numel() // 1536, 1))
        model.save_pretrained(run / f"checkpoint-{step}")
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(run)


def time_candidates(run, device):
    from posthoc.ema.collection import SnapshotSet
    from posthoc.search.checkpoints.pool import Pool
    from posthoc.search.checkpoints.timeline import timelines_of
    from posthoc.search.scores.base import Trial
    from posthoc.search.scores.transformers.loading import LoadedModel

    pool = Pool([SnapshotSet.open(run)])
    (line,), models = timelines_of(pool, soup=False), LoadedModel(pool.like.path, None, device)
    buffer, files = bytearray(2**20), sorted(run.glob("checkpoint-*/*.safetensors"))

    def read(count):
        for path in files[:count]:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def put(count):
        models.open(Trial(object(), dict, stored=lambda: pool.tensors(line.window(0, count - 1))))

    for count in (1, 4):
        for source, uncached in (("the system's cache", []), ("the disk", files[:count])):
            reading, putting = (seconds(partial(work, count), uncached) for work in (read, put))
            print(
                f"the mean of {count} from {source}: {putting[0]:.2f} s of CPU in {putting[1]:.2f} s; "
                f"reading alone takes {reading[0]:.2f} s in {reading[1]:.2f} s"
            )
    models.close()


def large(folder, device):
    if not (folder / "run" / "tokenizer_config.json").exists():
        write_large_run(folder / "run")
    print(f"a checkpoint has {next(folder.glob('run/*/*.safetensors')).stat().st_size / 1e9:.2f} GB")
    time_candidates(folder / "run", torch.device(device))
    text = write_lines(folder / "valid.jsonl", [{"text": f"Line {number}"} for number in range(12)])
    sweep("the sweep", folder / "run", folder / "out", text, device)


def conversations():
    """Questions on Python's standard library, which its docstrings answer."""
    rows = []
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            answer = (inspect.getdoc(function) or "").partition("\n")[0]
            if not name.startswith("_") and answer.endswith(".") and len(answer) < 70:
                turns = {"system": "Be brief.", "user": f"What does {module}.{name} do?", "assistant": answer}
                rows.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    random.Random(0).shuffle(rows)
    return {"valid": rows[:48], "test": rows[48:144], "train": rows[144:176]}


def chat(folder, device, earlier):
    import datasets
    import peft
    import transformers
    import trl

    from posthoc.ema.finding.opening import open_checkpoint
    from posthoc.search.scores.base import Trial
    from posthoc.search.scores.transformers.text import open_text_score
    from posthoc.weights.tensors import read_entries

    splits, run = conversations(), folder / "run"
    tables = {
        name: datasets.Dataset.from_list(
            [{"prompt": row["messages"][:2], "completion": row["messages"][2:]} for row in rows]
        )
        for name, rows in splits.items()
    }
    steps = {"max_steps": 3 * CHECKPOINTS, "save_steps": 3, "eval_steps": 3, "eval_strategy": "steps"}
    rate = {"learning_rate": 2e-3, "lr_scheduler_type": "constant", "per_device_train_batch_size": 4}
    plain = {
        "use_cpu": device == "cpu",
        "report_to": [],
        "disable_tqdm": True,
        "gradient_checkpointing": False,
    }
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(SMOLLM),
        trl.SFTConfig(
            str(run), **steps, **rate, **plain, per_device_eval_batch_size=48, save_only_model=True
        ),
        train_dataset=tables["train"],
        eval_dataset={name: tables[name] for name in ("valid", "test")},
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    held_out, trainer.eval_dataset = trainer.eval_dataset, trainer.eval_dataset["valid"]
    trainer.train()
    logged = {
        entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry
    }
    best = run / f"checkpoint-{min(logged, key=logged.get)}"

    valid = write_lines(folder / "valid.jsonl", splits["valid"])
    score = open_text_score(best, valid, None, None, None, torch.device(device))
    rows = score.part(
        Trial(best, dict, stored=lambda: read_entries(open_checkpoint(best).entries)), range(48)
    )
    print(f"{best.name}: eval_loss {min(logged.values()):.4f}, ours {score.estimate(rows)[0].value:.4f}")
    score.close()

    results = {"the Trainer's best": best, "the winner": folder / "out" / "best"}
    sweep("the sweep", run, folder / "out", valid, device)
    if earlier:  # 0.2.0 reads a chat only with its template applied.
        texts = [
            trainer.processing_class.apply_chat_template(row["messages"], tokenize=False)
            for row in splits["valid"]
        ]
        rendered = write_lines(folder / "rendered.jsonl", [{"text": text} for text in texts])
        sweep("the earlier release", run, folder / "earlier", rendered, device, earlier)
        results["the earlier release's winner"] = folder / "earlier" / "best"
    for name, path in results.items():
        peft.set_peft_model_state_dict(trainer.model, peft.load_peft_weights(str(path)))
        print(f"test loss of {name}: {trainer.evaluate(held_out['test'])['eval_loss']:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("large", "chat"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.case == "large":
        large(arguments.folder, arguments.device)
    else:
        chat(arguments.folder, arguments.device, arguments.earlier)


if __name__ == "__main__":
    main()
