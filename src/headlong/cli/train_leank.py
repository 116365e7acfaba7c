"""`headlong train --kind leank`."""

from pathlib import Path
from typing import Any

from headlong.approximations import leank
from headlong.approximations.base import distant_keys
from headlong.backends.torch.pretrained import load_pretrained
from headlong.checkpoint.files import GgufFiles
from headlong.checkpoint.opening import open_checkpoint
from headlong.cli.flags import load_runner
from headlong.cli.terminal import report
from headlong.core import checks
from headlong.core.errors import HeadlongError
from headlong.core.method import parse_choice
from headlong.training.budget import Budget
from headlong.training.folder import RunFolder
from headlong.training.leank import LeanKMask, fit_mask
from headlong.training.run import start_accelerator

# The longest answer that a context must leave room for, with any tokenizer.
_ANSWER_TOKENS = 128


def train_mask(
    spec: str,
    name: str,
    output: Path,
    budget: Budget,
    device: str,
    overwrite: bool,
    given: dict[str, Any],
) -> None:
    for option in given.keys() - {"threads", "revision"}:
        raise HeadlongError(f"--kind leank makes up its own texts, so leave out {option}.")
    kind, folder = parse_choice(spec, {"leank": LeanKMask}, "kind"), RunFolder(output, leank.FORMAT)
    folder.check(overwrite)
    checkpoint = open_checkpoint(name, given.get("revision"), None)
    if isinstance(checkpoint.files, GgufFiles) or checkpoint.adapter_files:
        raise HeadlongError("Train the mask on the original checkpoint. It serves this model too.")
    runner = load_runner(name, given | {"device": "cpu"})
    backend, prompts = runner.scheduler.backend, runner.builder.prompts
    distant_keys("leank", backend)
    assert backend.variants is not None
    checks.integer("leank's tokens", kind.tokens, high=prompts.context_length - _ANSWER_TOKENS)
    shapes = backend.variants.decoder.kv_shapes
    del runner, backend
    where = start_accelerator(device, given.get("threads"), budget).device
    model = load_pretrained(checkpoint.files, checkpoint.config, "full", where, trusted=False)
    channels = fit_mask(kind, model, prompts.tokenizer.encode_answer, shapes, budget, report)
    output.mkdir(parents=True, exist_ok=True)
    folder.save("config.json", leank.mask_config(channels, name).encode())
    kept = sum(len(head) for layer in channels for head in layer)
    report(
        f"It keeps {kept / sum(heads * size for heads, size in shapes):.0%} of the key channels. "
        f"Use it with --approximation leank:mask={output}"
    )
