"""Cuts a transformers model down to one stage of a pipeline, before its weights are read."""

from typing import Any

import torch

from llm_server.engine.runners.stages import Stage


def stage_class(whole: Any, stage: Stage, own: range) -> Any:
    """A model class with no weights for other stages' parts, so that loading it leaves those in their files."""

    def build(model: Any, config: Any) -> None:
        config.tie_word_embeddings = stage.is_last and getattr(config, "tie_word_embeddings", False)
        whole.__init__(model, config)
        for number, layer in enumerate(layers_of(model)):
            if number not in own:
                for name, _ in list(layer.named_children()):
                    delattr(layer, name)
                layer.forward = _unchanged
        if not stage.is_last:
            model.set_output_embeddings(torch.nn.Identity())
        if not stage.is_first and not config.tie_word_embeddings:
            model.set_input_embeddings(torch.nn.Identity())

    # transformers finds a model's weight conversions by its class's name and module.
    names = {"__init__": build, "__module__": whole.__module__, "_keys_to_ignore_on_load_unexpected": [".*"]}
    return type(whole.__name__, (whole,), names)


def layers_of(model: Any) -> Any:
    base = model.base_model
    return base.layers if hasattr(base, "layers") else base.h


def _unchanged(hidden_states: Any, *arguments: Any, **options: Any) -> Any:
    return hidden_states


class StageEnds:
    """Feeds a stage's first layer, and keeps what its last one gives, past any scaling or norm around the layers."""

    def __init__(self, model: Any, own: range) -> None:
        self.arriving: Any = None
        self.leaving: Any = None
        layers = layers_of(model)
        layers[own[0]].register_forward_pre_hook(self._feed)
        layers[own[-1]].register_forward_hook(self._keep)

    def _feed(self, layer: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return arguments if self.arriving is None else (self.arriving, *arguments[1:])

    def _keep(self, layer: Any, arguments: tuple[Any, ...], result: Any) -> None:
        self.leaving = result[0] if isinstance(result, tuple) else result
