"""All that the next step depends on, saved so that a run can be resumed."""

import json
from dataclasses import asdict, dataclass

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from headlong.core.errors import HeadlongError, first_line
from headlong.training.evaluation import EvalMetrics
from headlong.training.folder import RunFolder
from headlong.training.student import Student

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class Progress:
    steps: int = 0
    # The budget's clock at the first step, and now.
    started: float = 0.0
    seconds: float = 0.0
    loss: float = 0.0
    untrained: EvalMetrics | None = None
    best: EvalMetrics | None = None


def save_checkpoint(
    folder: RunFolder, student: Student, optimizer: torch.optim.Adam, progress: Progress
) -> None:
    tensors = {}
    for name, weight in student.trained.items():
        tensors[name] = weight.detach()
        if state := optimizer.state.get(weight):
            tensors |= {f"{name}/{moment}": state[moment] for moment in _MOMENTS}
    folder.save_checkpoint(save(tensors, {"progress": json.dumps(asdict(progress))}))


@torch.no_grad()
def restore_checkpoint(
    folder: RunFolder, student: Student, optimizer: torch.optim.Adam
) -> Progress:
    try:
        with safe_open(folder.checkpoint, framework="pt") as file:
            notes = json.loads(file.metadata()["progress"])
            metrics = {
                name: notes[name] and EvalMetrics(*notes[name]) for name in ("untrained", "best")
            }
            progress = Progress(**notes | metrics)
            for name, weight in student.trained.items():
                weight.copy_(file.get_tensor(name))
                if progress.steps:
                    state = {moment: file.get_tensor(f"{name}/{moment}") for moment in _MOMENTS}
                    state["step"] = torch.tensor(float(progress.steps))
                    optimizer.state[weight] = {
                        key: value.to(weight.device, copy=True) for key, value in state.items()
                    }
    except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise HeadlongError(
            f"Cannot read {folder.checkpoint}: {first_line(error)}. Delete it to train anew on "
            "the answers that are there."
        ) from None
    return progress
