"""The plain loop's models, trained with the settings that `sweep.apply` gives them."""

import sweep
from benchmarks.rivals.plain_loop import make_model, time_steps


def measure(settings: str, model_name: str, batch_size: int, seconds: float) -> dict[str, float]:
    model, ids = make_model(model_name, batch_size)
    setup = sweep.apply(settings, model)

    def step() -> None:
        for _ in range(setup.accumulation):
            with setup.forward():
                loss = model(input_ids=ids, labels=ids).loss
            setup.backward(loss / setup.accumulation)
        setup.update()

    return time_steps(step, ids.numel() * setup.accumulation, seconds)
