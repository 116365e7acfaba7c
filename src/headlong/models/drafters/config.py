"""The configs of published drafters, which come in several dialects."""

from dataclasses import dataclass

from headlong.checkpoint.config import Config
from headlong.models.design_files import is_drafter
from headlong.models.drafters.design import DraftTarget
from headlong.models.settings import integers

_LAYERS = "transformer_layer_config"
# By a part of the name of the authors' class. The first that fits counts.
_BY_CLASS = ("eagle3", "dflash2", "dspark", "dflash")


def drafter_kind(config: Config) -> str | None:
    """None unless it is the config of a drafter that reads hidden states."""
    if config.has("speculators_model_type"):
        return config.text("speculators_model_type")
    if is_drafter(config):
        return config.text("kind") if config.has(_LAYERS) else None
    if config.values.get("model_type") == "gemma4_assistant":
        return "gemma4_assistant"
    classes = str(config.values.get("architectures")).lower()
    if named := [kind for kind in _BY_CLASS if kind in classes]:
        return named[0]
    if config.has("dflash_config"):
        return "dflash"
    # EAGLE-3's own checkpoints call themselves Llama.
    return "eagle3" if config.has("draft_vocab_size") else None


@dataclass(frozen=True)
class DrafterConfig:
    kind: str
    settings: Config
    # That of its transformer layers.
    layers: Config
    # Whether it is in the format of `speculators`, and not that of its authors.
    is_speculators: bool

    @staticmethod
    def of(kind: str, config: Config) -> "DrafterConfig":
        if config.has(_LAYERS):
            return DrafterConfig(kind, config, config.section(_LAYERS), True)
        merged = {**config.values, **config.section("dflash_config").values}
        layers = config.section("text_config") if config.has("text_config") else config
        return DrafterConfig(kind, Config(merged, config.where), layers, False)

    def check_fit(self, target: DraftTarget) -> None:
        settings, layers = self.settings, self.layers
        keys = filter(settings.has, ["target_hidden_size", "backbone_hidden_size"])
        width = next(map(settings.size, keys), None) or layers.size("hidden_size")
        target.require("numbers in a hidden state", width, target.width)
        target.require("tokens", layers.size("vocab_size"), target.vocabulary)
        target.require("layers", settings.size("num_target_layers", target.depth), target.depth)

    def aux_layers(self, target: DraftTarget, usual: tuple[int, ...] = ()) -> tuple[int, ...]:
        """`speculators` names a layer's input, and the authors its output."""
        settings = self.settings
        inputs = integers(settings, "eagle_aux_hidden_state_layer_ids")
        inputs = inputs or integers(settings, "aux_hidden_state_layer_ids")
        outputs = integers(settings, "target_layer_ids")
        outputs = outputs or integers(
            settings.section("eagle_config"), "eagle_aux_hidden_state_layer_ids"
        )
        layers = tuple(inputs or [layer + 1 for layer in outputs] or usual)
        if not layers:
            raise target.misfit(f"{settings.where} names no layers for it to read")
        for layer in layers:
            if not 0 <= layer <= target.depth:
                raise target.misfit(f"it reads layer {layer}, and this model has {target.depth}")
        return layers
