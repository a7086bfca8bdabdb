"""Find the bad input that only shows once the model or the data is looked at."""

import json
import traceback
from typing import Any

import torch

from sweep.base.errors import BadInput, RunError
from sweep.catalog.models import CustomModel
from sweep.config.spec import parse_spec
from sweep.loop.feeds import make_planner
from sweep.loop.models.built import Built
from sweep.loop.models.custom import bind_factory
from sweep.loop.models.load import load_workload
from sweep.speed.compile import inductor_options
from sweep.speed.update.optimizer import optimizer_class


def check_configs(configs: tuple[dict[str, Any], ...]) -> None:
    """Raise on bad input. Any other failure is left for the trials, which record it."""
    latest: tuple[str, Built | None] = ("", None)

    def identity(config: dict[str, Any]) -> str:
        return json.dumps([config["model"], config["data"], config["seq_len"]], sort_keys=True)

    for config in sorted(configs, key=identity):
        spec = parse_spec(config)
        try:
            if spec.compile.options:
                inductor_options(spec.compile)
            if isinstance(spec.model, CustomModel):
                bind_factory(spec, spec.model)
            else:
                if latest[0] != identity(config):
                    latest = identity(config), load_workload(spec, torch.device("meta"))
                if spec.token_budget and latest[1] and latest[1].examples:
                    make_planner(latest[1].examples, spec)
            optimizer_class(spec.optimizer)
        except (BadInput, RunError):
            raise
        except Exception:
            traceback.print_exc()


def longest_example(config: dict[str, Any]) -> int:
    spec = parse_spec(config)
    planner = make_planner(load_workload(spec, torch.device("meta")).examples, spec)
    assert planner.lengths is not None
    return int(planner.lengths.max())
