"""Apply settings to a model as a script's trial does."""

import pytest

from sweep.base.undo import Undo
from sweep.config.request import Request
from sweep.speed.applying import speed_up
from sweep.speed.structure import find_head, find_layers
from sweep.speed.target import Target, TokenLimit
from tests.command_line import script


@pytest.fixture
def unpad():
    with Undo() as undo:

        def unpad(model, *settings, most=None, **fields):
            request = Request(settings, script_command=script("language"))
            target = Target(
                model=model,
                spec=request.trial(request.first).spec,
                device=model.device,
                layers=find_layers(model),
                head=find_head(model),
                entries=[model],
                is_foreign=True,
                token_limit=TokenLimit(most),
                undo=undo,
                **fields,
            )
            speed_up(target)
            return target

        yield unpad
