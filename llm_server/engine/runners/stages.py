"""How a model's layers are shared out among the stages of a pipeline."""

from typing import Any, NamedTuple

from llm_server.engine.errors import EngineError


class Stage(NamedTuple):
    """One of several consecutive parts of a model, numbered from 0. The default is the whole of it."""

    number: int = 0
    of: int = 1

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def is_last(self) -> bool:
        return self.number == self.of - 1

    def layers(self, config: dict[str, Any]) -> range:
        """Its layers. The ends get fewer, since they also hold the embeddings and the head."""
        count: int = config["num_hidden_layers"]
        if self.of > count:
            raise EngineError(f"This model has {count} layers, so it cannot be split over {self.of} workers.")
        width = config["hidden_size"]
        layer_weights = 4 * width + 3 * (config.get("intermediate_size") or 4 * width)  # for each unit of width
        end_in_layers = config.get("vocab_size", 0) / layer_weights
        bounds = [0]
        for number in range(1, self.of):
            even = round((count + 2 * end_in_layers) * number / self.of - end_in_layers)
            bounds.append(min(max(even, bounds[-1] + 1), count - (self.of - number)))
        bounds.append(count)
        return range(bounds[self.number], bounds[self.number + 1])


WHOLE = Stage()
