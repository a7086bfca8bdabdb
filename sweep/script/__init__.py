"""The user's own training script as the driver: start it, watch its steps, and change it.

`parent/` runs in a worker, and starts the script. All else runs inside the script's processes:

    site/sitecustomize.py   Python runs this first, because the script's PYTHONPATH names it
    boot.py                 guards the user's files, and waits for torch and the trainers
    training.py             waits for the model, changes it, and follows one order after another
    seeing/, loaders/       see its steps and its batches, and count them
    steps/, probe/          follow its steps in a trial, in the real run, or for a check
"""
