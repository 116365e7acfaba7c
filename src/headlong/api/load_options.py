"""What the caller of `load` asks for."""

import re
from dataclasses import dataclass, replace

from headlong.checkpoint.config import MAX_SIZE
from headlong.core import checks
from headlong.core.errors import HeadlongError, unknown_name
from headlong.core.precision import PRECISIONS, Precision

BACKENDS = ("auto", "native", "torch")
_DEVICE = re.compile(r"auto|cpu|mps|cuda(:[0-9]{1,3})?")
_MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    precision: Precision = "full"
    backend: str = "auto"
    device: str = "auto"
    threads: int | None = None
    context_length: int | None = None
    reuse_prefixes: bool = True
    remember: bool = True
    trust_remote_code: bool = False

    @property
    def quantized(self) -> bool:
        return self.precision in ("int8", "int4")

    @property
    def names_a_gpu(self) -> bool:
        return self.device not in ("auto", "cpu")

    def checked(self) -> "LoadOptions":
        if self.precision not in PRECISIONS:
            raise unknown_name("precision", self.precision, PRECISIONS)
        if self.backend not in BACKENDS:
            raise unknown_name("backend", self.backend, BACKENDS)
        if not isinstance(self.device, str) or not _DEVICE.fullmatch(self.device):
            raise unknown_name("device", self.device, ["auto", "cpu", "cuda", "cuda:N", "mps"])
        checks.flag("reuse_prefixes", self.reuse_prefixes)
        checks.flag("remember", self.remember)
        checks.flag("trust_remote_code", self.trust_remote_code)
        if self.backend == "native" and self.names_a_gpu:
            raise HeadlongError(
                f"The native back end runs only on the CPU. For the device {self.device}, set "
                "backend to 'torch'."
            )
        if self.quantized and (self.backend == "torch" or self.names_a_gpu):
            raise HeadlongError(
                f"The precision {self.precision} exists only on the native back end, on the CPU. "
                "On the torch back end, choose 'full' or 'bfloat16'."
            )
        threads, length = self.threads, self.context_length
        if threads is not None:
            threads = checks.integer("threads", threads, 1, _MAX_THREADS)
        if length is not None:
            length = checks.integer("context_length", length, 2, MAX_SIZE)
        # A cached prefix is an earlier request's text too.
        reuse = self.reuse_prefixes and self.remember
        return replace(self, threads=threads, context_length=length, reuse_prefixes=reuse)
